"""Run Python functions in this process, in local worker processes or on a Ray cluster.

Functions travel by value, so they may come from a task file, a notebook or a script without a
main guard. A worker is a fresh interpreter: forking is unsafe once JAX has started its threads.
"""

from safeclone.executor.base import Executor, InProcess, Memory, WorkerDied
from safeclone.executor.cluster import RayCluster
from safeclone.executor.local import Processes, default_workers
from safeclone.executor.wire import pack

__all__ = [
    "Executor",
    "InProcess",
    "Memory",
    "Processes",
    "RayCluster",
    "WorkerDied",
    "default_workers",
    "pack",
]
