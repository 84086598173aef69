"""JAX primitives that the graph lacks, written with those that it has.

Each function receives float32 operands, whatever their type was, and the primitive's parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from safeclone.errors import InputError


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = lax.square(_integer_pow(x, y=y // 2))
    return even * x if y % 2 else even


def _atan2(y: Array, x: Array) -> Array:
    steep = jnp.abs(y) > jnp.abs(x)
    top, bottom = jnp.where(steep, x, y), jnp.where(steep, y, x)
    angle = jnp.arctan(top / jnp.where(bottom == 0, 1, bottom))
    half_turn = jnp.where(1 / y < 0, -np.pi, np.pi)  # The reciprocal tells -0 from 0.
    return jnp.where(steep, half_turn / 2 - angle, jnp.where(1 / x < 0, angle + half_turn, angle))


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x * 0))


def _round_away(x: Array) -> Array:
    whole = jnp.floor(jnp.abs(x))
    return _sign(x) * jnp.where(jnp.abs(x) - whole >= 0.5, whole + 1, whole)


def _select_n(which: Array, *cases: Array) -> Array:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = jnp.where(which == number, case, result)
    return result


def _cumulative(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, *, axis, reverse: lax.associative_scan(combine, x, reverse, axis)


def _product(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    for axis in sorted(axes, reverse=True):
        x = functools.reduce(jnp.multiply, jnp.unstack(x, axis=axis))
    return x


def _near_zero(x: Array, series: tuple[float, float], elsewhere: Array) -> Array:
    """x + a x² + b x³ where the formula `elsewhere` would lose a small x to rounding."""
    return jnp.where(jnp.abs(x) < 0.02, x * (1 + x * (series[0] + x * series[1])), elsewhere)


def _log1p(x: Array) -> Array:
    return _near_zero(x, (-1 / 2, 1 / 3), jnp.log(1 + x))


def _sort(*arrays: Array, dimension: int, num_keys: int = 1, **_: Any) -> list[Array]:
    """A stable sort that compares all pairs. A NaN among the keys makes every result NaN."""
    if num_keys > 1:
        raise InputError("Cannot export a sort by several keys.")
    rows = [jnp.moveaxis(array, dimension, -1) for array in arrays]
    keys, places = rows[0], lax.broadcasted_iota(np.float32, rows[0].shape, rows[0].ndim - 1)

    def pairs(compare: Callable[..., Array], a: Array, b: Array) -> Array:
        return compare(a[..., :, None], b[..., None, :])

    ties = pairs(jnp.equal, keys, keys) & pairs(jnp.greater, places, places)
    ranks = (pairs(jnp.greater, keys, keys) | ties).sum(-1)
    order = (pairs(jnp.equal, places, ranks) * places[..., None, :]).sum(-1).astype(jnp.int32)
    broken = jnp.isnan(keys).any(-1, keepdims=True)
    taken = (jnp.take_along_axis(row, order, -1, mode="clip") for row in rows)
    return [jnp.moveaxis(jnp.where(broken, jnp.nan, row), -1, dimension) for row in taken]


def _top_k(x: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    falling, order = _sort(-x, lax.broadcasted_iota(np.float32, x.shape, axis), dimension=axis)
    return [lax.slice_in_dim(result, 0, k, axis=axis) for result in (-falling, order)]


REWRITES: dict[str, Callable[..., Array]] = {
    "acosh": lambda x: jnp.log(x + jnp.sqrt((x - 1) * (x + 1))),
    "add_any": jnp.add,
    "argmax": lambda x, *, axes, **_: jnp.argmin(-x, axes[0]),
    "atan2": _atan2,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "asinh": lambda x: _near_zero(
        x, (0, -1 / 6), _sign(x) * jnp.log(jnp.abs(x) + jnp.sqrt(x * x + 1))
    ),
    "cbrt": lambda x: _sign(x) * jnp.abs(x) ** (1 / 3),
    "ceil": lambda x: -jnp.floor(-x),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "cummax": _cumulative(jnp.maximum),
    "cummin": _cumulative(jnp.minimum),
    "cumprod": _cumulative(jnp.multiply),
    "cumsum": _cumulative(jnp.add),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: jnp.exp(x * float(np.log(2))),
    "log2": lambda x: jnp.log(x) / float(np.log(2)),
    "expm1": lambda x: _near_zero(x, (1 / 2, 1 / 6), jnp.exp(x) - 1),
    "ge": lambda a, b: b <= a,
    "gt": lambda a, b: b < a,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "le_to": jnp.less_equal,
    "log1p": _log1p,
    "lt_to": jnp.less,
    "ne": lambda a, b: 1 - (a == b).astype(a.dtype),
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda y, a: y * x + a, terms[::-1]),
    "reduce_max": lambda x, *, axes, **_: -jnp.min(-x, axes),
    "reduce_prod": _product,
    "round": lambda x, **_: _round_away(x),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "select_n": _select_n,
    "sign": _sign,
    "sinh": lambda x: _near_zero(x, (0, 1 / 6), (jnp.exp(x) - jnp.exp(-x)) / 2),
}

SORTS: dict[str, Callable[..., list[Array]]] = {"sort": _sort, "top_k": _top_k}

FOR_INTEGERS: dict[str, Callable[..., Array]] = {
    "div": lambda a, b: jnp.rint((a - lax.rem(a, b)) / b),
}

FOR_BOOLEANS: dict[str, Callable[..., Array]] = {
    "and": jnp.multiply,
    "not": lambda x: 1 - x,
    "or": jnp.maximum,
    "reduce_and": lambda x, *, axes, **_: jnp.min(x, axes),
    "reduce_or": REWRITES["reduce_max"],
    "xor": REWRITES["ne"],
}
