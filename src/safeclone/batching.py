"""Run a function of one state on many, in fixed shapes and on every core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import jax
import numpy as np

from safeclone.machine import cores

_GPU_FACTOR = 16

ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
"""Compiler options. Small operations lose by being split over cores; whole chunks gain."""


def precise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in true single precision.

    By default a GPU rounds the factors of a matrix product to three digits, which would change
    a model as simple as `A @ x`.
    """

    @wraps(function)
    def exact(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return exact


def compiled(function: Callable[..., Any]) -> jax.stages.Wrapped:
    """`jax.jit`, precise and on one thread. The result cannot be called inside another `jit`."""
    return jax.jit(precise(function), compiler_options=ONE_THREAD)


def chunk_size(on_cpu: int) -> int:
    """Rows to a call: few enough for a CPU's cache, or enough to keep a GPU busy."""
    return on_cpu if jax.default_backend() == "cpu" else on_cpu * _GPU_FACTOR


def batched(
    function: Callable[..., Any], *, shared: int = 0, chunk: int = 512
) -> Callable[..., Any]:
    """Compile `function` once and map it over the first axis of NumPy arguments.

    The first `shared` arguments (weights, parameters) are the same for every row. No batch size
    causes a new trace. Results are NumPy arrays.
    """

    @compiled
    def run(common: Any, rows: Any) -> Any:
        return jax.vmap(lambda row: function(*common, *row))(rows)

    return lambda *args: in_chunks(
        lambda rows: run(args[:shared], rows), args[shared:], chunk_size(chunk)
    )


def in_chunks(function: Callable[[Any], Any], rows: Any, chunk: int) -> Any:
    """Call `function` on exactly `chunk` rows of a pytree at a time, and join the results."""
    rows = jax.tree.map(np.asarray, rows)
    count = len(jax.tree.leaves(rows)[0])

    def run(starts: range) -> list[Any]:
        calls = [
            function(jax.tree.map(lambda x, at=at: _padded(x[at : at + chunk], chunk), rows))
            for at in starts
        ]
        return jax.tree.map(np.asarray, calls)

    starts = range(0, max(count, 1), chunk)
    share = -(-len(starts) // cores())
    others = [
        _threads().submit(run, starts[at : at + share]) for at in range(share, len(starts), share)
    ]
    parts = run(starts[:share]) + [part for other in others for part in other.result()]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def together(calls: Sequence[Callable[[], Any]], *, threads: bool = True) -> list[Any]:
    """The results of independent calls. Compiled code lets go of the GIL, so they overlap.

    The first runs on the caller's thread. Users' plain Python may not be safe on two threads, so
    pass `threads=False` for a black box.
    """
    if not threads:
        return [call() for call in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        others = [pool.submit(call) for call in calls[1:]]
        return [calls[0](), *(other.result() for other in others)]


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "safeclone")


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    if len(rows) == size:
        return rows
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])
