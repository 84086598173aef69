"""`safeclone sweep`."""

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from safeclone.cli._options import Changes, ConfigFile, Data, Json, TaskName, TrackFile, pairs
from safeclone.errors import InputError

if TYPE_CHECKING:
    from safeclone.runs.sweep_results import Outcome


def sweep(
    task: TaskName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Holds a run folder for each run.")],
    seeds: Annotated[str | None, typer.Option(metavar="LIST", help="As in 0,1,2 or 0-4.")] = None,
    methods: Annotated[
        str | None, typer.Option(metavar="LIST", help="As in interleaved,cloning.")
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="NAME=LIST", help="The values of one setting.")
    ] = None,
    track: TrackFile = None,
    data: Data = None,
    config: ConfigFile = None,
    settings: Changes = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Runs at once; by default one a core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A running Ray cluster's HOST:PORT.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train every combination of seeds, methods and settings.

    Repeat the command to go on: finished runs are skipped, and the others resume.
    """
    from safeclone import runs, tasks
    from safeclone.cli._output import print_rows
    from safeclone.executor import Processes, RayCluster
    from safeclone.runs.config import parse_value, parse_values
    from safeclone.runs.folder import REPORT
    from safeclone.runs.sweep_results import LEGEND
    from safeclone.runs.training import configure

    named = [f"{key}={v}" for key, v in (("method", methods), ("seed", seeds)) if v is not None]
    lists = pairs("The sweep", [*named, *(vary or ())])
    grid = {
        key: _seeds(text) if key == "seed" else parse_values(text) for key, text in lists.items()
    }
    changes = {name: parse_value(text) for name, text in pairs("--set", settings).items()}
    for name in grid.keys() & changes.keys():
        raise InputError(f"{name} cannot be both set and varied.")
    chosen = configure(config, None, changes)

    # A worker on another node has another working folder.
    file = runs.Source(task).file
    task, track = str(file.absolute()) if file else task, track and track.absolute()
    # A task file may print.
    with (
        redirect_stdout(sys.stderr),
        Processes(workers) if ray is None else RayCluster(ray, workers) as executor,
    ):
        result = runs.sweep(
            lambda options: tasks.load(task, options, track),
            grid,
            out,
            chosen,
            data=data,
            executor=executor,
            source=runs.Source(task, track),
            progress=_tell,
        )

    errors = [outcome.error for outcome in result.outcomes]
    if all(isinstance(error, InputError) for error in errors):
        raise InputError(f"Every run was refused. The first: {errors[0]}")
    if as_json:
        print(json.dumps(result.to_json(), indent=2, default=str))
    else:
        print_rows(result.table())
        print_rows([line] for line in ("", LEGEND, *result.remarks(), f"Page: {out / REPORT}"))
    if result.failed:
        raise typer.Exit(1)


def _seeds(text: str) -> Any:
    """Lazily, so that an absurd range meets the sweep's limit and not the memory's."""
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)):
            raise InputError(f"Seeds are whole numbers or ranges, as in 0,1,5-9, not {text!r}.")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"The range of seeds {part.strip()} runs backwards.")
        yield from range(first, last + 1)


def _tell(outcome: "Outcome", ended: int, total: int) -> None:
    from safeclone.cli._output import print_rows

    news = outcome.evidence.nominal if outcome.evidence else f"failed: {outcome.cause}"
    print_rows([[f"[{ended}/{total}] {outcome.folder.name}: {news}"]])
