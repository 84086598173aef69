"""The interface that every executor has, and the one that runs jobs in place."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Self

from safeclone.errors import RunError

ATTEMPTS = 3
"""How often a job is started before the death of its worker counts as the job's failure."""

Memory = dict[Any, Any]


class WorkerDied(RunError):
    """A worker was killed or crashed in the middle of a job."""


class Executor(ABC):
    """A fixed number of workers. Use it in a `with` block, or call `close`."""

    workers: int

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """`[function(item) for item in items]`, in parallel. A job's exception is raised."""
        results = {index: result() for index, result in self.as_completed(function, items)}
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        """For each job as it ends: its index, and a call that gives its result or raises.

        A job whose worker dies starts again on a new worker, so it must be safe to repeat.
        """
        waiting = deque((index, item, 1) for index, item in enumerate(items))
        idle = list(range(self.workers))
        running: dict[Future, tuple[int, int, Any, int]] = {}
        while waiting or running:
            while waiting and idle:
                worker, job = idle.pop(), waiting.popleft()
                running[self._submit(worker, function, job[1], False)] = (worker, *job)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, index, item, attempt = running.pop(future)
                idle.append(worker)
                if isinstance(future.exception(), WorkerDied) and attempt < ATTEMPTS:
                    waiting.append((index, item, attempt + 1))
                else:
                    yield index, future.result

    def each(self, function: Callable[[Memory, Any], Any], items: Sequence[Any]) -> list[Any]:
        """Run `function(memory, items[i])` on worker `i`, whose `memory` lasts between calls."""
        futures = [self._submit(worker, function, item, True) for worker, item in enumerate(items)]
        return [future.result() for future in futures]

    @abstractmethod
    def _submit(self, worker: int, function: Callable, item: Any, remembers: bool) -> Future: ...

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, also in the middle of a job."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class InProcess(Executor):
    """One worker: the caller. Nothing is copied, so any function will do."""

    def __init__(self) -> None:
        self.workers = 1
        self._memory: Memory = {}

    def _submit(self, worker: int, function: Callable, item: Any, remembers: bool) -> Future:
        future: Future = Future()
        try:
            future.set_result(function(self._memory, item) if remembers else function(item))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._memory.clear()
