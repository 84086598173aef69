"""What the SCPO experiments share."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

LABELS = {"paper": "SCPO, the paper's", "sliding": "SCPO, our default"}


def descend(
    loss: Callable[[Any], Any], params: Any, optimiser: optax.GradientTransformation, steps: int
) -> Iterator[Any]:
    """The iterates of plain full-batch training, which the baselines use."""

    @jax.jit
    def update(params: Any, state: Any) -> tuple[Any, Any]:
        change, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, change), state

    state = optimiser.init(params)
    for _ in range(steps):
        params, state = update(params, state)
        yield params
