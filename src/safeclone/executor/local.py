"""Worker processes on this machine."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from safeclone.errors import InputError
from safeclone.executor.base import Executor, WorkerDied
from safeclone.executor.wire import Worker, pack, unpack_answer
from safeclone.machine import cores

MAX_PROCESSES = 256


class Processes(Executor):
    """Local processes, by default one a core. They start on first use and end with their parent."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = default_workers() if workers is None else workers
        if not 1 <= self.workers <= MAX_PROCESSES:
            raise InputError(f"workers must be from 1 to {MAX_PROCESSES}, not {self.workers}.")
        self._children = [_Child() for _ in range(self.workers)]

    def _submit(self, worker: int, function: Callable, item: Any, remembers: bool) -> Future:
        child = self._children[worker]
        return child.line.submit(child.ask, pack((function, item, remembers)))

    def close(self) -> None:
        for child in self._children:
            child.close()


def default_workers() -> int:
    """The cores that this process may use, or `SAFECLONE_WORKERS`. It is 1 inside a worker."""
    if text := os.environ.get("SAFECLONE_WORKERS"):
        if not text.isdecimal():
            raise InputError(f"SAFECLONE_WORKERS must be a whole number, not {text!r}.")
        return int(text)
    return min(cores(), MAX_PROCESSES)


class _Child:
    """A child process, and the thread (`line`) that talks to it. A dead child is replaced."""

    def __init__(self) -> None:
        self.line = ThreadPoolExecutor(1)
        self._process: Any = None
        self._closed = False

    def ask(self, request: bytes) -> Any:
        if self._process is None:
            start = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as e; e._serve()"
            command = [sys.executable, "-c", start, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            if self._closed:
                raise EOFError
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerDied(f"A worker process died with status {self._reap()}.") from None
        return unpack_answer(answer)

    def _reap(self) -> int:
        process, self._process = self._process, None
        with suppress(OSError), process:
            process.kill()
        return process.wait()

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        self.line.shutdown(cancel_futures=True)
        if self._process:
            self._reap()


def _serve() -> None:
    """A child's main loop. Answers take over standard output, so what a job prints is diverted."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    source, sink = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(source))
        finally:
            os._exit(0)  # The parent is gone, however it ended.

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    while True:
        pickle.dump(worker.answer(requests.get()), sink)
        sys.stdout.flush()
        sink.flush()
