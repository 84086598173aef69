"""Build the task of an existing run."""

import sys
from pathlib import Path

from safeclone import tasks
from safeclone.errors import InputError
from safeclone.policy import Policy
from safeclone.runs.cache import enable_compile_cache
from safeclone.runs.folder import MANIFEST
from safeclone.runs.run import Run, Source, checksum, load_policy
from safeclone.task import Task


def policy_and_task(folder: Path, given: str | None) -> tuple[Policy, Task]:
    """A run's policy, and its task: the built-in one that it names, or the one that is `given`."""
    enable_compile_cache()
    if given and folder.exists() and not (folder / MANIFEST).exists():
        policy, task = load_policy(folder), tasks.load(given, {}, None)
    else:
        run = Run.open(folder)
        policy, task = run.policy, _task_of(run, given)
    system = task.system
    for pair in ((policy.states, system.states), (policy.actions, system.actions)):
        ours, theirs = ([signal.name for signal in signals] for signals in pair)
        if ours != theirs:
            raise InputError(f"The policy has the signals {ours}, but the task has {theirs}.")
    return policy, task


def _task_of(run: Run, given: str | None) -> Task:
    manifest = run.manifest
    name = given or manifest.built_in
    if name is None:
        raise InputError(
            f"{run.folder} was trained on a task of your own, and opening a run never imports "
            f"code. Name the task's file, as in --task {manifest.task_file or 'FILE.py'}"
        )
    task = tasks.load(name, dict(run.config.options), run.track)
    file, trained_on = Source(name).file, manifest.checksums.get("task file")
    if file and trained_on and checksum(file) != trained_on:
        print(f"Note: {file} differs from the file that this run was trained on.", file=sys.stderr)
    return task
