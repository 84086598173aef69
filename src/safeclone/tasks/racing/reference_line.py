"""A smooth line along a file's road, whose normals do not cross inside it.

Track coordinates are singular where curvature times the inner width reaches 1. Moving the line
towards the inside of a bend lowers both factors and gives up no road, so that is tried first.
"""

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import spsolve

from safeclone.tasks.racing.centre_line import CentreLine

MAX_BEND = 0.7
"""The most that curvature times inner width may be."""

# Lengths are in half-widths of the road.
_SMOOTHING = 0.8
_LONGEST_MOVE = 0.15
_SAME_STRETCH = 3.0
_LEAST_ROOM = 0.5
_BEND_WEIGHT = 10.0
_ROOM_WEIGHT = 30.0


def reference_line(
    centre: CentreLine, count: int, rounding: float
) -> tuple[np.ndarray, np.ndarray]:
    """`count` evenly spaced points x + iy, and the progress along `centre` beside each.

    The search starts from the file's line, blurred over `rounding` half-widths.
    """
    near = np.arange(count) * centre.length / count
    blur = max(rounding * centre.half_width * count / centre.length, 0.5)
    points = gaussian_filter1d(centre.along(centre.points, near), blur, mode="wrap")
    points, near = _evenly(points, near, centre.length)
    for _ in range(25):
        normals = 1j * np.sign(np.roll(points, -1) - np.roll(points, 1))
        move = _move(centre, points, normals, near)
        size = np.abs(move).max() / centre.half_width
        points = points + normals * move * min(1, _LONGEST_MOVE / max(size, 1e-9))
        points, near = _evenly(points, near, centre.length)
        if size < 0.005:
            break
    return points, near


def room(
    centre: CentreLine, points: np.ndarray, normals: np.ndarray, near: np.ndarray
) -> np.ndarray:
    """How far each normal runs to the file's left edge (row 0) and to its right edge (row 1).

    Each step along a normal is as long as the distance to the edge, so none jumps an infield.
    """
    widths = centre.locate(points, near)[2:]
    for side, (width, sign) in enumerate(zip(widths, (1, -1), strict=True)):
        # A normal that grazes the edge, or finds none where two stretches merge, stops here.
        longest = 1.5 * np.abs(width)
        moving = np.arange(len(points))
        for _ in range(8):
            ends = points[moving] + sign * width[moving] * normals[moving]
            found = centre.locate(ends, near[moving])
            is_own = centre.apart(found[0], near[moving]) < _SAME_STRETCH * centre.half_width
            step = np.where(is_own, found[2 + side], 0)
            width[moving] = np.minimum(width[moving] + step, longest[moving])
            moving = moving[np.abs(step) > 1e-3 * centre.half_width]
    return widths


def _move(
    centre: CentreLine, points: np.ndarray, normals: np.ndarray, near: np.ndarray
) -> np.ndarray:
    """One Gauss-Newton step along the normals.

    It minimises the squares of the offset from the file's line, of the rate of change of
    curvature, and of any excess over `MAX_BEND` or shortfall of room on either side.
    """
    scale, count = centre.half_width, len(points)
    steps = np.roll(points, -1) - points
    spacing = np.abs(steps).mean() / scale
    curvature = np.angle(steps / np.roll(steps, 1)) / spacing
    offset = centre.locate(points, near)[1] / scale
    left, right = room(centre, points, normals, near) / scale

    same = sparse.eye_array(count, format="csr")
    slope = (sparse.eye_array(count, k=1) + sparse.eye_array(count, k=1 - count) - same) / spacing
    bending = sparse.diags_array(curvature**2) - slope.T @ slope
    smoothing = max(_SMOOTHING, spacing) ** 3 * slope
    # Each term is a value and its Jacobian. A limit counts only where it is above 0.
    wishes = [(offset, same), (smoothing @ curvature, smoothing @ bending)]
    limits = []
    for sign, width in ((1, left), (-1, right)):
        bend = sign * curvature * width - 0.95 * MAX_BEND
        change = sparse.diags_array(sign * width) @ bending - sparse.diags_array(curvature)
        shortfall = _LEAST_ROOM * (left + right) / 2 - width
        limits.append((_BEND_WEIGHT * bend, _BEND_WEIGHT * change))
        limits.append((_ROOM_WEIGHT * shortfall, _ROOM_WEIGHT * sign * same))
    values = np.concatenate([value for value, _ in (*wishes, *limits)])
    jacobian = sparse.vstack([matrix for _, matrix in (*wishes, *limits)], format="csr")
    is_wish = np.arange(len(values)) < len(wishes) * count

    def cost(move: np.ndarray) -> float:
        residuals = values + jacobian @ move
        return float(np.square(residuals[is_wish | (residuals > 0)]).sum())

    move = np.zeros(count)
    for _ in range(10):
        active = is_wish | (values + jacobian @ move > 0)
        rows = jacobian[active]
        step = spsolve((rows.T @ rows).tocsc(), -rows.T @ values[active]) - move
        move = min((move + step / 2**halvings for halvings in range(6)), key=cost)
        if np.array_equal(active, is_wish | (values + jacobian @ move > 0)):
            break
    return move * scale


def _evenly(points: np.ndarray, near: np.ndarray, lap: float) -> tuple[np.ndarray, np.ndarray]:
    """The same loop with its points evenly spaced, and `near` carried along."""
    closed = np.append(points, points[0])
    s = np.append(0, np.cumsum(np.abs(np.diff(closed))))
    even = np.linspace(0, s[-1], len(points), endpoint=False)
    spline = CubicSpline(s, closed, bc_type="periodic")
    return spline(even), np.interp(even, s, np.append(near, lap))
