"""Independent random streams, so that training can never see an evaluation start."""

import zlib

import numpy as np
from numpy.typing import NDArray


def stream(*path: int | str) -> np.random.Generator:
    """The generator named by `path`, such as `stream(seed, "mining", round)`.

    Training's paths begin with its seed. Evaluation's begin with `"evaluation"` and hold no
    training seed, so every run is judged on the same starts.
    """
    words = [
        (1, zlib.crc32(part.encode())) if isinstance(part, str) else (0, part) for part in path
    ]
    return np.random.default_rng([len(path), *(word for pair in words for word in pair)])


def key_data(rng: np.random.Generator, count: int) -> NDArray[np.uint32]:
    """Data of `count` JAX keys. A longer draw from the same stream begins with a shorter one."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)
