"""Train every combination of some settings, each in a run folder of its own."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeclone.errors import InputError
from safeclone.evaluation import Evidence
from safeclone.executor import Executor, Processes
from safeclone.interop.logs import load_log
from safeclone.runs.cache import enable_compile_cache
from safeclone.runs.config import Config
from safeclone.runs.folder import is_vacant, locked
from safeclone.runs.run import Log, Source, describe
from safeclone.runs.sweep_results import SWEEP, Outcome, Sweep
from safeclone.runs.training import configure, earlier_run, train
from safeclone.task import Task
from safeclone.training import Settings

MAX_RUNS = 10_000
_MAX_NAME = 100

Build = Callable[[dict[str, Any]], Task]


@dataclass(frozen=True)
class _Job:
    """One run, with all that a worker needs. It is safe to repeat, since it resumes."""

    values: dict[str, Any]
    config: Config
    folder: Path
    build: Build
    source: Source
    log: Log | None

    def run(self) -> None:
        if not (self.folder.parent / SWEEP).exists():
            raise InputError(
                f"A worker cannot see {self.folder.parent}. On a cluster, the sweep's folder must "
                "be on a file system that every node has at the same path."
            )
        enable_compile_cache()
        train(
            self.build(dict(self.config.options)),
            self.config,
            data=self.log,
            out=self.folder,
            resume=True,
            progress=False,
            source=self.source,
        )

    def outcome(self, wait: Callable[[], Any] = lambda: None) -> Outcome:
        try:
            wait()
            return Outcome(self.folder, self.values, Evidence.read(self.folder))
        except Exception as error:
            return Outcome(self.folder, self.values, None, error)


def sweep(
    task: Task | Build,
    grid: Mapping[str, Iterable[Any]],
    out: str | Path,
    settings: Settings | Config | str | Path | None = None,
    *,
    data: Any = None,
    executor: Executor | None = None,
    source: Source | None = None,
    progress: Callable[[Outcome, int, int], object] | None = None,
) -> Sweep:
    """Train each combination in `grid`, and compare them.

    A second call skips the finished runs and resumes the others. A run that fails is recorded,
    and the rest go on. Every combination is checked before the first run starts.

    Args:
        task: a task, or a function that builds one from its options (the `[task]` table).
        grid: values for each setting to vary, as in `{"seed": range(3), "task.mass": [1, 2]}`.
        out: a new or empty folder, or that of an earlier sweep.
        settings, data, source: as for `train`, and the same for every run.
        executor: where the runs are trained; by default in one local process a core.
        progress: called as each run ends, with it and the numbers of ended and of all runs.
    """
    folder = Path(out).absolute()
    if not (is_vacant(folder) or (folder / SWEEP).exists()):
        raise InputError(f"{out} already exists and holds no sweep. Choose another --out.")
    points = _points(configure(settings, None, {}), grid)
    if isinstance(task, Task) and any(config.options for _, config in points):
        raise InputError("To use options under [task], give a function that builds the task.")
    build: Build = (lambda _: task) if isinstance(task, Task) else task
    enable_compile_cache()

    with locked(folder):
        jobs, finished = _plan(points, folder, build, source or Source(), data)
        outcomes = {job.folder: job.outcome() for job in finished}
        waiting = [job for job in jobs if job.folder not in outcomes]

        def so_far() -> Sweep:
            return Sweep(folder, [outcomes[job.folder] for job in jobs if job.folder in outcomes])

        so_far().save()
        with nullcontext(executor) if executor else Processes() as workers:
            for index, wait in workers.as_completed(_Job.run, waiting):
                outcome = outcomes[waiting[index].folder] = waiting[index].outcome(wait)
                so_far().save()
                if progress:
                    progress(outcome, len(outcomes), len(jobs))
        return so_far()


def _points(base: Config, grid: Mapping[str, Iterable[Any]]) -> list[tuple[dict[str, Any], Config]]:
    """The values and the whole settings of each run. The seed varies fastest."""
    axes = {}
    for key in [*(key for key in grid if key != "seed"), "seed"]:
        given = grid.get(key, [base.settings.seed])
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"The values of {key} must be a list, not {given!r}.")
        values = itertools.islice(given, MAX_RUNS + 1)
        axes[key] = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        if not axes[key]:
            raise InputError(f"There are no values for {key}.")
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"A sweep may have at most {MAX_RUNS:,} runs.")
    points = []
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        config = base.changed(chosen)
        checked = config.flat()  # So that 1 and 1.0 name the same run.
        points.append(({key: checked.get(key, value) for key, value in chosen.items()}, config))
    return points


def _plan(
    points: list[tuple[dict[str, Any], Config]],
    folder: Path,
    build: Build,
    source: Source,
    data: Any,
) -> tuple[list[_Job], list[_Job]]:
    """Every job, and the finished ones. An earlier run that had other inputs is an error."""
    built: dict[str, tuple[Task, Log | None]] = {}
    jobs: dict[str, _Job] = {}
    finished = []
    for values, config in points:
        if (name := folder_name(values)) in jobs:
            raise InputError(f"The sweep has the run {name} twice.")
        if (key := repr(config.options)) not in built:
            task = build(dict(config.options))
            if not isinstance(task, Task):
                raise InputError(f"A sweep needs a Task, not {type(task).__name__}.")
            built[key] = task, None if data is None else load_log(data, task.system)
        task, log = built[key]
        jobs[name] = _Job(values, config, folder / name, build, source, log)
        if earlier := earlier_run(folder / name, resume=True):
            earlier.require_same(describe(task, config, source, log))
            if earlier.finished:
                finished.append(jobs[name])
    return list(jobs.values()), finished


def folder_name(values: Mapping[str, Any]) -> str:
    """Such as `method=cloning,seed=0`, with a checksum if any file system would alter it."""
    texts = {
        key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in values.items()
    }
    exact = ",".join(f"{key}={text}" for key, text in sorted(texts.items()))
    name = re.sub(r"[^a-z0-9_.=,+-]+", "_", exact.lower())[:_MAX_NAME]
    return (
        name if name == exact else f"{name}~{hashlib.sha256(ascii(exact).encode()).hexdigest()[:8]}"
    )
