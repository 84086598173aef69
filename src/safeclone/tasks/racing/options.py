"""The racing task, built from a settings file's `[task]` table and a track file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from safeclone.errors import InputError, unknown
from safeclone.task import Task
from safeclone.tasks.racing.benchmark import racing
from safeclone.tasks.racing.car import PRESETS, Car
from safeclone.tasks.racing.track import Track
from safeclone.tasks.racing.track_file import load_track

FULL_SIZE_WIDTH = 5.0
"""A track at least this wide, in metres, gets the full-size car unless another is named."""


def task(car: str | Mapping[str, Any] | None = None, track: str | Path | None = None) -> Task:
    """`car` is the name of a preset, or a table of parameters that may name a `preset` too."""
    road = None if track is None else load_track(track)
    if not isinstance(car, str | Mapping | None):
        raise InputError(f"car must be the name of a preset or a table, not {car!r}.")
    changes = {"preset": car} if isinstance(car, str) else dict(car or {})
    preset = str(changes.pop("preset", _suited_to(road)))
    if preset not in PRESETS:
        raise unknown("car", preset, PRESETS)
    for key in changes.keys() - Car.model_fields.keys():
        raise unknown("parameter of the car", key, ["preset", *Car.model_fields])
    try:
        return racing(Car(**{**PRESETS[preset].model_dump(), **changes}), road)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The car's {first['loc'][0]} is {first['input']!r}. {first['msg']}."
        ) from error


def _suited_to(track: Track | None) -> str:
    if track is None:
        return "benchmark"
    return "full-size" if (track.left + track.right).mean() >= FULL_SIZE_WIDTH else "f1tenth"
