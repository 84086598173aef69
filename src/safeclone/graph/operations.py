"""The element-wise operations of a graph, and how JAX, ONNX and C each compute them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Elementwise(NamedTuple):
    """One operation on float32 values, in the three languages.

    Attributes:
        onnx: an operator of opset 17, or `recipe(op, *operands)`, in which
            `op(operator, *operands, **attributes)` adds a node.
        c: an expression that names each operand once. Functions that are not libm's are in
            export/templates/helpers.c.
    """

    arity: int
    jax: Callable[..., jax.Array]
    onnx: str | Callable[..., Any]
    c: str


def _comparison(function: Callable[..., jax.Array], onnx: str, c: str) -> Elementwise:
    return Elementwise(
        2,
        lambda a, b: function(a, b).astype(jnp.float32),
        lambda op, a, b: op("Cast", op(onnx, a, b), to="FLOAT"),
        f"(float)({{}} {c} {{}})",
    )


ELEMENTWISE = {
    "add": Elementwise(2, jnp.add, "Add", "({} + {})"),
    "sub": Elementwise(2, jnp.subtract, "Sub", "({} - {})"),
    "mul": Elementwise(2, jnp.multiply, "Mul", "({} * {})"),
    "div": Elementwise(2, jnp.divide, "Div", "({} / {})"),
    "rem": Elementwise(2, jnp.fmod, lambda op, a, b: op("Mod", a, b, fmod=1), "fmodf({}, {})"),
    "pow": Elementwise(2, jnp.power, "Pow", "powf({}, {})"),
    "min": Elementwise(2, jnp.minimum, "Min", "smaller({}, {})"),
    "max": Elementwise(2, jnp.maximum, "Max", "larger({}, {})"),
    "lt": _comparison(jnp.less, "Less", "<"),
    "le": _comparison(jnp.less_equal, "LessOrEqual", "<="),
    "eq": _comparison(jnp.equal, "Equal", "=="),
    "select": Elementwise(
        3,
        lambda which, a, b: jnp.where(which != 0, a, b),
        lambda op, which, a, b: op("Where", op("Cast", which, to="BOOL"), a, b),
        "choose({}, {}, {})",
    ),
    "neg": Elementwise(1, jnp.negative, "Neg", "(-{})"),
    "abs": Elementwise(1, jnp.abs, "Abs", "fabsf({})"),
    "floor": Elementwise(1, jnp.floor, "Floor", "floorf({})"),
    "round": Elementwise(1, jnp.rint, "Round", "rintf({})"),
    "trunc": Elementwise(
        1,
        jnp.trunc,
        lambda op, x: op("Mul", op("Sign", x), op("Floor", op("Abs", x))),
        "truncf({})",
    ),
    "square": Elementwise(1, jnp.square, lambda op, x: op("Mul", x, x), "square({})"),
    "sqrt": Elementwise(1, jnp.sqrt, "Sqrt", "sqrtf({})"),
    "exp": Elementwise(1, jnp.exp, "Exp", "expf({})"),
    "log": Elementwise(1, jnp.log, "Log", "logf({})"),
    "tanh": Elementwise(1, jnp.tanh, "Tanh", "squash({})"),
    "logistic": Elementwise(1, lax.logistic, "Sigmoid", "(1.0f / (1.0f + expf(-{})))"),
    "erf": Elementwise(1, lax.erf, "Erf", "erff({})"),
    "sin": Elementwise(1, jnp.sin, "Sin", "sinf({})"),
    "cos": Elementwise(1, jnp.cos, "Cos", "cosf({})"),
    "tan": Elementwise(1, jnp.tan, "Tan", "tanf({})"),
    "asin": Elementwise(1, jnp.arcsin, "Asin", "asinf({})"),
    "acos": Elementwise(1, jnp.arccos, "Acos", "acosf({})"),
    "atan": Elementwise(1, jnp.arctan, "Atan", "atanf({})"),
    "stop_gradient": Elementwise(1, lax.stop_gradient, "Identity", "{}"),
}


class Reduction(NamedTuple):
    """Reduces each run of consecutive values to one, which is NaN if any of them is.

    Attributes:
        onnx: `recipe(op, x)` for `x` of shape (batch, runs, length).
        c: the value that `best` starts from, a statement that takes in the value `x` at position
            `at` of the run, and the result.
    """

    jax: Callable[..., jax.Array]
    onnx: Callable[..., Any]
    c: tuple[str, str, str]


def _argmin(x: jax.Array, axis: int) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(axis), jnp.nan, jnp.argmin(x, axis))


def _keeping_nan(op: Callable[..., Any], x: Any, result: Any) -> Any:
    """onnxruntime's minimum may skip a NaN, but its sum cannot."""
    nans = op("Where", op("IsNaN", x), x, np.zeros(1, np.float32))
    return op("Add", result, op("ReduceSum", nans, [2], keepdims=0))


REDUCTIONS = {
    "sum": Reduction(
        jnp.sum,
        lambda op, x: op("ReduceSum", x, [2], keepdims=0),
        ("0.0f", "best += x;", "best"),
    ),
    "smallest": Reduction(
        jnp.min,
        lambda op, x: _keeping_nan(op, x, op("ReduceMin", x, axes=[2], keepdims=0)),
        ("INFINITY", "best = smaller(best, x);", "best"),
    ),
    "argmin": Reduction(
        _argmin,
        lambda op, x: _keeping_nan(
            op, x, op("Cast", op("ArgMin", x, axis=2, keepdims=0), to="FLOAT")
        ),
        (
            "INFINITY",
            "if (x < best || x != x) { best = x; where = at; }",
            "best != best ? best : (float)where",
        ),
    ),
}
