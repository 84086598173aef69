"""The baselines that add the safety loss to the imitation loss."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from safeclone.methods.base import Budget, Info, Method, MethodState, Scalar, safety_loss, scalar


class Fused(Method):
    """Gradient steps on J + λΦ.

    Attributes:
        budget: fused steps an iteration. Give it interleaving's budget to match compute.
        safety_weight: λ.
        normalise: divide the learning rate by 1 + λ.
    """

    budget: Budget = eqx.field(default_factory=lambda: Budget(constant=1))
    safety_weight: Scalar = eqx.field(default=1.0, converter=scalar)
    normalise: bool = eqx.field(default=False, static=True)

    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]:
        weight = self.safety_weight + state.multiplier
        rate = rate / (1 + weight) if self.normalise else rate

        def objective(params: PyTree, index: Array) -> tuple[Array, Info]:
            loss = self.problem.loss(params, batch)
            distance, corrected = safety_loss(self.problem, params, draw(index))
            return loss + weight * distance, Info(loss, distance, corrected)

        def descend(index: Array, carry: tuple[MethodState, Info]) -> tuple[MethodState, Info]:
            gradient, info = jax.grad(objective, has_aux=True)(carry[0].params, index)
            return self._descend(carry[0], gradient, rate), info

        start = state, Info(scalar(0), scalar(0), scalar(0))
        return jax.lax.fori_loop(0, self.budget(state.iteration), descend, start)


class PrimalDual(Fused):
    """Fused steps whose weight grows, from `safety_weight`, by dual ascent on Φ ≤ 0.

    Attributes:
        dual_rate: the multiplier rises by this times Φ each iteration.
    """

    safety_weight: Scalar = eqx.field(default=0.0, converter=scalar)
    dual_rate: Scalar = eqx.field(default=1.0, converter=scalar)

    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]:
        state, info = super()._update(state, batch, draw, rate)
        multiplier = jnp.maximum(state.multiplier + self.dual_rate * info.safety_loss, 0)
        return state._replace(multiplier=multiplier), info
