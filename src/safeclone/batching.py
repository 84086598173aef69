"""Run a function of one state on many. The batch layout is chosen here and nowhere else."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def batched(
    function: Callable[..., Any], *, shared: int = 0, chunk: int = 512
) -> Callable[..., Any]:
    """Compile `function` once and map it over the first axis of NumPy arguments.

    The first `shared` arguments (weights, parameters) are the same for every row. Rows are
    padded and cut into chunks of one shape, so no batch size causes a new trace. Results are
    NumPy arrays.
    """

    @jax.jit
    def run(common: Any, rows: Any) -> Any:
        return jax.vmap(lambda row: function(*common, *row))(rows)

    def call(*args: Any) -> Any:
        common, rows = args[:shared], jax.tree.map(np.asarray, args[shared:])
        count = len(jax.tree.leaves(rows)[0])
        parts = [
            run(common, jax.tree.map(lambda x, at=at: _padded(x[at : at + chunk], chunk), rows))
            for at in range(0, max(count, 1), chunk)
        ]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)

    return call


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    if len(rows) == size:
        return rows
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])
