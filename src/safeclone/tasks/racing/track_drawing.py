"""Draw a track."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from safeclone.tasks.racing.track import Track

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def outline(track: Track, pieces: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reference line, the left edge and the right edge, with each arc cut into `pieces`.

    Points are complex numbers x + iy, in double precision. The last repeats the first.
    """
    fine = track.divided(pieces)
    _, x, y, heading = fine.knots.T
    left, right = (np.append(side, side[0]) for side in (fine.left, fine.right))
    line, normal = x + 1j * y, 1j * np.exp(1j * heading)
    return line, line + left * normal, line - right * normal


def draw_track(axes: "Axes", track: Track) -> None:
    """Draw the road, its edges, the reference line and the start line, in metres."""
    from matplotlib.patches import Polygon

    line, left, right = outline(track, pieces=max(1, 600 // len(track.lengths)))
    road = np.concatenate([left, right[::-1]])
    # `axes.fill` would walk its points one by one for limits, which the edges set anyway.
    axes.add_artist(Polygon(np.c_[road.real, road.imag], color="0.93", linewidth=0, zorder=0))
    for edge in (left, right):
        axes.plot(edge.real, edge.imag, color="0.25", linewidth=0.8, zorder=1)
    axes.plot(line.real, line.imag, color="0.65", linewidth=0.5, linestyle="--", zorder=1)
    start = np.array([left[0], right[0]])
    axes.plot(start.real, start.imag, color="0.1", linewidth=2, zorder=1)
    axes.set(aspect="equal", xlabel="x (m)", ylabel="y (m)")


def draw_repairs(axes: "Axes", points: np.ndarray, places: Sequence[complex]) -> None:
    """Add a file's own `points` to a drawing, and number the `places` of its repairs."""
    axes.plot(points.real, points.imag, ".", color="C0", markersize=0.8, zorder=2)
    for number, place in enumerate(places, start=1):
        xy = (place.real, place.imag)
        axes.plot(*xy, "o", color="C1", markersize=13, fillstyle="none", zorder=2)
        axes.annotate(str(number), xy, (7, 7), textcoords="offset points", color="C1")
