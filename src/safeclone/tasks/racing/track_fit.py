"""Fit a chain of equal arcs, with widths that stay inside the file's edges, to a centre line."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safeclone.tasks.racing.centre_line import CentreLine
from safeclone.tasks.racing.reference_line import MAX_BEND, reference_line, room
from safeclone.tasks.racing.track import Track
from safeclone.tasks.racing.track_drawing import outline

_USUAL_MAX_ARCS = 6000
_CHECKS_PER_ARC = 24
_WIDE_ENOUGH = 0.7
# In half-widths of the road:
_ARC_LENGTH = 0.25
_LONGEST_ARC = 1.0
_MARGIN = 0.005
_NOTICEABLE = 0.05
_ROUNDINGS = (1 / 3, 1.5, 3)

_CROSSING = 0.9
"""Curvature times inner width from which a file's normals count as crossing."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A file's centre line, the track made from it, and the point x + iy of each repair."""

    centre: CentreLine
    track: Track
    places: tuple[complex, ...]

    @property
    def narrowest(self) -> float:
        """The least width of the track; 0 if its reference line leaves the road."""
        left, right = self.track.left, self.track.right
        return float((left + right).min()) if np.minimum(left, right).min() > 0 else 0.0

    def summary(self) -> dict[str, Any]:
        """Figures of the track, in metres, and its repairs."""
        track = self.track
        turns = round(float(track.lengths @ track.curvatures) / (2 * np.pi))
        return {
            "length": track.length,
            "file_length": self.centre.length,
            "points": len(self.centre.points),
            "direction": {1: "anticlockwise", -1: "clockwise"}.get(turns, "crosses itself"),
            "min_width": self.narrowest,
            "max_width": float((track.left + track.right).max()),
            "min_radius": float(1 / np.abs(track.curvatures).max()),
            "repairs": list(track.repairs),
        }


def fit_track(centre: CentreLine) -> Fit:
    """The track for a centre line. Its `repairs` name every bend whose normals crossed."""
    size = centre.length / centre.half_width
    count = max(min(size / _ARC_LENGTH, _USUAL_MAX_ARCS), size / _LONGEST_ARC, 128)
    fits = []
    # A very sharp corner needs a first guess that cuts it, which elsewhere may leave the road.
    for rounding in _ROUNDINGS:
        fits.append(_fit(centre, *reference_line(centre, round(count), rounding)))
        if fits[-1].narrowest > _WIDE_ENOUGH * (centre.left + centre.right).min():
            break
    return max(fits, key=lambda fit: fit.narrowest)


def _fit(centre: CentreLine, points: np.ndarray, near: np.ndarray) -> Fit:
    track = _arcs(points)

    _, x, y, heading = track.knots[:-1].T
    full = room(centre, x + 1j * y, 1j * np.exp(1j * heading), near)
    inward = np.stack([track.curvatures, -track.curvatures])
    inward = np.maximum(inward, np.roll(inward, 1, axis=1)).clip(min=1e-12)
    left, right = np.minimum(full, MAX_BEND / inward)
    track = _inside(centre, replace(track, left=left, right=right), near)
    lost = (full - [track.left, track.right]).max(axis=0)
    repairs = _repairs(centre, track, near, lost)
    arcs = sorted(repairs)
    track = replace(track, repairs=tuple(repairs[arc] for arc in arcs))
    return Fit(centre, track, tuple(points[arcs]))


def _arcs(points: np.ndarray) -> Track:
    """A closed chain of equal arcs, without width, along an evenly spaced loop."""
    steps = np.roll(points, -1) - points
    corners = np.angle(steps / np.roll(steps, 1))
    turns = (corners + np.roll(corners, -1)) / 2
    heading = np.angle(steps[0]) - corners[0] / 2 + np.append(0, np.cumsum(turns))
    lengths = np.full(len(points), np.mean(np.abs(steps) / np.sinc(turns / (2 * np.pi))))
    nothing = np.zeros(len(points))
    for _ in range(6):
        origin = (float(points[0].real), float(points[0].imag), float(heading[0]))
        track = Track(lengths, np.diff(heading) / lengths, nothing, nothing, origin)
        # Newton's method: the least change of headings that closes the gap.
        gap = track.knots[-1, 1:3] - track.knots[0, 1:3]
        effect = lengths[0] * np.stack([-np.sin(heading), np.cos(heading)])
        heading = heading - effect.T @ np.linalg.solve(effect[:, 1:] @ effect[:, 1:].T, gap)
    return track


def _inside(centre: CentreLine, track: Track, near: np.ndarray) -> Track:
    """Narrow the track until its edges are inside the file's between the knots too.

    Where that fails, no width is left.
    """
    margin = _MARGIN * centre.half_width
    near = np.repeat(near, _CHECKS_PER_ARC)
    for _ in range(20):
        _, left, right = outline(track, _CHECKS_PER_ARC)
        clearance = np.stack(
            [centre.locate(left[:-1], near)[2], centre.locate(right[:-1], near)[3]]
        )
        # A corner of the file's edge may reach in between two checks, by up to their difference.
        change = np.abs(clearance - np.roll(clearance, 1, axis=1))
        clearance -= np.maximum(change, np.roll(change, -1, axis=1))
        clearance = clearance.reshape(2, -1, _CHECKS_PER_ARC).min(axis=2)
        if clearance.min() > 0.8 * margin:
            return track
        excess = (margin - np.minimum(clearance, np.roll(clearance, 1, axis=1))).clip(min=0)
        track = replace(track, left=track.left - excess[0], right=track.right - excess[1])
    return replace(track, left=np.where(excess.max(axis=0) < margin / 2, track.left, 0))


def _repairs(
    centre: CentreLine, track: Track, near: np.ndarray, lost: np.ndarray
) -> dict[int, str]:
    """By arc, a sentence for each stretch where the file's normals crossed or road was given up."""
    bends = _bends(centre)
    arc_of_point = np.searchsorted(near, centre.s, side="right") - 1
    crossing = np.zeros(len(near))
    np.maximum.at(crossing, arc_of_point, bends)
    marked = np.flatnonzero((crossing >= _CROSSING) | (lost > _NOTICEABLE * centre.half_width))
    reach = int(np.ceil(2 * centre.half_width / track.lengths[0]))
    stretches = np.split(marked, np.flatnonzero(np.diff(marked) > reach) + 1) if len(marked) else []
    if len(stretches) > 1 and marked[0] + len(near) - marked[-1] <= reach:
        stretches[0] = np.append(stretches.pop() - len(near), stretches[0])

    s, x, y, _ = track.knots[:-1].T
    moved = np.abs(centre.locate(x + 1j * y, near)[1])
    repairs = {}
    for stretch in stretches:
        around = np.arange(stretch[0] - reach, stretch[-1] + reach + 1) % len(near)
        worst = around[crossing[around].argmax()]
        line = centre.lines[np.searchsorted(centre.s, near[worst]) % len(centre.s)]
        narrowed = lost[around].max()
        repairs[worst] = (
            f"At s = {s[worst]:.1f} m (line {line}), curvature times inner width was "
            f"{crossing[worst]:.2f}. Moved the reference line by up to {moved[around].max():.2f} m"
            + (f" and narrowed the road by up to {narrowed:.2f} m." if narrowed >= 0.005 else ".")
        )
    return repairs


def _bends(centre: CentreLine) -> np.ndarray:
    """Curvature times inner width at each point of the file, over at least one arc's length."""
    middles = centre.s + np.abs(centre.steps) / 2
    mean = centre.turns.sum() / centre.length
    heading = np.cumsum(centre.turns) - mean * middles
    span = _ARC_LENGTH * centre.half_width
    before, after = (
        np.interp(centre.s + shift, middles, heading, period=centre.length)
        for shift in (-span / 2, span / 2)
    )
    curvature = (after - before) / span + mean
    return np.maximum(curvature * centre.left, -curvature * centre.right)
