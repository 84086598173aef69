"""Translate a JAX function of one vector into a graph."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from safeclone.errors import InputError
from safeclone.graph import indexing
from safeclone.graph.builder import Builder, Traced, Value
from safeclone.graph.core import MAX_NODES, Graph, check_limits
from safeclone.graph.operations import ELEMENTWISE
from safeclone.graph.rewrites import FOR_BOOLEANS, FOR_INTEGERS, REWRITES, SORTS

_CALLS = {"closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_REDUCTIONS = {"argmin": "argmin", "reduce_min": "smallest", "reduce_sum": "sum"}
_TYPES = {"bool", "float32", "float64", "int32", "int64", "uint32", "uint64"}


def trace(function: Callable[..., Any], weights: Mapping[str, np.ndarray], inputs: int) -> Graph:
    """The graph of `function(weights, x)`, for a vector `x` of `inputs` values."""
    names = sorted(weights)
    try:
        jaxpr = jax.make_jaxpr(
            lambda arrays, x: function(dict(zip(names, arrays, strict=True)), x)
        )([weights[name] for name in names], np.zeros(inputs, np.float32))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The function failed on a vector of {inputs} values. It must be written with "
            f"jax.numpy. {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
    builder = Builder(inputs)
    arguments = [builder.weight(name, weights[name].shape) for name in names]
    [result] = _inline(builder, jaxpr, [*arguments, builder.input], outermost=True)
    return builder.finish(result)


def _inline(
    builder: Builder, closed: Any, arguments: Sequence[Value], outermost: bool = False
) -> list[Value]:
    jaxpr, consts = (
        (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
    )
    values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update(zip(jaxpr.constvars, map(_known, consts), strict=True))

    def read(atom: Any) -> Value:
        aval = atom.aval
        return np.asarray(atom.val, aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in _live(jaxpr):
        try:
            results = _translate(builder, equation, [read(atom) for atom in equation.invars])
        except InputError as error:
            # Inner functions are cached, and remember whichever line called them first.
            if outermost and (line := source_info_util.summarize(equation.source_info)):
                raise InputError(f"{error} It is used at {line}.") from error
            raise
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _known(constant: Any) -> np.ndarray:
    return np.asarray(constant, jax.dtypes.canonicalize_dtype(np.asarray(constant).dtype))


def _live(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the results depend on. Others need not be exportable."""
    needed, live = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def _translate(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    results: list[Any] = [variable.aval for variable in equation.outvars]
    for result in results:
        check_limits(0, result.size)
        if str(result.dtype) not in _TYPES:
            raise InputError(f"Cannot export {name!r} with a result of type {result.dtype}.")
    if name in _CALLS:
        return _inline(builder, params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "call_hi_primitive":  # From JAX 0.12, a composite such as `searchsorted`.
        expanded = jax.make_jaxpr(functools.partial(equation.primitive.to_lojax, **params))
        return _inline(builder, expanded(*(atom.aval for atom in equation.invars)), operands)
    if not any(result.size for result in results):
        return [np.zeros(result.shape, result.dtype) for result in results]
    if not any(isinstance(operand, Traced) for operand in operands):
        types: list[Any] = [variable.aval for variable in equation.invars]
        known = [np.asarray(x, aval.dtype) for x, aval in zip(operands, types, strict=True)]
        return [*indexing.evaluate(equation, known)]
    if name in indexing.DATA:
        return indexing.move(builder, equation, operands)
    if name in ("optimization_barrier", "once"):
        return operands
    if name in SORTS:
        return _rewrite_many(builder, functools.partial(SORTS[name], **params), operands)
    if name == "scan":
        return _scan(builder, operands, **params)
    if name == "cond":
        branches = [_inline(builder, branch, operands[1:]) for branch in params["branches"]]
        pick = REWRITES["select_n"]
        return [_rewrite(builder, pick, [operands[0], *xs]) for xs in zip(*branches, strict=True)]
    return [_single(builder, equation, operands, results[0])]


def _single(builder: Builder, equation: JaxprEqn, operands: list[Value], result: Any) -> Value:
    """Translate a primitive that computes one array."""
    name, params = equation.primitive.name, equation.params
    first: Any = equation.invars[0].aval
    kind = first.dtype.kind
    special = {"b": FOR_BOOLEANS, "i": FOR_INTEGERS, "u": FOR_INTEGERS}.get(kind, {})
    if name in special:
        return _rewrite(builder, functools.partial(special[name], **params), operands)
    if name == "convert_element_type":
        if result.dtype.kind == "b":
            return _rewrite(builder, lambda x: x != 0, operands)
        rounds = kind == "f" and result.dtype.kind != "f"
        return builder.elementwise("trunc", *operands) if rounds else operands[0]
    if name == "select_n" and len(operands) == 3:
        return builder.elementwise("select", operands[0], operands[2], operands[1])
    if name in _REDUCTIONS:
        axes = params["axes"]
        runs = np.moveaxis(builder.ids(operands[0]), axes, range(-len(axes), 0))
        return builder.apply(_REDUCTIONS[name], result.shape, Traced(runs))
    if name == "dot_general":
        return _dot(builder, operands, params["dimension_numbers"], result.shape)
    if name in indexing.UPDATES:
        return indexing.update(builder, equation, *operands)
    if name in ELEMENTWISE and params.get("rounding_method") != lax.RoundingMethod.AWAY_FROM_ZERO:
        return builder.elementwise(name, *operands)
    if name in REWRITES:
        # Each version of JAX gives more functions this hint, which no back end here can follow.
        params = {key: value for key, value in params.items() if key != "accuracy"}
        return _rewrite(builder, functools.partial(REWRITES[name], **params), operands)
    raise InputError(
        f"Cannot export the JAX operation {name!r} on {first.dtype} values "
        "(docs/policy-format.md lists what a policy may use)."
    )


def _rewrite(builder: Builder, function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    return _rewrite_many(builder, function, operands)[0]


def _rewrite_many(
    builder: Builder, function: Callable[..., Any], operands: Sequence[Value]
) -> list[Value]:
    shapes = [jax.ShapeDtypeStruct(operand.shape, np.float32) for operand in operands]
    return _inline(builder, jax.make_jaxpr(function)(*shapes), operands)


def _dot(builder: Builder, operands: list[Value], numbers: Any, shape: tuple[int, ...]) -> Value:
    """Any product of two arrays, as products of a vector and a matrix."""

    def rows(value: Value, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        """The array as (batch, free, summed)."""
        array = value.ids if isinstance(value, Traced) else value
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        groups = (batch, free, summed)
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose(*batch, *free, *summed).reshape(sizes)

    def part(side: int, array: np.ndarray) -> Value:
        return Traced(array) if isinstance(operands[side], Traced) else array

    sides = [rows(*items) for items in zip(operands, *numbers, strict=True)]
    few = int(sides[1].shape[1] < sides[0].shape[1])
    products = np.array([
        [
            builder.apply("matvec", matrix.shape[:1], part(few, row), part(1 - few, matrix.T)).ids
            for row in vectors
        ]
        for vectors, matrix in zip(sides[few], sides[1 - few], strict=True)
    ])  # fmt: skip
    return Traced((products.swapaxes(1, 2) if few else products).reshape(shape))


def _scan(builder: Builder, operands: list[Value], **params: Any) -> list[Value]:
    """Unroll a loop of fixed length."""
    if params["length"] > MAX_NODES:
        raise InputError(f"Cannot export a loop of more than {MAX_NODES:,} steps.")
    if "ft_in" in params:  # From JAX 0.12.
        first, count, _ = map(len, params["ft_in"].unpack())
    else:
        first, count = params["num_consts"], params["num_carry"]
    carry, sequences = operands[first : first + count], operands[first + count :]
    direction = -1 if params["reverse"] else 1
    outputs = []
    for step in range(params["length"])[::direction]:
        items = [
            Traced(x.ids[step, ...]) if isinstance(x, Traced) else x[step, ...] for x in sequences
        ]
        results = _inline(builder, params["jaxpr"], [*operands[:first], *carry, *items])
        carry = results[:count]
        outputs.append([builder.ids(result) for result in results[count:]])
    return [*carry, *(Traced(np.stack(ids[::direction])) for ids in zip(*outputs, strict=True))]
