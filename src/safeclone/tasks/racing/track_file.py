"""Tracks from centre-line files in the F1TENTH and TUM format."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.tasks.racing.centre_line import read_centre_line
from safeclone.tasks.racing.track import Track
from safeclone.tasks.racing.track_fit import fit_track


def load_track(path: str | Path) -> Track:
    """The track in a file of x, y, right width and left width, one row a point of a loop.

    Its reference line is smooth and its edges lie inside the file's. Curvature times inner
    width is at most 0.7 everywhere, and `repairs` lists the bends where the file's normals crossed.
    """
    centre = read_centre_line(path)
    track = fit_track(centre)
    narrowest = np.minimum(track.left, track.right)
    if not narrowest.min() > 0:
        share = narrowest.argmin() / len(narrowest)
        line = centre.lines[np.abs(centre.s - share * centre.length).argmin()]
        raise InputError(
            f"{path}, near line {line}: no smooth line fits between the edges. Look for a stray "
            "point or a width close to 0."
        )
    return track


def edge_clearance(path: str | Path, xy: ArrayLike, laps: ArrayLike | None = None) -> np.ndarray:
    """How far world points `(..., 2)` are inside the file's own edges, in metres.

    It is negative outside, and uses nothing of the fitted track. `laps` is each point's rough
    progress, `s / track.length`, which tells the two roads of a crossing apart.
    """
    centre = read_centre_line(path)
    return centre.clearance(xy, None if laps is None else np.asarray(laps) * centre.length)
