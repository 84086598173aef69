"""Behaviour cloning: the baseline that ignores safety."""

from collections.abc import Callable
from typing import Any

from jax.typing import ArrayLike
from jaxtyping import Array

from safeclone.methods.base import Info, Method, MethodState, scalar


class Cloning(Method):
    """One gradient step on the imitation loss."""

    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]:
        state, loss = self._imitate(state, batch, rate)
        return state, Info(loss, scalar(0), scalar(0))
