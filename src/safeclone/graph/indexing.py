"""Primitives that move elements: by fixed positions, which costs nothing, or by computed ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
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
# `x.at[...].add(...)` and its like, with the operation that each applies.
UPDATES = {f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")}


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
            raise _computed_write()
        look_up = _gather if name == "gather" else _dynamic_slice
        return [look_up(builder, equation, *operands)]
    ids = [builder.ids(x) if at in data else x for at, x in enumerate(operands)]
    changed = {"fill_value": int(builder.ids(_fill(equation)))} if _fills(equation) else {}
    return [Traced(result) for result in evaluate(equation, ids, **changed)]


def update(builder: Builder, equation: JaxprEqn, x: Value, at: Value, new: Value) -> Value:
    """Translate one of the primitives in `UPDATES`, for fixed positions."""
    if isinstance(at, Traced):
        raise _computed_write()
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    # Where each new value lands: gathering is the transpose of scattering.
    numbered = np.arange(1, 1 + math.prod(x.shape), dtype=np.float32).reshape(x.shape)
    _, gather = jax.vjp(
        lambda values: lax.scatter_add(numbered, at, values, numbers, mode=mode),
        np.zeros(new.shape, np.float32),
    )
    targets = np.asarray(gather(numbered)[0]).astype(int).ravel() - 1
    result, sources = builder.ids(x).flatten(), builder.ids(new).ravel()
    waiting = np.flatnonzero(targets >= 0)
    while waiting.size:  # A position that is named k times takes k rounds.
        places, first = np.unique(targets[waiting], return_index=True)
        pair = Traced(result[places]), Traced(sources[waiting[first]])
        result[places] = builder.elementwise(UPDATES[equation.primitive.name], *pair).ids
        waiting = np.delete(waiting, first)
    return Traced(result.reshape(x.shape))


def _computed_write() -> InputError:
    return InputError("Cannot export a write to a computed position. Use jnp.where.")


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
    unfilled = {"fill_value": 0} if _fills(equation) else {}
    places: Value = evaluate(equation, [numbered, *zeros], **unfilled)[0]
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
