"""The racing task, built from a settings file's `[task]` table and a track file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from safeclone.batching import batched
from safeclone.errors import InputError, unknown
from safeclone.rollout import Trajectories
from safeclone.task import Metric, Task
from safeclone.tasks.racing.benchmark import racing
from safeclone.tasks.racing.car import PRESETS, Car
from safeclone.tasks.racing.track import Track

FULL_SIZE_WIDTH = 5.0
"""A track at least this wide, in metres, gets the full-size car unless another is named."""


def task(car: str | Mapping[str, Any] | None = None, track: str | Path | None = None) -> Task:
    """`car` is the name of a preset, or a table of parameters that may name a `preset` too."""
    if track is None:
        return racing(_car(car, "benchmark"))
    # Fitting a track takes parts of SciPy that are slow to import.
    from safeclone.tasks.racing.track_file import edge_judge, load_track

    road = load_track(track)
    is_wide = (road.left + road.right).mean() >= FULL_SIZE_WIDTH
    vehicle = _car(car, "full-size" if is_wide else "f1tenth")
    race = racing(vehicle, road)
    clearance = _clearance(edge_judge(track, road), road, vehicle)
    return replace(race, metrics={**race.metrics, "edge_clearance": clearance})


def _car(car: str | Mapping[str, Any] | None, usual: str) -> Car:
    if not isinstance(car, str | Mapping | None):
        raise InputError(f"car must be the name of a preset or a table, not {car!r}.")
    changes = {"preset": car} if isinstance(car, str) else dict(car or {})
    preset = str(changes.pop("preset", usual))
    if preset not in PRESETS:
        raise unknown("car", preset, PRESETS)
    for key in changes.keys() - Car.model_fields.keys():
        raise unknown("parameter of the car", key, ["preset", *Car.model_fields])
    try:
        return Car(**{**PRESETS[preset].model_dump(), **changes})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The car's {first['loc'][0]} is {first['input']!r}. {first['msg']}."
        ) from error


def _clearance(judge: Callable[..., Any], track: Track, car: Car) -> Metric:
    """The least room between the car's side and the file's own edges, not the fitted ones."""
    room = batched(lambda state: judge(*track.to_world(*state[3:6])[:2], state[3]), chunk=2048)

    def measure(episodes: Trajectories) -> np.ndarray:
        states = episodes.states
        values = room(states.reshape(-1, states.shape[2])).reshape(states.shape[:2])
        return values.min(axis=1) - car.half_width

    return Metric(measure, "m", np.min)
