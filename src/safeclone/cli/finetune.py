"""`safeclone finetune`."""

from pathlib import Path
from typing import Annotated

import typer

from safeclone.cli._options import OwnTask, RunFolder


def finetune(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(metavar="DIR2", help="A new run folder for the result.")],
    task: OwnTask = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", min=1, help="The budget.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Same seed, same weights.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Improve a policy on its task's objective, keeping its closed-loop margins."""
    from safeclone import runs
    from safeclone.cli._loading import policy_and_task
    from safeclone.cli._output import print_result
    from safeclone.training.finetuning import ROUNDS

    _, built = policy_and_task(folder, task)
    start = runs.Run.open(folder)
    result = runs.finetune(
        built, start, out=out, rounds=rounds or ROUNDS, seed=seed, resume=resume, progress=True
    )
    print_result(result, out)
