"""`safeclone evaluate`."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from safeclone.cli._options import Json, OwnTask, RunFolder, pairs
from safeclone.errors import InputError, unknown

if TYPE_CHECKING:
    from safeclone.policy import Policy
    from safeclone.rollout import Controller
    from safeclone.task import Bank, Task

MAX_DISTURBANCE = 100_000


class Engine(StrEnum):
    jax = "jax"
    onnx = "onnx"
    c = "c"


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def evaluate(
    folder: RunFolder,
    bank: Annotated[str | None, _option("NAME", "One of the task's; nominal by default.")] = None,
    starts: Annotated[Path | None, _option("FILE.csv", "Your own starts, one a row.")] = None,
    episodes: Annotated[int | None, _option("N", "By default the bank's.")] = None,
    steps: Annotated[int | None, _option("N", "The length of an episode.")] = None,
    as_json: Json = False,
    task: OwnTask = None,
    engine: Annotated[Engine, typer.Option(help="What runs the policy.")] = Engine.jax,
    action_noise: Annotated[float | None, _option("SD", "In half ranges of each action.")] = None,
    sensor_noise: Annotated[float | None, _option("SD", "In typical changes per step.")] = None,
    delay: Annotated[int | None, _option("STEPS", "Between choosing and applying.")] = None,
    scale: Annotated[
        list[str] | None, _option("PARAMETER=FACTOR", "Scale a parameter of the plant.")
    ] = None,
    filtered: Annotated[
        bool, typer.Option("--filter", help="Put the run-time safety filter around the policy.")
    ] = False,
) -> None:
    """Count a policy's violations on held-out starts."""
    if bank and starts:
        raise InputError("Give --bank or --starts, not both.")
    given = {"action_noise": action_noise, "sensor_noise": sensor_noise, "delay": delay}
    disturbances: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
    for name, value in disturbances.items():
        if not 0 <= value <= MAX_DISTURBANCE:
            raise InputError(f"--{name.replace('_', '-')} must be from 0 to {MAX_DISTURBANCE:,}.")
    factors = {name: _factor(text) for name, text in pairs("--scale", scale).items()}

    from safeclone import evaluation
    from safeclone.cli._loading import policy_and_task
    from safeclone.cli._output import evaluation_rows, print_rows
    from safeclone.evaluation.results import describe

    # A task file may print.
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        policy, built = policy_and_task(folder, task)
        name, chosen = _bank(built, bank, starts)
        usual = chosen.disturbance
        disturbance = replace(usual, **disturbances, scale={**usual.scale, **factors})
        disturbance.params(built.system)
        if disturbance != usual:
            name = f"{name}, disturbed"
        controller: Any = _controller(policy, folder, engine, Path(scratch))
        if filtered:
            from safeclone.safety import FilteredController, build_filter

            controller = FilteredController(controller, build_filter(built))
        chosen = replace(chosen, disturbance=disturbance)
        result = evaluation.evaluate(built, controller, chosen, episodes=episodes, steps=steps)
    result = result.model_copy(update={"bank": name})

    interventions = controller.summary() if filtered else {}
    if as_json:
        extra = {"engine": engine, **({"filter": interventions} if filtered else {})}
        print(json.dumps(result.to_json() | extra, indent=2))
        return
    rows = evaluation_rows(result)
    if any(vars(disturbance).values()):
        rows.append(("disturbance", describe(disturbance)))
    for key, value in interventions.items():
        rows.append((f"filter {key.replace('_', ' ')}", _number(value)))
    print_rows(rows)


def _bank(task: "Task", name: str | None, starts: Path | None) -> tuple[str, "Bank"]:
    from safeclone.evaluation import banks
    from safeclone.tables import read_table

    known, name = banks(task), name or "nominal"
    if name not in known:
        raise unknown("bank", name, known)
    if starts is None:
        return name, known[name]
    states = read_table(starts, task.system.states)
    return starts.name, replace(known[name], starts=states, description="Starts from a file.")


def _controller(policy: "Policy", folder: Path, engine: Engine, scratch: Path) -> "Controller":
    from safeclone.export.runtime import c_controller, onnx_controller
    from safeclone.runs.folder import ONNX

    if engine is Engine.onnx:
        return onnx_controller(folder / ONNX if folder.is_dir() else folder.with_suffix(".onnx"))
    if engine is Engine.c:
        policy.export_c(scratch)
        return c_controller(scratch)
    return policy


def _factor(text: str) -> float:
    try:
        if abs(float(text)) < 1e30:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"--scale needs a number as its factor, not {text!r}.")


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
