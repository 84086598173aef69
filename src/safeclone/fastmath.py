"""Polynomial `sin`, `cos` and `arctan` for dynamics that are simulated millions of times.

On a CPU, XLA calls the C library for these, one element at a time. Polynomials vectorise and
fuse with their neighbours. All are within 1e-6 of the true function, for angles up to 30 rad.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def _fit_odd(function: Callable[[Any], Any], reach: float, terms: int) -> list[float]:
    """Coefficients of p, highest first, with function(x) ≈ x p(x²) on [-reach, reach]."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda square: function(np.sqrt(square)) / np.sqrt(square), terms - 1, [0, reach**2]
    )
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


_SIN = _fit_odd(np.sin, np.pi, 6)
_ARCTAN = _fit_odd(np.arctan, 1.0, 8)


def _odd(coefficients: list[float], x: Array) -> Array:
    square = x * x
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * square + coefficient
    return total * x


def once(value: Array) -> Array:
    """`value`, computed once however many expressions use it. So are its derivatives.

    XLA copies a chain of cheap operations into each of its users, but never a division. So this
    divides by a 1 that XLA cannot see through, and that LLVM then removes. It makes the car's
    equations several times faster; `optimization_barrier` has no such effect.
    """
    return _ONCE.bind(value)


def _divided(value: Array) -> Array:
    return jax.lax.div(value, jnp.ones_like(value) + (value < value))


_ONCE = Primitive("once")
_ONCE.def_impl(jnp.asarray)
_ONCE.def_abstract_eval(lambda value: value)
ad.deflinear2(_ONCE, lambda cotangent, _: [once(cotangent)])
batching.defvectorized(_ONCE)
mlir.register_lowering(_ONCE, mlir.lower_fun(_divided, multiple_results=False))


def wrap(angle: Array) -> Array:
    """The same angle in [-π, π]."""
    turns = jnp.floor(angle * (0.5 / np.pi) + 0.5)
    # 2π in two parts, the first of which multiplies without rounding.
    return angle - turns * 6.28125 - turns * (2 * np.pi - 6.28125)


@jax.custom_jvp
@jax.jit
def sin(x: Array) -> Array:
    """The sine."""
    return once(_odd(_SIN, wrap(x)))


@jax.custom_jvp
@jax.jit
def cos(x: Array) -> Array:
    """The cosine."""
    return once(_odd(_SIN, np.pi / 2 - jnp.abs(wrap(x))))


@jax.custom_jvp
@jax.jit
def arctan(x: Array) -> Array:
    """The inverse tangent."""
    size = jnp.abs(x)
    angle = once(_odd(_ARCTAN, jnp.minimum(size, 1) / jnp.maximum(size, 1)))
    angle = jnp.where(size > 1, np.pi / 2 - angle, angle)
    return once(jnp.where(x < 0, -angle, angle))


sin.defjvp(lambda x, dx: (sin(*x), dx[0] * cos(*x)))
cos.defjvp(lambda x, dx: (cos(*x), -dx[0] * sin(*x)))
arctan.defjvp(lambda x, dx: (arctan(*x), dx[0] * (1 / (1 + x[0] * x[0]))))
