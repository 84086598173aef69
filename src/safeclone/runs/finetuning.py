"""From a trained policy to a better one with its evidence, and optionally to a run folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safeclone.errors import InputError
from safeclone.policy import Policy
from safeclone.runs import checkpoint
from safeclone.runs.cache import enable_compile_cache
from safeclone.runs.config import Config
from safeclone.runs.folder import locked
from safeclone.runs.progress import Progress, Watcher, display
from safeclone.runs.publishing import Result, conclude
from safeclone.runs.run import Run, describe, input_files
from safeclone.runs.training import earlier_run, run_rounds
from safeclone.task import Task
from safeclone.training.finetuning import ROUNDS, Finetuner


def finetune(
    task: Task,
    start: Policy | Run,
    *,
    out: str | Path | None = None,
    rounds: int = ROUNDS,
    seed: int = 0,
    resume: bool = False,
    progress: bool | Watcher | None = None,
) -> Result:
    """Lower the task's objective from `start`, keeping its margins, and evaluate the result.

    `out`, `resume` and `progress` are as for `train`. `start` is left as it is.
    """
    if not isinstance(start, Policy | Run):
        raise InputError(f"finetune needs a Policy or a Run, not {type(start).__name__}.")
    folder = None if out is None else Path(out)
    earlier_run(folder, resume)
    enable_compile_cache()
    policy = start if isinstance(start, Policy) else start.policy
    if isinstance(start, Run):
        manifest, files = start.manifest.model_copy(deep=True), start.copies()
    else:
        manifest = describe(task, Config(), None, None)
        files = input_files(manifest, Config(), None, None)
    settings: dict[str, Any] = {"fine-tuning rounds": rounds, "fine-tuning seed": seed}
    manifest.command = "finetune"
    manifest.inputs |= {name: str(value) for name, value in settings.items()}
    manifest.checksums["starting policy"] = checkpoint.digest(policy.weights)

    with ExitStack() as stack:
        if folder:
            stack.enter_context(locked(folder))
            if earlier := earlier_run(folder, resume):
                earlier.require_same(manifest)
                if earlier.finished:
                    return Result.read(folder)
        watch = stack.enter_context(display(progress))
        watch(Progress("checking", 0, rounds, {}))
        tuner = Finetuner(task, policy, seed, rounds)
        if folder:
            Run.create(folder, manifest, files)
        state, summary = run_rounds(
            tuner,
            folder,
            lambda rows: watch(Progress("training", len(rows), rounds, (rows or [{}])[-1])),
        )
        watch(Progress("evaluating", rounds, rounds, {}))
        result = conclude(folder, task, tuner.policy(state), summary, settings)
        if folder:
            checkpoint.discard(folder)
        return result
