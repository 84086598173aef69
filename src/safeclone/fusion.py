"""Compile a stretch of small operations into one CPU kernel."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.flatten_util import ravel_pytree

MOST_OPERATIONS = 5000
"""The time to compile one kernel grows faster than its size."""

# XLA hands products, reductions, scatters and sorts to libraries, which a kernel cannot call.
_PLAIN = frozenset(
    """
    abs add add_any and atan2 broadcast_in_dim ceil clamp concatenate cond convert_element_type
    copy copy_p cos custom_jvp_call div dynamic_slice eq exp expm1 floor gather ge gt integer_pow
    iota is_finite jit le log log1p logistic lt max min mul ne neg not once or pad pow rem reshape
    rev round rsqrt scan select_n sign sin slice split sqrt square squeeze stack stop_gradient sub
    tan tanh tile transpose unstack
    """.split()  # noqa: SIM905
)


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, as one kernel if it is plain arithmetic, and else as it is.

    On a CPU, XLA dispatches each loop over a batch separately, which costs a third of a small
    model's time. It joins the loops itself for tiny arrays only. This marks a call as it would.
    Never differentiate the result: take derivatives inside `function`, or use `fused_both_ways`.
    """

    def marked(*arguments: Any) -> Any:
        # XLA 0.10 aborts on a kernel with an argument that its optimiser has left unused. So there
        # is one argument, which is never a constant, and a witness among the results reads it.
        packed, unpack = ravel_pytree(arguments)
        kernel = jax.jit(lambda packed: (function(*unpack(packed)), packed[0] + 1))
        results, witness = kernel(packed)
        if jax.default_backend() != "cpu" or not _fits(kernel.trace(packed).jaxpr.jaxpr):
            return results
        witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
        return jax.lax.optimization_barrier((results, witness))[0]

    return marked


def fused_both_ways(function: Callable[..., Any]) -> Callable[..., Any]:
    """`fused`, with one more kernel for the gradient. It has no forward-mode derivative.

    That kernel computes `function` again, which costs less than storing what it had computed.
    """
    backward = fused(lambda arguments, cotangent: jax.vjp(function, *arguments)[1](cotangent))
    forward = _whole(fused(function))
    both = jax.custom_vjp(forward)
    both.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
    return both


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a single operation to JAX.

    When it differentiates a loop, JAX would else lift a kernel's constants out as arguments.
    """
    whole = custom_vmap(function)

    @whole.def_vmap
    def rule(_: int, batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        results = _whole(jax.vmap(function, axes))(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return lambda *arguments: whole(*arguments)


def _fits(jaxpr: Jaxpr) -> bool:
    names = list(islice(_operations(jaxpr), MOST_OPERATIONS + 1))
    closed = len(jaxpr.invars) == 1  # Traced values in a closure would be further arguments.
    return closed and len(names) <= MOST_OPERATIONS and _PLAIN.issuperset(names)


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _operations(inner)
