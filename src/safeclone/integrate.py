"""Turn continuous-time dynamics into a `step` function."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from safeclone.errors import InputError
from safeclone.fastmath import once

# Explicit Runge-Kutta schemes in which each stage starts from the one before: the fraction of
# the step at which a stage is evaluated, and its weight in the result.
_SCHEMES = {
    1: ((0, 1),),
    2: ((0, 0), (1 / 2, 1)),
    3: ((0, 1 / 4), (1 / 3, 0), (2 / 3, 3 / 4)),
    4: ((0, 1 / 6), (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)),
}


def discretize(
    derivative: Callable[..., PyTree], dt: float, *, substeps: int = 1, order: int = 4
) -> Callable[..., PyTree]:
    """A `step` that holds the action for `dt` seconds.

    Args:
        derivative: `derivative(state, action)` or `derivative(state, action, params)`.
        substeps: Runge-Kutta steps within `dt`. Each must be shorter than about twice the
            fastest time constant.
        order: of the Runge-Kutta scheme, from 1 (Euler) to 4.
    """
    if order not in _SCHEMES or substeps < 1 or not dt > 0:
        raise InputError(
            f"Need dt > 0, substeps >= 1, order 1 to 4: got {dt}, {substeps}, {order}."
        )
    h, traced_once = dt / substeps, jax.jit(derivative)

    def move(state: PyTree, slope: PyTree, fraction: float) -> PyTree:
        if not fraction:
            return state
        return jax.tree.map(lambda x, k: once(x + fraction * h * k), state, slope)

    def step(state: PyTree, *held: Any) -> PyTree:
        def substep(start: PyTree, _: None) -> tuple[PyTree, None]:
            end, slope = start, None
            for fraction, weight in _SCHEMES[order]:
                slope = traced_once(move(start, slope, fraction), *held)
                end = move(end, slope, weight)
            return end, None

        return jax.lax.scan(substep, state, length=substeps)[0]

    step.__wrapped__ = derivative  # type: ignore[attr-defined]  # so that it has that signature
    return step
