"""Lets every runtime take one vector or a batch, with the same check. It needs no JAX."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from safeclone.errors import InputError


def on_rows(function: Callable[[np.ndarray], np.ndarray], x: ArrayLike, width: int) -> np.ndarray:
    """Apply a function of a contiguous float32 matrix to `x` of shape `(..., width)`."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(x, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected an array of numbers: {error}") from error
    if array.shape[-1:] != (width,):
        raise InputError(f"Expected shape ({width},) or (batch, {width}), not {array.shape}.")
    result = function(array.reshape(-1, width))
    return result.reshape(*array.shape[:-1], result.shape[1])
