"""The built-in tasks, and users' task files."""

import atexit
import gc
import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safeclone.errors import InputError, unknown

if TYPE_CHECKING:
    from safeclone.task import Task

BUILT_IN = {
    "racing": "racing.options",
    "cartpole": "cartpole",
    "quadrotor": "quadrotor",
    "double-integrator": "double_integrator",
}


def load(name: str, options: Mapping[str, Any] | None = None, track: Path | None = None) -> "Task":
    """A built-in task, or what `task()` returns in the Python file `name`.

    `options`, and `track` if given, are passed to that function by keyword.
    """
    from safeclone.task import Task

    options = {**(options or {}), **({} if track is None else {"track": track})}
    if name in BUILT_IN:
        return _call(importlib.import_module(f"{__name__}.{BUILT_IN[name]}").task, options, name)
    if not name.endswith(".py"):
        raise InputError(f"{unknown('task', name, BUILT_IN)} Or give the path of a .py file.")
    path = Path(name).resolve()
    if not path.is_file():
        raise InputError(f"There is no task file {name}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script: it may import its neighbours
    atexit.unregister(gc.freeze)  # No quick exit: the user's objects may have files to close.
    try:
        build = runpy.run_path(str(path), run_name="safeclone_task").get("task")
        if not callable(build):
            raise InputError(f"{name} must define a function task() that returns a Task.")
        task = _call(build, options, name)
    except InputError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{name}{where}: {type(error).__name__}: {error}") from error
    if not isinstance(task, Task):
        raise InputError(f"task() in {name} must return a Task, not {type(task).__name__}.")
    return task


def _call(build: Callable[..., "Task"], options: Mapping[str, Any], name: str) -> "Task":
    parameters = inspect.signature(build).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options.keys() - parameters.keys():
            raise unknown(f"option of {name}", key, parameters)
    return build(**options)
