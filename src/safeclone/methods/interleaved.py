"""Interleaved projected gradient descent (Cao and Borrelli, arXiv 2610.07167, Algorithm 1)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from safeclone.methods.base import (
    Budget,
    Info,
    Method,
    MethodState,
    Outputs,
    Scalar,
    scalar,
    shortfall,
)

_Carry = tuple[MethodState, Outputs, Info]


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
    safety_weight: Scalar = eqx.field(default=1.0, converter=scalar)
    safety_rate: Scalar | None = eqx.field(
        default=None, converter=lambda rate: None if rate is None else scalar(rate)
    )
    refresh: bool = eqx.field(default=True, static=True)

    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]:
        state, loss = self._imitate(state, batch, rate)
        safety_rate = rate if self.safety_rate is None else self.safety_rate

        def objective(params: PyTree, index: Array, held: Outputs) -> tuple[Array, Any]:
            states = draw(index if self.refresh else 0)
            outputs = self.problem.outputs(params, states)

            # Fixed targets are also projected here, from the very outputs that they are compared
            # with. Outputs compiled elsewhere round differently, and safe states would be pulled.
            def project() -> Outputs:
                targets = self.problem.project(jax.lax.stop_gradient(outputs), states)
                return targets.astype(outputs.dtype)

            targets = project() if self.refresh else jax.lax.cond(index == 0, project, lambda: held)
            distance, corrected = shortfall(outputs, targets)
            return self.safety_weight * distance, (targets, Info(loss, distance, corrected))

        def correct(index: Array, carry: _Carry) -> _Carry:
            state, held, last = carry
            gradient, (targets, info) = jax.grad(objective, has_aux=True)(state.params, index, held)
            corrected = jnp.where(self.refresh | (index == 0), info.corrected, last.corrected)
            state = self._descend(state, gradient, safety_rate)
            return state, targets, info._replace(corrected=corrected)

        like = jax.eval_shape(lambda params: self.problem.outputs(params, draw(0)), state.params)
        start = state, jnp.zeros(like.shape, like.dtype), Info(loss, scalar(0), scalar(0))
        state, _, info = jax.lax.fori_loop(0, self.budget(state.iteration), correct, start)
        return state, info
