"""Interleaved projected gradient descent (Cao and Borrelli, arXiv 2610.07167, Algorithm 1)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from safeclone.methods.base import Budget, Info, Method, MethodState, safety_loss, scalar


class Interleaved(Method):
    """θ ← S_β^K(P_η(θ)): one imitation step, then a block of steps toward projected outputs.

    Attributes:
        budget: K_t, the length of the block.
        safety_weight: λ, which scales the gradient of each safety step.
        safety_rate: β. By default it follows the learning rate η.
        refresh: project again before every safety step. Otherwise the block keeps the states
            and the targets that it began with.
    """

    budget: Budget = eqx.field(default_factory=lambda: Budget(growth=1.0))
    safety_weight: Array = eqx.field(default=1.0, converter=scalar)
    safety_rate: Array | None = eqx.field(
        default=None, converter=lambda rate: None if rate is None else scalar(rate)
    )
    refresh: bool = eqx.field(default=True, static=True)

    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]:
        state, loss = self._imitate(state, batch, rate)
        safety_rate = rate if self.safety_rate is None else self.safety_rate
        targets = None
        if not self.refresh:
            targets = self.problem.project(self.problem.outputs(state.params, draw(0)), draw(0))

        def correct(index: Array, carry: tuple[MethodState, Info]) -> tuple[MethodState, Info]:
            state, _ = carry
            (distance, corrected), gradient = jax.value_and_grad(safety_loss, 1, has_aux=True)(
                self.problem, state.params, draw(index if self.refresh else 0), targets
            )
            gradient = optax.tree.scale(self.safety_weight, gradient)
            return self._descend(state, gradient, safety_rate), Info(loss, distance, corrected)

        start = state, Info(loss, scalar(0), scalar(0))
        return jax.lax.fori_loop(0, self.budget(state.iteration), correct, start)
