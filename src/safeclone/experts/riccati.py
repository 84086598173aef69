"""The backward pass of iLQR with action limits, for many problems at once.

The batch is the last axis of every array. These matrices are too small for a BLAS call, so
products are written as sums of elementwise terms, which vectorise across the batch.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from safeclone.fastmath import once

_UNROLLED = 24


def total(terms: Array) -> Array:
    """The sum over the first axis. A short one is faster written out than as a reduction."""
    return once(reduce(jnp.add, terms)) if 0 < len(terms) <= _UNROLLED else terms.sum(axis=0)


def product(left: Float[Array, "k i batch"], right: Float[Array, "k j batch"]) -> Array:
    """leftᵀ right."""
    return total(left[:, :, None] * right[:, None])


def _solve(matrix: Array, sides: Array, free: Array) -> Array:
    """matrix⁻¹ sides over the `free` rows, and zero elsewhere, by Gauss-Jordan elimination."""
    size = len(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)[:, :, None]
    matrix = jnp.where(free[:, None] & free[None], matrix, identity)
    table = jnp.concatenate([matrix, jnp.where(free[:, None], sides, 0)], axis=1)
    for index in range(size):
        row = table[index] / jnp.maximum(jnp.abs(table[index, index]), 1e-12)[None]
        table = table - (table[:, index] - identity[:, index])[:, None] * row[None]
    return once(table[:, size:])


def gains(
    jacobians: Float[Array, "steps n n+m batch"],
    costs: Float[Array, "steps n+m 1+n+m batch"],
    terminal: Float[Array, "n 1+n batch"],
    actions: Float[Array, "steps m batch"],
    damping: Float[Array, " batch"],
) -> Float[Array, "steps m 1+n batch"]:
    """The change to each action, [k K], which is k + K δx. Actions lie in [-1, 1].

    A quadratic is stored as [gradient Hessian]. `damping` is Levenberg and Marquardt's.
    """
    n, m = jacobians.shape[1], actions.shape[1]

    def back(value: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        jacobian, cost, action = inputs
        carried = jnp.concatenate([value[:, :1], product(value[:, 1:], jacobian)], axis=1)
        q = cost + product(jacobian, carried)
        q_u, q_uu = q[n:, : 1 + n], q[n:, 1 + n :]
        damped = q_uu + jnp.eye(m)[:, :, None] * damping[None, None]

        # An action that would pass its limit stops there, and the others are solved for again.
        free = ~((jnp.abs(action) >= 1) & (action * q_u[:, 0] < 0))
        wanted = action - _solve(damped, q_u[:, :1], free)[:, 0]
        free &= jnp.abs(wanted) <= 1
        pinned = jnp.where(free, 0, wanted.clip(-1, 1) - action)[:, None]
        pinned = jnp.pad(pinned, ((0, 0), (0, n), (0, 0)))
        gain = pinned - _solve(damped, q_u + product(damped, pinned), free)

        value = q[:n, : 1 + n] + product(q_u[:, 1:], gain)
        return value + product(gain[:, 1:], q_u + product(q_uu, gain)), gain

    return jax.lax.scan(back, terminal, (jacobians, costs, actions), reverse=True)[1]
