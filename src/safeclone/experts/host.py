"""Experts written in ordinary Python: solvers, controllers with memory, anything callable."""

import copy
import io
import itertools
import pickle
import uuid
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from safeclone.errors import InputError
from safeclone.executor import Executor, InProcess, Memory, Processes, default_workers, pack
from safeclone.experts.base import Expert, Labeller, Labels
from safeclone.system import System

Solver = Callable[[np.ndarray], Any]
_JITTED = type(jax.jit(lambda: None))


class HostExpert(Expert):
    """Any Python callable, with one instance for each episode, spread over processes.

    A *solver* takes one state (a float64 vector) and returns the action, or `(action, ok)` with a
    Boolean status. An exception, None, a false status, or an answer that is not finite or has the
    wrong size is a failure: that label is dropped and counted. A solver with a `reset()` method
    is reset and used again for a later episode; any other is built anew.

    Args:
        factory: builds a solver. It is called in the process that uses the solver, so the solver
            itself need not pickle.
        batch: episodes to run at once, and so the number of solvers alive.
        workers: a number of local processes (1 is this one), or an `Executor`. By default one a
            core. Labels do not depend on it.

    Attributes:
        calls, failures: labels asked for and labels dropped, so far.
        first_error: why the first dropped label failed.
    """

    def __init__(
        self,
        factory: Callable[[], Solver],
        *,
        batch: int = 16,
        workers: int | Executor | None = None,
    ) -> None:
        if not callable(factory):
            raise InputError(f"The expert's factory must be callable, not {factory!r}.")
        if batch < 1:
            raise InputError(f"The expert's batch must be at least 1, not {batch}.")
        self.factory, self.batch, self.workers = factory, batch, workers
        self.calls = self.failures = 0
        self.first_error: str | None = None
        self._indivisible = False
        self._session: _Session | None = None

    @classmethod
    def of(cls, solver: Solver, *, batch: int = 64, workers: int | Executor = 1) -> "HostExpert":
        """An expert from a plain callable. Each episode gets a copy of it as it is now.

        The copy takes in its closure and the globals that it uses from a script. A callable that
        cannot be copied runs one episode at a time, and should have `reset()` if it has memory.
        """
        if factory := _copier(solver):
            return cls(factory, batch=batch, workers=workers)
        expert = cls(lambda: solver, batch=1, workers=1)
        expert._indivisible = True
        return expert

    def start(self, system: System, episodes: int) -> Labeller:
        if self._indivisible and episodes > 1:
            raise InputError(
                "The expert cannot be copied, so episodes would share its memory. Run one at a "
                "time, or give HostExpert a function that builds it."
            )
        session = self._session = self._session or _Session(self.factory, self.workers)
        group = next(session.groups)

        def label(states: np.ndarray) -> Labels:
            answers = session.ask(group, np.asarray(states, np.float64), len(system.actions))
            errors = [error for _, error in answers if error]
            self.calls += len(answers)
            self.failures += len(errors)
            self.first_error = self.first_error or next(iter(errors), None)
            actions = np.reshape([action for action, _ in answers], (episodes, len(system.actions)))
            return Labels(
                actions.clip(system.low, system.high).astype(np.float32),
                np.array([error is None for _, error in answers], bool),
            )

        weakref.finalize(label, session.ended.append, group)
        return label

    def close(self) -> None:
        """Stop the expert's own processes now, not at exit. It starts new ones when needed."""
        if self._session:
            self._session.close()
        self._session = None

    def __getstate__(self) -> dict[str, Any]:
        workers = None if isinstance(self.workers, Executor) else self.workers
        return vars(self) | {"_session": None, "workers": workers}


def _copier(solver: Solver) -> Callable[[], Solver] | None:
    shared: list[Any] = []

    def share(part: Any) -> int | None:
        # A jitted function has no memory, and each copy of it would be compiled again.
        if not isinstance(part, _JITTED):
            return None
        shared.append(part)
        return len(shared) - 1

    with suppress(Exception):
        factory = partial(_thaw, pack(solver, share), shared)
        factory()
        return factory
    with suppress(Exception):
        # `deepcopy` hands a function back as it is, closure and all.
        if (original := copy.deepcopy(solver)) is not solver:
            return partial(copy.deepcopy, original)
    return None


def _thaw(frozen: bytes, shared: list[Any]) -> Solver:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    return Unpickler(io.BytesIO(frozen)).load()


class _Request(NamedTuple):
    session: str
    factory: Callable[[], Solver] | None
    ended: list[int]
    group: int
    states: np.ndarray
    size: int


class _Session:
    """The link to the workers. A *group* is the episodes of one `start`."""

    def __init__(self, factory: Callable[[], Solver], workers: int | Executor | None) -> None:
        if workers is None and (workers := default_workers()) > 1:
            try:
                pack(factory)
            except InputError as error:
                warnings.warn(f"The expert runs in one process. {error}", stacklevel=3)
                workers = 1
        if isinstance(workers, Executor):
            self.executor = workers
            self.close: Callable[[], Any] = lambda: None
        else:
            self.executor = InProcess() if workers == 1 else Processes(workers)
            self.close = weakref.finalize(self, self.executor.close)
        self.name = uuid.uuid4().hex
        self.unsent: Callable[[], Solver] | None = factory
        self.groups = itertools.count()
        self.ended: list[int] = []

    def ask(self, group: int, states: np.ndarray, size: int) -> list[tuple[np.ndarray, str | None]]:
        ended = [self.ended.pop() for _ in range(len(self.ended))]
        requests = [
            _Request(self.name, self.unsent, ended, group, share, size)
            for share in np.array_split(states, self.executor.workers)
        ]
        answers = self.executor.each(_answer, requests)
        self.unsent = None
        return list(itertools.chain.from_iterable(answers))


@dataclass
class _Solvers:
    """One worker's solvers: those lent to running episodes, and those that can be reset."""

    factory: Callable[[], Solver]
    lent: dict[int, list[Solver]] = field(default_factory=dict)
    spare: list[Any] = field(default_factory=list)

    def fresh(self) -> Solver:
        try:
            solver = self.spare.pop() if self.spare else self.factory()
            if hasattr(solver, "reset"):
                solver.reset()
        except Exception as error:
            raise InputError(f"Building or resetting the expert failed: {_text(error)}") from error
        if not callable(solver):
            raise InputError(f"The expert's factory must return a callable, not {solver!r}.")
        return solver


def _answer(memory: Memory, request: _Request) -> list[tuple[np.ndarray, str | None]]:
    if request.factory is not None:
        memory.setdefault(request.session, _Solvers(request.factory))
    solvers = memory[request.session]
    for group in request.ended:
        solvers.spare += [s for s in solvers.lent.pop(group, []) if hasattr(s, "reset")]
    if request.group not in solvers.lent:
        solvers.lent[request.group] = [solvers.fresh() for _ in request.states]
    pairs = zip(solvers.lent[request.group], request.states, strict=True)
    return [_solve(solver, state, request.size) for solver, state in pairs]


def _solve(solver: Solver, state: np.ndarray, size: int) -> tuple[np.ndarray, str | None]:
    """The action, and what went wrong if anything did."""
    nothing = np.full(size, np.nan)
    if not np.isfinite(state).all():
        return nothing, "The state is not finite."
    try:
        answer, ok = solver(state.copy()), True
        if isinstance(answer, tuple) and len(answer) == 2 and np.asarray(answer[1]).dtype == bool:
            answer, ok = answer[0], bool(answer[1])
        if answer is None:
            return nothing, "The expert returned None."
        action = np.array(answer, np.float64).ravel()
    except Exception as error:
        return nothing, _text(error)
    if action.size != size:
        return nothing, f"The expert returned {action.size} values, but the action has {size}."
    if not np.isfinite(action).all():
        return nothing, f"The expert returned {action}, which is not finite."
    return action, None if ok else "The expert reported a failed solve."


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
