"""From a task to a policy with its evidence, and optionally to a run folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safeclone.errors import InputError, RunError
from safeclone.evaluation import Evaluation, Evidence, gather
from safeclone.interop.logs import load_log
from safeclone.policy import Policy
from safeclone.runs import checkpoint
from safeclone.runs.cache import enable_compile_cache
from safeclone.runs.config import Config
from safeclone.runs.folder import CONFIG, MANIFEST, is_vacant, locked
from safeclone.runs.progress import Progress, Watcher, board, display
from safeclone.runs.publishing import publish, save_policy
from safeclone.runs.run import Manifest, Run, Source, describe
from safeclone.task import Task
from safeclone.training import Settings, Trainer


@dataclass(frozen=True)
class Result:
    """A trained policy and what is known about it.

    Attributes:
        summary: why training stopped, notes, and each round's figures.
        folder: the run folder, if one was written.
    """

    policy: Policy
    evidence: Evidence = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    settings: Settings = field(repr=False)
    folder: Path | None

    @property
    def safety(self) -> Evaluation:
        """The bare policy on the nominal bank."""
        return self.evidence.banks["nominal"]


def train(
    task: Task,
    settings: Settings | Config | str | Path | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool | Watcher | None = None,
    tensorboard: bool | str | Path = False,
    source: Source | None = None,
    **changes: Any,
) -> Result:
    """Train a policy for `task`, and evaluate it on starts that training has not seen.

    Args:
        settings: `Settings`, or the path of a TOML file.
        data: a log to imitate: `(states, actions)`, or anything else that `load_log` reads.
        out: a new or empty run folder. Without it, no results are written.
        resume: go on with the run in `out`, if there is one. Its own settings and log stand in
            for any that are not given.
        progress: a bar on a terminal by default. `False` hides it, `True` also reports to a log
            file, and a function receives each `Progress`.
        tensorboard: a folder for TensorBoard logs, or `True` for `out/tensorboard`.
        source: where the task came from, so that later commands can build it again.
        changes: single settings, such as `seed=1`. They override `settings`.
    """
    if not isinstance(task, Task):
        raise InputError(f"train needs a Task, not {type(task).__name__}.")
    folder = None if out is None else Path(out)
    earlier = earlier_run(folder, resume)
    config = configure(settings, earlier, changes)
    if config.options and source is None and (settings is not None or "task" in changes):
        raise InputError(
            "The options under [task] cannot change a task that is already built. Build it with "
            "Config.read(path).options, and train with Config.read(path).settings."
        )
    enable_compile_cache()
    data = stored(earlier and earlier.log) if data is None else data
    log = None if data is None else load_log(data, task.system)
    if folder:
        manifest, files = describe(task, config, source, data, log)
        if earlier:
            earlier.require_same(manifest)

    with ExitStack() as stack:
        logs = _board_folder(tensorboard, folder)
        watchers = stack.enter_context(display(progress)), stack.enter_context(board(logs))

        def tell(stage: str, history: list[dict[str, Any]]) -> None:
            now = Progress(stage, len(history), config.settings.rounds, (history or [{}])[-1])
            for watcher in watchers:
                watcher(now)

        tell("checking", [])
        trainer = Trainer(task, config.settings, log)
        state = trainer.init()
        if folder:
            stack.enter_context(claimed(folder, manifest, resume))
            Run.create(folder, manifest, files)
            state = checkpoint.latest(folder, state)

        try:
            tell("training", trainer.summary(state)["history"])
            while not trainer.done(state):
                state = trainer.step(state)
                if folder:
                    checkpoint.record(folder, int(state.round), state)
                tell("training", trainer.summary(state)["history"])
        except (KeyboardInterrupt, RunError) as error:
            if folder and int(state.round):
                _rescue(folder, trainer.policy(state), int(state.round), error)
            raise

        policy, summary = trainer.policy(state), trainer.summary(state)
        if folder:
            save_policy(folder, policy)
        tell("evaluating", summary["history"])
        safety_filter = trainer.filter(state)
        evidence = gather(
            task,
            policy,
            expert=trainer.expert,
            recoverable=None if safety_filter is None else safety_filter.recoverable,
        )
        if folder:
            publish(folder, task, policy, evidence, summary, config.table())
    return Result(policy, evidence, summary, config.settings, folder)


def earlier_run(folder: Path | None, resume: bool) -> Run | None:
    """The run to go on with, or None for a new one. A folder with other content is refused."""
    if folder is None and resume:
        raise InputError("Resuming needs the run's folder: give --out.")
    if folder is None or is_vacant(folder):
        return None
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} already exists and is not empty. Choose another --out.")
    if not resume:
        raise InputError(
            f"{folder} already exists and holds a run. Choose another --out, or add --resume."
        )
    return Run.open(folder)


def configure(
    settings: Settings | Config | str | Path | None, earlier: Run | None, changes: Mapping[str, Any]
) -> Config:
    """The given settings, or else the earlier run's, or else the defaults, with `changes`."""
    if settings is None:
        settings = stored(earlier and earlier.folder / CONFIG) or Config()
    if isinstance(settings, str | Path):
        settings = Config.read(Path(settings))
    if isinstance(settings, Settings):
        settings = Config(settings)
    if not isinstance(settings, Config):
        raise InputError(f"settings must be Settings or a file's path, not {settings!r}.")
    return settings.changed(changes)


def stored(path: Path | None) -> Path | None:
    """`path` if it exists: a run that was killed as it began may lack a copy of an input."""
    return path if path and path.exists() else None


@contextmanager
def claimed(folder: Path, manifest: Manifest, resume: bool) -> Iterator[None]:
    """Lock `folder`, and check again that no other run has taken it meanwhile."""
    with locked(folder):
        if earlier := earlier_run(folder, resume):
            earlier.require_same(manifest)
        yield


def _board_folder(tensorboard: bool | str | Path, folder: Path | None) -> Path | None:
    if not isinstance(tensorboard, bool):
        return Path(tensorboard)
    if tensorboard and folder is None:
        raise InputError("Without `out`, `tensorboard` must be a folder for the logs.")
    return folder / "tensorboard" if tensorboard and folder else None


def _rescue(folder: Path, policy: Policy, rounds: int, cause: BaseException) -> None:
    """Save the best policy so far. If that fails too, `cause` is still the error to report."""
    try:
        save_policy(folder, policy)
    except (InputError, RunError):
        return
    cause.add_note(f"The best policy up to round {rounds} is in {folder}, not yet evaluated.")
