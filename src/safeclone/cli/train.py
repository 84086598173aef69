"""`safeclone train`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from safeclone.cli._options import Changes, ConfigFile, Data, TaskName, TrackFile, pairs

METHODS = "interleaved (default), cloning, filtered-cloning, fused or primal-dual."


def train(
    task: TaskName,
    method: Annotated[str | None, typer.Option(metavar="M", help=METHODS)] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Same seed, same weights.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder; a new one under runs/.")
    ] = None,
    track: TrackFile = None,
    data: Data = None,
    config: ConfigFile = None,
    settings: Changes = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Log each round to DIR/tensorboard.")
    ] = False,
) -> None:
    """Train a policy, evaluate it, and write a run folder."""
    from safeclone import runs, tasks
    from safeclone.cli._output import print_result
    from safeclone.runs.cache import enable_compile_cache
    from safeclone.runs.config import parse_value
    from safeclone.runs.training import configure, earlier_run, stored

    changes = {name: parse_value(text) for name, text in pairs("--set", settings).items()}
    changes |= {name: v for name, v in (("method", method), ("seed", seed)) if v is not None}
    earlier = earlier_run(out, resume)
    chosen = configure(config, earlier, changes)
    source = runs.Source(task, stored(earlier.track) if earlier and not track else track)
    enable_compile_cache()
    built = tasks.load(task, dict(chosen.options), source.track)
    out = out or _new_folder(Path(task).stem)
    try:
        result = runs.train(
            built,
            chosen,
            data=data,
            out=out,
            resume=resume,
            progress=True,
            tensorboard=tensorboard,
            source=source,
        )
    except KeyboardInterrupt as stop:
        advice = f"To go on, repeat the command with --out {out} --resume"
        print("Interrupted.", *getattr(stop, "__notes__", ()), advice, sep="\n", file=sys.stderr)
        raise
    print_result(result, out)


def _new_folder(name: str) -> Path:
    paths = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
