"""The graph: a list of operations on flat float32 vectors, and its interpreter in JAX.

Shapes, booleans and integers are resolved while tracing. A truth value is 0 or 1, and a whole
number is exact up to 2**24, so no back end needs a second type.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone.errors import InputError
from safeclone.fastmath import once
from safeclone.graph.operations import ELEMENTWISE, REDUCTIONS

MAX_NODES = 20_000
MAX_VALUES = 2**24
"""In all nodes together. Every position is therefore exact in float32."""
MAX_VARYING_VALUES = 2**20
"""In the nodes that depend on the input, which a batch multiplies."""

Tensors = Mapping[str, Any]


class Node(NamedTuple):
    """A vector of `size` values: `op` applied to earlier nodes, or a stored `tensor`."""

    op: str
    size: int
    operands: tuple[int, ...] = ()
    tensor: str = ""


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from one vector to another. Node 0 is the input."""

    nodes: tuple[Node, ...]
    output: int
    constants: Mapping[str, np.ndarray]

    @cached_property
    def varying(self) -> frozenset[int]:
        """The nodes that depend on the input."""
        found = {0}
        for index, node in enumerate(self.nodes):
            if found.intersection(node.operands):
                found.add(index)
        return frozenset(found)

    def needed(self) -> set[int]:
        """The input, the output, and the nodes that the output depends on."""
        found = {0, self.output}
        for index in range(self.output, 0, -1):
            if index in found:
                found.update(self.nodes[index].operands)
        return found

    def check(self, weights: Tensors) -> None:
        """Raise `InputError` unless every back end can run this graph within its bounds."""
        check_limits(len(self.nodes), sum(node.size for node in self.nodes))
        if not 0 <= self.output < len(self.nodes):
            raise InputError(f"The output, node {self.output}, does not exist.")
        stored = {"constant": self.constants, "weight": weights}
        for index, node in enumerate(self.nodes):
            if node.size < 1 or not all(0 <= operand < index for operand in node.operands):
                raise InputError(f"Node {index} is empty, or reads a node that is not before it.")
            sizes = [self.nodes[operand].size for operand in node.operands]
            if index == 0:
                fits = node.op == "input"
            elif node.op in stored:
                tensor = stored[node.op].get(node.tensor)
                fits = not sizes and tensor is not None and tensor.size == node.size
            else:
                fits = _fits(node, sizes)
            if not fits:
                raise InputError(
                    f"Node {index} is not a valid {node.op!r:.40} of size {node.size} "
                    f"for operands of sizes {sizes[:8]}."
                )
        if len(self.needed()) < len(self.nodes):
            raise InputError("The graph has nodes that its output does not need.")
        if sum(self.nodes[index].size for index in self.varying) > MAX_VARYING_VALUES:
            raise InputError(f"One call computes over {MAX_VARYING_VALUES:,} values, the limit.")

    def __call__(self, weights: Tensors, x: Array) -> Array:
        """The output for one input. It can be compiled, batched and differentiated."""
        return jnp.asarray(self._values(weights, x, range(1, len(self.nodes)))[self.output])

    def fixed_values(self, weights: Tensors) -> dict[int, np.ndarray]:
        """The value of each node that does not depend on the input: what an export stores."""
        fixed = [index for index in range(len(self.nodes)) if index not in self.varying]
        values = jax.jit(lambda weights: self._values(weights, None, fixed))(dict(weights))
        return {index: np.asarray(values[index]) for index in fixed}

    def _values(self, weights: Tensors, x: Array | None, indices: Iterable[int]) -> dict[int, Any]:
        values: dict[int, Any] = {0: x}
        uses = Counter(operand for node in self.nodes for operand in node.operands)
        for index in indices:
            node = self.nodes[index]
            if node.op == "constant":
                values[index] = self.constants[node.tensor].ravel()
            elif node.op == "weight":
                values[index] = jnp.asarray(weights[node.tensor], jnp.float32).ravel()
            else:
                value = _compute(node, [values[operand] for operand in node.operands])
                values[index] = once(value) if uses[index] > 1 else value
        return values


def check_limits(nodes: int, values: int) -> None:
    """Refuse a graph that is absurdly large for a controller."""
    if nodes > MAX_NODES or values > MAX_VALUES:
        raise InputError(f"A graph is limited to {MAX_NODES:,} nodes and {MAX_VALUES:,} values.")


def constant_name(values: np.ndarray) -> str:
    """A name that follows from the content, so that equal tables are stored once."""
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def positions(indices: np.ndarray, size: int) -> np.ndarray:
    """Where `take` reads a table of `size` values: the nearest end if outside, 0 for NaN."""
    return np.where(indices > 0, np.minimum(indices, size - 1), 0).astype(np.int64)


def is_run(places: np.ndarray) -> bool:
    """Whether the positions are consecutive, so that reading them is a slice."""
    return bool(np.all(np.diff(places) == 1))


def _fits(node: Node, sizes: Sequence[int]) -> bool:
    if node.op in ELEMENTWISE:
        arity = ELEMENTWISE[node.op].arity
        return len(sizes) == arity and node.size in sizes and set(sizes) <= {1, node.size}
    match node.op, sizes:
        case "concat", _:
            return sum(sizes) == node.size
        case "take", [_, count]:
            return count == node.size
        case "matvec", [vector, matrix]:
            return vector * node.size == matrix
        case op, [size] if op in REDUCTIONS:
            return size % node.size == 0
    return False


def _compute(node: Node, operands: list[Any]) -> Array:
    if node.op in ELEMENTWISE:
        return ELEMENTWISE[node.op].jax(*operands)
    if node.op in REDUCTIONS:
        runs = operands[0].reshape(node.size, -1)
        return REDUCTIONS[node.op].jax(runs, axis=1).astype(jnp.float32)
    if node.op == "concat":
        return jnp.concatenate(operands)
    if node.op == "matvec":
        return jnp.dot(operands[0], operands[1].reshape(-1, node.size), precision="highest")
    table, indices = jnp.asarray(operands[0]), operands[1]
    if isinstance(indices, np.ndarray):
        places: Any = positions(indices, len(table))
        if is_run(places):
            return table[places[0] : places[-1] + 1]
    else:
        places = jnp.where(indices > 0, jnp.minimum(indices, len(table) - 1), 0).astype(jnp.int32)
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
