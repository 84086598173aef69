"""From a task to a policy with its evidence, and optionally to a run folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safeclone.errors import InputError, RunError
from safeclone.interop.logs import load_log
from safeclone.policy import Policy
from safeclone.runs import checkpoint
from safeclone.runs.cache import enable_compile_cache
from safeclone.runs.config import Config
from safeclone.runs.folder import CONFIG, MANIFEST, is_vacant, locked
from safeclone.runs.progress import Progress, Watcher, board, display
from safeclone.runs.publishing import Result, conclude, preload, save_policy
from safeclone.runs.run import Run, Source, describe, input_files
from safeclone.task import Task
from safeclone.training import Settings, Trainer


class _Counted(Protocol):
    @property
    def round(self) -> Any: ...


State = TypeVar("State", bound=_Counted)


class Learner(Protocol[State]):
    """What the loop of rounds needs. A step never changes the state that it is given."""

    def init(self) -> State: ...
    def step(self, state: State) -> State: ...
    def done(self, state: State) -> bool: ...
    def policy(self, state: State) -> Policy: ...
    def summary(self, state: State) -> dict[str, Any]: ...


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
    logs = _board_folder(tensorboard, folder)
    enable_compile_cache()

    with ExitStack() as stack:
        if folder:
            stack.enter_context(locked(folder))
            earlier = earlier_run(folder, resume)  # Another run may have come before the lock.
        data = stored(earlier.log) if earlier and data is None else data
        log = None if data is None else load_log(data, task.system)
        watchers = stack.enter_context(display(progress)), stack.enter_context(board(logs))

        def tell(stage: str, history: list[dict[str, Any]]) -> None:
            most = config.settings.sized(task.steps).most_rounds
            now = Progress(stage, len(history), most, (history or [{}])[-1])
            for watcher in watchers:
                watcher(now)

        tell("checking", [])
        if earlier:
            earlier.require_same(describe(task, config, source, log))
            if earlier.finished:
                checkpoint.discard(earlier.folder)
                return Result.read(earlier.folder)
        trainer = Trainer(task, config.settings, log, preload if folder else tuple)
        if folder:
            manifest = describe(task, config, source, log)
            Run.create(folder, manifest, input_files(manifest, config, source, log))
        state, summary = run_rounds(trainer, folder, lambda history: tell("training", history))

        safety_filter = trainer.filter(state)
        tell("evaluating", summary["history"])
        result = conclude(
            folder,
            task,
            trainer.policy(state),
            summary,
            config.table(),
            expert=trainer.expert,
            recoverable=None if safety_filter is None else safety_filter.recoverable,
        )
        if folder:
            checkpoint.discard(folder)
        return result


def run_rounds(
    trainer: Learner[State], folder: Path | None, tell: Callable[[Any], object]
) -> tuple[State, dict[str, Any]]:
    """Step from the newest checkpoint to the end. If that is cut short, keep the best policy."""
    state = checkpoint.latest(folder, trainer.init()) if folder else trainer.init()
    try:
        with checkpoint.recording(folder) if folder else nullcontext() as record:
            while True:
                summary = trainer.summary(state)
                tell(summary["history"])
                if trainer.done(state):
                    return state, summary
                state = trainer.step(state)
                if record:
                    record(int(state.round), state)
    except (KeyboardInterrupt, RunError) as error:
        if folder and int(state.round):
            _rescue(folder, trainer.policy(state), int(state.round), error)
        raise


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
        settings = (stored(earlier.folder / CONFIG) if earlier else None) or Config()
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
