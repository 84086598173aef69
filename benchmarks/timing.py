"""How every benchmark measures: by the wall clock, until JAX has finished."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Row = tuple[str, str, str]
"""What is measured, our figure, and the peer's."""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that `work` takes, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - start, result


def seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    """The median over `repeats` calls."""
    return float(np.median([timed(work)[0] for _ in range(repeats)]))
