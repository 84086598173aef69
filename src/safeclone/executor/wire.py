"""How jobs and their answers travel between processes that the same user has started."""

import io
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from safeclone.errors import InputError, RunError
from safeclone.executor.base import Memory

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def pack(value: Any, persistent_id: Callable[[Any], Any] | None = None) -> bytes:
    """Pickle `value`, together with the code that it needs from the user's own scripts.

    `persistent_id` is pickle's hook for the parts that are to be left out.
    """
    file = io.BytesIO()
    with ExitStack() as undo:

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> Any:
                return persistent_id and persistent_id(part)

            def reducer_override(self, part: Any) -> Any:
                if isinstance(part, type | FunctionType):
                    module = sys.modules.get(part.__module__)
                    registered = cloudpickle.list_registry_pickle_by_value()
                    if module and _is_script(module) and module.__name__ not in registered:
                        cloudpickle.register_pickle_by_value(module)
                        undo.callback(cloudpickle.unregister_pickle_by_value, module)
                return super().reducer_override(part)

        try:
            Pickler(file).dump(value)
        except Exception as error:
            raise InputError(f"Cannot copy this to another process: {error}") from error
    return file.getvalue()


def _is_script(module: ModuleType) -> bool:
    """Whether it is a loose file, or one loaded by its path, that a worker may not find."""
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or file.startswith(_INSTALLED):
        return False
    return not module.__package__ or not _importable(module.__package__.partition(".")[0])


@cache
def _importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class Worker:
    """The far end, in a child process or a Ray worker."""

    def __init__(self) -> None:
        self.memory: Memory = {}
        os.environ["SAFECLONE_WORKERS"] = "1"
        # Workers share the GPU, of which JAX otherwise reserves three quarters.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def answer(self, request: bytes) -> bytes:
        """Run a packed job. Its exception is part of the answer."""
        try:
            function, item, remembers = pickle.loads(request)
            return pack((function(self.memory, item) if remembers else function(item), None))
        except Exception as error:
            if not isinstance(error, InputError | RunError):  # These name their own cause.
                error.add_note(f"In the worker:\n{traceback.format_exc()}")
            try:
                pickle.loads(answer := pack((None, error)))
            except Exception:
                answer = pack((None, RunError(f"{type(error).__name__}: {error}")))
            return answer


def unpack_answer(answer: bytes) -> Any:
    """The job's result, or its exception raised."""
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return result
