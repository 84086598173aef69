"""Tracks from centre-line files in the F1TENTH and TUM format."""

from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.tasks.racing.centre_line import read_centre_line
from safeclone.tasks.racing.track import Track
from safeclone.tasks.racing.track_fit import Fit, fit_track

_REACH = 5
"""How far `edge_judge` looks along the road each way, in half-widths."""


def load_track(path: str | Path) -> Track:
    """The track in a file of x, y, right width and left width, one row a point of a loop.

    Its reference line is smooth and its edges lie inside the file's. Curvature times inner
    width is at most 0.7 everywhere, and `repairs` lists the bends where the file's normals crossed.
    """
    return fit_file(path).track


def fit_file(path: str | Path) -> Fit:
    """`load_track`, together with the file's own line and the places of the repairs."""
    centre = read_centre_line(path)
    fit = fit_track(centre)
    if not fit.narrowest:
        sides = np.minimum(fit.track.left, fit.track.right)
        share = sides.argmin() / len(sides)
        line = centre.lines[np.abs(centre.s - share * centre.length).argmin()]
        raise InputError(
            f"{path}, near line {line}: no smooth line fits between the edges. Look for a stray "
            "point or a width close to 0."
        )
    return fit


def edge_clearance(path: str | Path, xy: ArrayLike, laps: ArrayLike | None = None) -> np.ndarray:
    """How far world points `(..., 2)` are inside the file's own edges, in metres.

    It is negative outside, and uses nothing of the fitted track. `laps` is each point's rough
    progress, `s / track.length`, which tells the two roads of a crossing apart.
    """
    centre = read_centre_line(path)
    return centre.clearance(xy, None if laps is None else np.asarray(laps) * centre.length)


def edge_judge(path: str | Path, track: Track) -> Callable[[Array, Array, Array], Array]:
    """`clearance(x, y, s)`: `edge_clearance` in JAX, for arrays of any one shape.

    `track` is the file's, and `s` is progress along it. It only chooses the stretch of the file
    to look at, so an error of up to the road's width does not matter.
    """
    centre = read_centre_line(path)
    s, x, y, _ = track.knots[:-1].T
    beside = centre.locate(x + 1j * y, s / track.length * centre.length)[0]
    laps = np.concatenate([centre.s + lap * centre.length for lap in (-1, 0, 1)])
    reach = _REACH * centre.half_width
    first, last = (np.searchsorted(laps, beside + shift) - 1 for shift in (-reach, reach))
    window = np.arange((last - first).max() + 1)

    def clearance(x: Array, y: Array, s: Array) -> Array:
        arc = jnp.floor(s / track.length * len(first)).astype(int) % len(first)
        candidates = (jnp.asarray(first)[arc] + window) % len(centre.points)
        inside = jnp.minimum(*centre.project(x + 1j * y, candidates)[2:])
        return jnp.where(jnp.isfinite(inside + s), inside, -jnp.inf)

    return jnp.vectorize(clearance)
