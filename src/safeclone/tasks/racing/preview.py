"""What the racing policy sees: its own motion, and the track ahead."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone.fastmath import once
from safeclone.system import State
from safeclone.tasks.racing.car import GRAVITY, Car
from safeclone.tasks.racing.track import Track

POINTS = 12
GRIP_USED, BRAKE_USED = 1.0, 0.8


def speed_profile(track: Track, car: Car) -> np.ndarray:
    """At the start of each arc, the speed from which the car can brake for every bend ahead."""
    cornering = GRIP_USED * car.friction * GRAVITY / np.maximum(np.abs(track.curvatures), 1e-9)
    squared = np.tile(np.minimum(cornering, car.speed_limit**2), 2)
    braked = 2 * BRAKE_USED * car.max_brake * np.cumsum([0, *np.tile(track.lengths, 2)[:-1]])
    reachable = np.minimum.accumulate((squared + braked)[::-1])[::-1] - braked
    return np.sqrt(reachable[: len(track.lengths)])


def look_ahead(
    track: Track, values: np.ndarray, distances: np.ndarray, cells: int, per_lap: float = 0.0
) -> Callable[[Array], Array]:
    """A function of s that gives `values` (one an arc, rising by `per_lap`) at `distances` ahead.

    It interpolates one small table of `cells` a lap, so the result is continuous in s.
    """
    cell = track.length / cells
    offsets = np.round(distances / cell).astype(np.int32)
    laps, places = np.divmod(np.arange(cells + offsets.max() + 2) * cell, track.length)
    table = np.interp(places, track.knots[:, 0], [*values, values[0] + per_lap]) + laps * per_lap
    table = table.astype(np.float32)

    def look(s: Array) -> Array:
        laps = s * (1 / track.length)
        place = (laps - jnp.floor(laps)) * cells
        index = place.astype(jnp.int32).clip(0, cells - 1)
        here, after = (
            jnp.asarray(table).at[index + offsets + k].get(mode="clip", wrap_negative_indices=False)
            for k in (0, 1)
        )
        return here + (place - index) * (after - here)

    return look


def features(track: Track, reach: float, speeds: np.ndarray | None) -> Callable[[State], Array]:
    """The network's input. It has no `s`, so the policy needs no memory of the lap.

    Curvature is previewed as the turn of the centre line up to points as far as `reach` ahead.
    Widths that vary are previewed too, and so is a profile of `speeds`, if given.
    """
    cells = max(512, len(track.lengths))
    cell = track.length / cells
    spread = np.linspace(0, 1, POINTS + 1)
    distances = reach * spread**2 * 0.75 + np.maximum(reach * spread * 0.25, cell * spread * POINTS)
    heading = track.knots[:, 3]
    headings = look_ahead(track, heading[:-1], distances, cells, heading[-1] - heading[0])
    others = [
        look_ahead(track, side, distances[::4], cells)
        for side in (track.left, track.right, speeds)
        if side is not None and np.ptp(side) > 0
    ]

    def observe(state: State) -> Array:
        s = state[3]
        ahead = once(headings(s))
        return jnp.concatenate(
            [state[:3], state[4:], ahead[1:] - ahead[:-1], *(w(s) for w in others)]
        )

    return observe
