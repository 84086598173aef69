"""A track file as it was written: a closed polyline with widths, and distances to its edges."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from safeclone.errors import InputError
from safeclone.signals import Signal
from safeclone.tables import MissingColumns, read_columns

MAX_POINTS = 200_000
MAX_HALF_WIDTHS = 50_000
"""The longest lap, in half-widths of the road: 250 km for a road 10 m wide."""

_COLUMNS = [Signal(name, "m") for name in ("x", "y", "w_tr_right", "w_tr_left")]
_ALIASES = {
    f"w_tr_{side}": [f"w_{side}", f"width_{side}", f"{side}_width", side]
    for side in ("left", "right")
}
_SECTORS = 24
_EDGE_SLOPE = 3.0
_SHARPEST_TURN = np.radians(150)


@dataclass(frozen=True, eq=False)
class CentreLine:
    """Distinct points x + iy of a loop, the width on each side, and each point's line in the file.

    An edge joins the ends of the widths, laid off square to the line at each point. Where these
    cross on the inside of a bend, the road is all that lies within its width of the line.
    """

    points: np.ndarray
    left: np.ndarray
    right: np.ndarray
    lines: np.ndarray

    @cached_property
    def steps(self) -> np.ndarray:
        """From each point to the next."""
        return np.roll(self.points, -1) - self.points

    @cached_property
    def turns(self) -> np.ndarray:
        """The change of heading at each point."""
        return np.angle(self.steps / np.roll(self.steps, 1))

    @cached_property
    def s(self) -> np.ndarray:
        """Progress at each point."""
        return np.cumsum(np.abs(self.steps)) - np.abs(self.steps)

    @cached_property
    def length(self) -> float:
        return float(np.abs(self.steps).sum())

    @cached_property
    def half_width(self) -> float:
        """Half the typical width: the scale that all tolerances are relative to."""
        return float(np.median(self.left + self.right) / 2)

    def along(self, values: np.ndarray, s: np.ndarray) -> np.ndarray:
        """Interpolate `values`, one a point, at progress `s`."""
        return np.interp(s, self.s, values, period=self.length)

    def apart(self, s: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The difference in progress, the shorter way round."""
        return np.abs((s - other + self.length / 2) % self.length - self.length / 2)

    def clearance(self, xy: ArrayLike, near: ArrayLike | None = None) -> np.ndarray:
        """How far each point of `xy`, shaped `(..., 2)`, is inside the edges. Negative outside.

        `near` is each point's progress, to within 4% of a lap, and keeps the search to that
        stretch. Without it the nearest stretch counts, which may be the wrong one at a crossing.
        """
        xy = np.asarray(xy, float)
        near_s = None if near is None else np.broadcast_to(near, xy.shape[:-1]).ravel()
        finite = np.isfinite(xy).all(axis=-1).ravel()
        if near_s is not None:
            finite &= np.isfinite(near_s)
            near_s = near_s[finite]
        x, y = xy.reshape(-1, 2)[finite].T
        _, _, to_left, to_right = self.locate(x + 1j * y, near_s)
        clearance = np.full(len(finite), -np.inf)
        clearance[finite] = np.minimum(to_left, to_right)
        return clearance.reshape(xy.shape[:-1])

    def locate(self, points: np.ndarray, near: np.ndarray | None) -> np.ndarray:
        """Rows of progress, offset to the left, and distance to the left and to the right edge."""
        sectors = np.full(len(points), _SECTORS)
        if near is not None:
            sectors = np.floor(near / self.length * _SECTORS).astype(int) % _SECTORS
        found = np.empty((4, len(points)))
        for sector in np.unique(sectors):
            tree, segments = self._trees[sector]
            chosen = np.flatnonzero(sectors == sector)
            query = points[chosen]
            _, nearest = tree.query(np.stack([query.real, query.imag], axis=1), k=8)
            found[:, chosen] = self.project(query, segments[nearest.clip(max=len(segments) - 1)])
        return found

    def project(self, points: Any, candidates: Any) -> list[Any]:
        """`locate`, in NumPy or JAX, given a last axis of segments that include the nearest."""
        xp = candidates.__array_namespace__()

        def ends(values: np.ndarray) -> tuple[Any, Any]:
            return xp.asarray(values)[candidates], xp.asarray(np.roll(values, -1))[candidates]

        start, step, s = (xp.asarray(v)[candidates] for v in (self.points, self.steps, self.s))
        relative, size = (points[..., None] - start) / step, xp.abs(step)
        share = relative.real.clip(0, 1)
        distance = xp.abs(relative - share) * size
        # Beyond the end of a segment, the side is judged from the heading at the corner.
        first, last = ends(self._corner_slopes)
        side = relative.imag - (relative.real - share) * xp.where(share < 0.5, -first, last)
        offset = xp.copysign(distance, side)
        # On the inside of a corner, the normal there cuts the edge short of the segment's end.
        before, after = (xp.maximum(offset * slope / size, 0) for slope in (first, last))
        weight = ((share - before) / xp.maximum(1 - before - after, 1e-3)).clip(0, 1)
        # Where two segments are about as near, the narrower counts, so that edges have no steps.
        lag = _EDGE_SLOPE * (distance - distance.min(axis=-1, keepdims=True))
        left, right = (
            (first + xp.minimum(weight * (last - first), share * (last - first)) + lag).min(axis=-1)
            for first, last in map(ends, self._square_widths)
        )
        best = distance.argmin(axis=-1)[..., None]
        s, offset = (xp.take_along_axis(v, best, -1)[..., 0] for v in (s + share * size, offset))
        return [s, offset, left - offset, right + offset]

    @cached_property
    def _corner_slopes(self) -> np.ndarray:
        return np.tan(self.turns / 2)

    @cached_property
    def _square_widths(self) -> np.ndarray:
        """Widths square to the segments, which is a little less than at the corners."""
        return np.stack([self.left, self.right]) * np.cos(self.turns / 2)

    @cached_property
    def _trees(self) -> list[tuple[KDTree, np.ndarray]]:
        """For each sector of the lap, then for all of it: marks along it, and their segments."""
        sizes = np.abs(self.steps)
        counts = np.ceil(sizes / (self.half_width / 2)).astype(int)
        segments = np.repeat(np.arange(len(sizes)), counts)
        ranks = np.arange(len(segments)) - (np.cumsum(counts) - counts)[segments]
        s = self.s[segments] + (ranks + 0.5) * (sizes / counts)[segments]
        marks = self.along(self.points, s)
        xy = np.stack([marks.real, marks.imag], axis=1)
        sector = self.length / _SECTORS
        reach = sector / 2 + max(sector, 4 * self.half_width)
        middles = (np.arange(_SECTORS) + 0.5) * sector
        masks = [*(self.apart(s, at) <= reach for at in middles), np.ones(len(s), bool)]
        return [(KDTree(xy[mask]), segments[mask]) for mask in masks]


def read_centre_line(path: str | Path) -> CentreLine:
    """Read and check a centre-line file: x, y, right width and left width, in metres."""
    try:
        table = read_columns(path, _COLUMNS, aliases=_ALIASES)
    except MissingColumns as error:
        if error.missing != ("w_tr_right", "w_tr_left"):
            raise
        raise InputError(
            f"{error} It has no track widths, so it looks like a race line. Give the track's "
            "centre-line file, with columns x_m, y_m, w_tr_right_m, w_tr_left_m."
        ) from error
    x, y, right, left = table.columns.values()
    if len(x) > MAX_POINTS:
        raise InputError(f"{path} has {len(x):,} points. The limit is {MAX_POINTS:,}.")
    for wrong, cause in [
        (np.abs([x, y, left, right]).max(axis=0) > 1e8, "a value is beyond the limit of 1e8 m"),
        (np.minimum(left, right) < 0, "a width is negative"),
        (left + right == 0, "the track has no width"),
    ]:
        if wrong.any():
            raise InputError(f"{path}, line {table.lines[wrong.argmax()]}: {cause}.")
    centre = _without_repeats(CentreLine(x + 1j * y, left, right, table.lines))
    _check_loop(path, centre, is_closed=x[0] == x[-1] and y[0] == y[-1])
    return centre


def _without_repeats(centre: CentreLine) -> CentreLine:
    """Merge runs of one point, the first and last included, keeping their narrowest widths."""
    tolerance = 1e-4 * centre.half_width
    moved = np.abs(np.diff(centre.points)) > tolerance
    first = np.flatnonzero([True, *moved])
    left, right = (np.minimum.reduceat(side, first) for side in (centre.left, centre.right))
    if len(first) > 1 and abs(centre.points[first[-1]] - centre.points[0]) <= tolerance:
        left[0], right[0] = left[[0, -1]].min(), right[[0, -1]].min()
        first, left, right = first[:-1], left[:-1], right[:-1]
    return CentreLine(centre.points[first], left, right, centre.lines[first])


def _check_loop(path: str | Path, centre: CentreLine, is_closed: bool) -> None:
    if len(centre.points) < 4:
        raise InputError(
            f"{path} has {len(centre.points)} distinct points. A loop needs 4 or more."
        )
    sizes = np.abs(centre.steps)
    gap, usual = sizes[-1], np.median(sizes[:-1])
    if not is_closed and gap > max(2.5 * usual, 1.5 * sizes[:-1].max(), centre.half_width):
        raise InputError(
            f"{path}, line {centre.lines[-1]}: the loop is open. The last point is {gap:.2f} m "
            f"from the first, where points are typically {usual:.2f} m apart."
        )
    sharpest = np.abs(centre.turns).argmax()
    if abs(centre.turns[sharpest]) > _SHARPEST_TURN:
        raise InputError(
            f"{path}, line {centre.lines[sharpest]}: the centre line doubles back. Points must "
            "be in driving order, and cover one lap."
        )
    if not 8 <= centre.length / centre.half_width <= MAX_HALF_WIDTHS:
        raise InputError(
            f"{path}: the lap is {centre.length:.4g} m long and {2 * centre.half_width:.4g} m "
            f"wide. It must be 4 to {MAX_HALF_WIDTHS // 2:,} times as long as it is wide. Are "
            "positions and widths both in metres?"
        )
    furthest = np.abs(centre.points).argmax()
    if abs(centre.points[furthest]) > MAX_HALF_WIDTHS * centre.half_width:
        raise InputError(
            f"{path}, line {centre.lines[furthest]}: the point is "
            f"{abs(centre.points[furthest]):,.0f} m from the origin, too far for single "
            "precision. Subtract the first point from every x and y."
        )
