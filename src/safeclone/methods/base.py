"""What every update rule shares: the problem, the state and the two kinds of gradient."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

Outputs = Float[Array, "batch outputs"]


class Problem(NamedTuple):
    """Minimise `loss` while `outputs` stay inside the sets that `project` stands for.

    Attributes:
        loss: `loss(params, batch)`, the imitation loss J.
        outputs: `outputs(params, safety_batch)`, the network's outputs at the safety states.
        project: `project(outputs, safety_batch)`, the nearest safe outputs. It is never
            differentiated. A row that is not finite means "no target" and is left alone.
    """

    loss: Callable[[PyTree, Any], Array]
    outputs: Callable[[PyTree, Any], Outputs]
    project: Callable[[Outputs, Any], Outputs]


class MethodState(NamedTuple):
    """Everything that changes in training; saving it is all that resuming takes."""

    params: PyTree
    optimizer: optax.OptState
    iteration: Array
    gradient_steps: Array
    multiplier: Array
    """The dual variable, which only the primal-dual method moves."""


class Info(NamedTuple):
    """Read-outs of one outer iteration, each taken before its last update."""

    loss: Array
    safety_loss: Array
    """Φ: half the mean squared distance from the outputs to their targets."""
    corrected: Array
    """The share of safety states whose output was not safe, when last projected."""


Scalar = Any
"""A field that is given as a number, and that `scalar` turns into an array."""


def scalar(value: ArrayLike) -> Array:
    """A setting as an array, so that changing it causes no new trace."""
    return jnp.asarray(value, float)


class Method(eqx.Module):
    """An update rule: pure `init` and `step` functions over any pytree of weights.

    Attributes:
        direction: turns a gradient into a step before the learning rate is applied:
            `optax.scale_by_adam()`, or `optax.identity()` for plain gradient descent. One state
            serves imitation and safety steps, since Adam would otherwise blow rare, small safety
            gradients up to full-size steps.
    """

    problem: Problem = eqx.field(static=True)
    direction: optax.GradientTransformation = eqx.field(static=True, default=optax.scale_by_adam())

    def init(self, params: PyTree) -> MethodState:
        """The state before the first step."""
        zero = jnp.zeros((), jnp.int32)
        return MethodState(params, self.direction.init(params), zero, zero, scalar(0))

    def step(
        self, state: MethodState, batch: Any, safety_batch: Any, rate: ArrayLike
    ) -> tuple[MethodState, Info]:
        """One outer iteration with learning rate `rate` (η).

        `safety_batch` may be a function of the index of the safety step, to give each step of a
        block its own states.
        """
        draw = safety_batch if callable(safety_batch) else lambda _: safety_batch
        state, info = self._update(state, batch, draw, scalar(rate))
        return state._replace(iteration=state.iteration + 1), info

    @abstractmethod
    def _update(
        self, state: MethodState, batch: Any, draw: Callable[[ArrayLike], Any], rate: Array
    ) -> tuple[MethodState, Info]: ...

    def _descend(self, state: MethodState, gradient: PyTree, rate: Array) -> MethodState:
        step, optimizer = self.direction.update(gradient, state.optimizer, state.params)
        params = jax.tree.map(lambda p, s: p - rate.astype(p.dtype) * s, state.params, step)
        return state._replace(
            params=params, optimizer=optimizer, gradient_steps=state.gradient_steps + 1
        )

    def _imitate(self, state: MethodState, batch: Any, rate: Array) -> tuple[MethodState, Array]:
        loss, gradient = jax.value_and_grad(self.problem.loss)(state.params, batch)
        return self._descend(state, gradient, rate), loss


def safety_loss(
    problem: Problem, params: PyTree, safety_batch: Any, targets: Outputs | None = None
) -> tuple[Array, Array]:
    """Φ and the share of states corrected. Targets are projected afresh unless given."""
    outputs = problem.outputs(params, safety_batch)
    if targets is None:
        targets = problem.project(jax.lax.stop_gradient(outputs), safety_batch)
    return shortfall(outputs, targets)


def shortfall(outputs: Outputs, targets: Outputs) -> tuple[Array, Array]:
    """Half the mean squared distance to the finite targets, and the share that are missed."""
    usable = jnp.isfinite(targets).all(axis=1, keepdims=True)
    # Subtraction alone is not exact: a fused multiply-add skips the rounding of `outputs`.
    missed = usable & (outputs != targets)
    squared = jnp.sum(jnp.where(missed, outputs - targets, 0) ** 2, axis=1)
    return jnp.mean(squared) / 2, jnp.mean(squared > 0, dtype=squared.dtype)


class Budget(eqx.Module):
    """Steps in a safety block: K_t = constant + ceil(growth · log(t + 2))."""

    growth: Scalar = eqx.field(default=0.0, converter=scalar)
    constant: Scalar = eqx.field(default=0, converter=scalar)

    def __call__(self, iteration: Array) -> Array:
        logarithm = jnp.log(scalar(iteration) + 2)
        return (self.constant + jnp.ceil(self.growth * logarithm)).astype(jnp.int32)
