"""Workers on a Ray cluster."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from safeclone.errors import InputError
from safeclone.executor.base import Executor, WorkerDied
from safeclone.executor.wire import Worker, pack, unpack_answer


class RayCluster(Executor):
    """Workers on a running Ray cluster, by default one for each of its CPUs.

    Every node needs this package. An existing connection is used and left open.
    """

    def __init__(self, address: str = "auto", workers: int | None = None) -> None:
        if address in ("", "local"):  # Ray would start a cluster, with its reporting switched on.
            raise InputError(f"Ray needs a running cluster's HOST:PORT or auto, not {address!r}.")
        try:
            import ray
        except ImportError as error:
            raise InputError("Ray is not installed: pip install 'safeclone[ray]'.") from error
        if workers is not None and workers < 1:
            raise InputError(f"workers must be at least 1, not {workers}.")
        self._ray, self._cleanup = ray, ExitStack()
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Cannot reach a Ray cluster at {address!r}: {error}") from error
            self._cleanup.callback(ray.shutdown)
        self.workers = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._task = ray.remote(max_retries=0)(_answer_once)
        self._actor = ray.remote(scheduling_strategy="SPREAD")(Worker)
        self._actors: dict[int, Any] = {}

    def _submit(self, worker: int, function: Callable, item: Any, remembers: bool) -> Future:
        # Only a job that remembers is tied to a worker. Any other goes to whichever node is free.
        if remembers and worker not in self._actors:
            self._actors[worker] = self._actor.remote()
        target = self._actors[worker].answer if remembers else self._task
        future: Future = Future()

        def deliver(done: Future) -> None:
            if done.exception():
                self._actors.pop(worker, None)
                future.set_exception(WorkerDied(f"A Ray worker died: {done.exception()}"))
                return
            try:
                future.set_result(unpack_answer(done.result()))
            except Exception as error:
                future.set_exception(error)

        target.remote(pack((function, item, remembers))).future().add_done_callback(deliver)
        return future

    def close(self) -> None:
        self._actors.clear()
        self._cleanup.close()


def _answer_once(request: bytes) -> bytes:
    return Worker().answer(request)
