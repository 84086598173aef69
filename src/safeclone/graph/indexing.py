"""Primitives that move elements: by fixed positions, which costs nothing, or by computed ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from safeclone.errors import InputError
from safeclone.graph.builder import Builder, Traced, Value

# For each primitive, the operands that hold data. The others hold positions.
DATA = {
    **dict.fromkeys(
        [
            *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice"),
            *("split", "squeeze", "stack", "tile", "transpose", "unstack"),
        ],
        slice(None),
    ),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "scatter": slice(0, 3, 2),
}


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# JAX would compile each of these anew for every shape, and they are most of a typical trace.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
}


def evaluate(equation: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[np.ndarray]:
    """The results of an equation for known operands."""
    primitive = equation.primitive
    results = _IN_NUMPY.get(primitive.name, primitive.bind)(*operands, **equation.params | changed)
    return [np.asarray(item) for item in (results if primitive.multiple_results else [results])]


def move(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Translate one of the primitives in `DATA`."""
    name = equation.primitive.name
    data = range(len(operands))[DATA[name]]
    if any(isinstance(x, Traced) for at, x in enumerate(operands) if at not in data):
        if name not in ("gather", "dynamic_slice"):
            raise InputError("Cannot export a write to a computed position. Use jnp.where.")
        look_up = _gather if name == "gather" else _dynamic_slice
        return [look_up(builder, equation, *operands)]
    ids = [builder.ids(x) if at in data else x for at, x in enumerate(operands)]
    changed = {"fill_value": int(builder.ids(_fill(equation)))} if _fills(equation) else {}
    return [Traced(result) for result in evaluate(equation, ids, **changed)]


def scatter_add(builder: Builder, equation: JaxprEqn, x: Value, at: Value, update: Value) -> Value:
    """`x.at[...].add(update)` for fixed positions that are all different."""
    if not isinstance(at, Traced):
        blank, ids = np.zeros(x.shape, np.int32), builder.ids(update)
        [counts] = evaluate(equation, [blank, at, np.ones_like(ids)])
        if counts.max() <= 1:
            [placed] = evaluate(equation, [blank, at, ids])
            added = np.where(counts, placed, builder.ids(np.zeros(())))
            return builder.elementwise("add", x, Traced(added))
    raise InputError("Cannot export .at[].add with computed or repeated positions.")


def _fills(equation: JaxprEqn) -> bool:
    mode = equation.params.get("mode")
    return equation.primitive.name == "gather" and mode == lax.GatherScatterMode.FILL_OR_DROP


def _fill(equation: JaxprEqn) -> np.ndarray:
    return np.asarray(equation.params["fill_value"], np.float32)


def _dynamic_slice(builder: Builder, equation: JaxprEqn, table: Value, *starts: Value) -> Value:
    return _window(builder, equation, table, dict(enumerate(starts)), [np.int32(0)] * len(starts))


def _gather(builder: Builder, equation: JaxprEqn, table: Value, indices: Value) -> Value:
    numbers = equation.params["dimension_numbers"]
    starts: dict[int, Value] = {
        axis: Traced(np.expand_dims(builder.ids(indices)[..., column], numbers.offset_dims))
        for column, axis in enumerate(numbers.start_index_map)
    }
    return _window(builder, equation, table, starts, [np.zeros(indices.shape, np.int32)])


def _window(
    builder: Builder, equation: JaxprEqn, table: Value, starts: dict[int, Value], zeros: list[Any]
) -> Value:
    """Read what the equation reads when its positions are `zeros`, shifted by `starts`."""
    each, sizes = builder.elementwise, equation.params["slice_sizes"]
    numbered = np.arange(math.prod(table.shape), dtype=np.int32).reshape(table.shape)
    single = len(table.shape) == 1 and sizes[0] == 1
    places: Value = evaluate(equation, [numbered, *zeros])[0]
    shape, tests = places.shape, []
    for axis, start in starts.items():
        last = np.asarray(table.shape[axis] - sizes[axis])
        clamped = each("min", each("max", start, np.zeros(())), last)
        tests.append(each("eq", clamped, start))
        stride = np.asarray(math.prod(table.shape[axis + 1 :]))
        # `take` clamps too, which is all that reading single elements of a vector needs.
        places = start if single else each("add", places, each("mul", clamped, stride))
    result = builder.apply("take", shape, table, places)
    for inside in tests if _fills(equation) else ():
        result = each("select", inside, result, _fill(equation))
    return result
