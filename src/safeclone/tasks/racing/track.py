"""A closed track as a chain of circular arcs, and the map between track and world frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone import fastmath

_FEW_ARCS = 16


@dataclass(frozen=True, eq=False)
class Track:
    """A centre line whose heading is continuous. Methods take scalars and work under JAX.

    Progress `s` is not wrapped: any real value is a place on the track, and laps add up.

    Attributes:
        lengths, curvatures: of each arc. A positive curvature turns left.
        left, right: usable width on each side at the start of each arc, linear in between.
        origin: x, y and heading at s = 0.
        repairs: what was changed to make a file's track usable.
    """

    lengths: np.ndarray
    curvatures: np.ndarray
    left: np.ndarray
    right: np.ndarray
    origin: tuple[float, float, float] = (0.0, 0.0, 0.0)
    repairs: Sequence[str] = ()

    @cached_property
    def length(self) -> float:
        return float(self.lengths.sum())

    @cached_property
    def knots(self) -> np.ndarray:
        """Rows of (s, x, y, heading) at the start of each arc, and at the end of the last."""
        turns = self.lengths * self.curvatures
        heading = self.origin[2] + np.cumsum([0, *turns])
        chords = (
            self.lengths * np.sinc(turns / (2 * np.pi)) * np.exp(1j * (heading[:-1] + turns / 2))
        )
        points = complex(*self.origin[:2]) + np.cumsum([0, *chords])
        return np.stack([np.cumsum([0, *self.lengths]), points.real, points.imag, heading], axis=1)

    def narrowed(self, radius: float) -> "Track":
        """Where the centre of a disc may be. An edge at an angle to the line takes more room."""

        def usable(side: np.ndarray, inward: np.ndarray) -> np.ndarray:
            slope = np.abs(np.roll(side, -1) - side) / (self.lengths * (1 - inward * side))
            return side - radius * np.hypot(1, np.maximum(slope, np.roll(slope, 1)))

        left, right = usable(self.left, self.curvatures), usable(self.right, -self.curvatures)
        return replace(self, left=left, right=right)

    def divided(self, pieces: np.ndarray | int) -> "Track":
        """The same track, with each arc cut into so many equal `pieces`."""
        lengths = np.repeat(self.lengths / pieces, pieces)
        left, right = (
            np.interp(np.cumsum(lengths) - lengths, self.knots[:-1, 0], side, period=self.length)
            for side in (self.left, self.right)
        )
        curvatures = np.repeat(self.curvatures, pieces)
        return replace(self, lengths=lengths, curvatures=curvatures, left=left, right=right)

    def _arc(self, s: Array) -> tuple[Callable[[np.ndarray], Array], Array]:
        """A function that picks a column's value for the arc at `s`, and the distance along it."""
        s = fastmath.once(s - self.length * jnp.floor(s * (1 / self.length)))
        starts = self.knots[:-1, 0].astype(np.float32)
        if np.allclose(self.lengths, self.lengths[0]):
            index = (s * float(1 / self.lengths[0])).astype(jnp.int32).clip(0, len(starts) - 1)
            pick = partial(_at, index)
        elif len(starts) > _FEW_ARCS:
            index = jnp.asarray(sum((s >= start).astype(jnp.int32) for start in starts[1:]))
            pick = partial(_at, index)
        else:
            pick = partial(_last_passed, [s >= start for start in starts[1:]])

        def at(column: np.ndarray) -> Array:
            column = column.astype(np.float32)
            return jnp.asarray(column[0]) if np.all(column == column[0]) else pick(column)

        return at, s - at(starts)

    @cached_property
    def frame(self) -> Callable[[Array], tuple[Array, Array, Array, Array]]:
        """x, y, heading and curvature of the centre line at `s`. It is traced only once."""
        return jax.jit(self._frame)

    def _frame(self, s: Array) -> tuple[Array, Array, Array, Array]:
        at, along = self._arc(s)
        x, y, heading, curvature = map(at, (*self.knots.T[1:], self.curvatures))
        half_turn = fastmath.once(curvature * along / 2)
        chord = fastmath.once(along * _sinc(half_turn))
        middle = fastmath.once(heading + half_turn)
        x, y = x + chord * fastmath.cos(middle), y + chord * fastmath.sin(middle)
        return fastmath.once(x), fastmath.once(y), fastmath.once(middle + half_turn), curvature

    def widths(self, s: Array) -> tuple[Array, Array]:
        """Usable width to the left and to the right."""
        at, along = self._arc(s)
        left, right = (
            at(side) + along * at((np.roll(side, -1) - side) / self.lengths)
            for side in (self.left, self.right)
        )
        return left, right

    def to_world(self, s: Array, e_y: Array, e_psi: Array) -> tuple[Array, Array, Array]:
        """The pose (x, y, psi) of a point in the track's frame."""
        x, y, heading, _ = self.frame(s)
        return x - e_y * fastmath.sin(heading), y + e_y * fastmath.cos(heading), heading + e_psi

    def to_track(
        self, x: Array, y: Array, psi: Array, near: Array, iterations: int = 3
    ) -> tuple[Array, Array, Array]:
        """(s, e_y, e_psi) of a pose, searching from progress `near`.

        The search is local, so progress is continuous over the start line and where the track
        passes or crosses itself. Each iteration is exact for the arc that it starts on.
        """
        s = near
        for _ in range(iterations):
            centre_x, centre_y, heading, curvature = self.frame(s)
            cos, sin = fastmath.cos(heading), fastmath.sin(heading)
            ahead = fastmath.once((x - centre_x) * cos + (y - centre_y) * sin)
            aside = fastmath.once((y - centre_y) * cos - (x - centre_x) * sin)
            inward = jnp.maximum(1 - curvature * aside, 0.02)
            tangent = curvature * ahead / inward
            small = jnp.abs(tangent) < 0.03
            ratio = fastmath.arctan(tangent) / jnp.where(small, 1, tangent)
            along = ahead / inward * jnp.where(small, 1 - tangent**2 / 3, ratio)
            s = fastmath.once(s + along)
        e_y = aside - ahead * tangent / (1 + jnp.sqrt(1 + tangent**2))
        return s, e_y, fastmath.wrap(psi - heading - curvature * along)


def _at(index: Array, column: np.ndarray) -> Array:
    return jnp.asarray(column).at[index].get(mode="clip", wrap_negative_indices=False)


def _last_passed(passed: list[Array], column: np.ndarray) -> Array:
    """For a few arcs of any lengths. Choices vectorise over a batch, which look-ups do not."""
    value = jnp.asarray(column[0])
    for is_passed, entry in zip(passed, column[1:], strict=False):
        value = jax.lax.select(is_passed, entry, value)
    return value


def _sinc(x: Array) -> Array:
    """sin(x) / x for half the turn of an arc, so for |x| up to about 1.6."""
    square = x * x
    total = jnp.ones_like(x)
    for divisor in (156, 110, 72, 42, 20, 6):
        total = 1 - square * (1 / divisor) * total
    return total


def l_shaped() -> Track:
    """The benchmark's track, from the public racing code of Cao et al. (arXiv 2503.07737)."""
    lengths, radii = np.transpose([
        (2.251, 0), (3.6206855333, 1.1525), (0.901, 0), (1.6024753617, -1.0201675), (0.15, 0),
        (3.8584491193, 1.2281825), (2.25454, 0), (1.9173571934, 1.2206275), (0.905905, 0),
    ])  # fmt: skip
    half_width = np.full(len(lengths), 0.55)
    return Track(lengths, 1 / np.where(radii == 0, np.inf, radii), half_width, half_width)
