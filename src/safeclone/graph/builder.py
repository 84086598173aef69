"""Builds a graph from shaped arrays.

Every element of every node has a number, and an array that is being traced is a NumPy array of
those numbers. Slicing, stacking or transposing it moves numbers and adds no node. Only when an
operation reads the array are its elements gathered into one vector.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from safeclone.errors import InputError
from safeclone.graph.core import Graph, Node, check_limits, constant_name


@dataclass(frozen=True, eq=False)
class Traced:
    """An array whose values are not known yet, as the numbers of its elements."""

    ids: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape


Value = Traced | np.ndarray


class Builder:
    """Collects nodes, each distinct one once."""

    def __init__(self, inputs: int) -> None:
        self._nodes: list[Node] = []
        self._known: dict[Node, int] = {}
        self._starts = [0]
        self._constants: dict[str, np.ndarray] = {}
        self.input = self._view(self._add(Node("input", inputs)), (inputs,))

    def weight(self, name: str, shape: tuple[int, ...]) -> Traced:
        """A tensor that is supplied when the graph runs."""
        return self._view(self._add(Node("weight", math.prod(shape), tensor=name)), shape)

    def apply(self, op: str, shape: tuple[int, ...], *operands: Value) -> Traced:
        """The result of an operation that reads each operand as a flat vector."""
        read = tuple(self._vector(operand) for operand in operands)
        return self._view(self._add(Node(op, math.prod(shape), read)), shape)

    def elementwise(self, op: str, *operands: Value) -> Traced:
        """An element-wise operation, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        compact = [_compact(operand, shape) for operand in operands]
        result = self.apply(op, np.broadcast_shapes(*(item.shape for item in compact)), *compact)
        return Traced(np.broadcast_to(result.ids, shape))

    def ids(self, value: Value) -> np.ndarray:
        """The numbers of a value's elements. A known value becomes a constant node."""
        if isinstance(value, Traced):
            return value.ids
        if not value.size:
            return np.zeros(value.shape, np.int32)
        return self._view(self._vector(value), value.shape).ids

    def finish(self, result: Value) -> Graph:
        """The graph of the nodes that `result` needs."""
        output = self._vector(result)
        needed = Graph(tuple(self._nodes), output, self._constants).needed()
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        nodes = tuple(
            node._replace(operands=tuple(renumbered[operand] for operand in node.operands))
            for node in (self._nodes[old] for old in renumbered)
        )
        constants = {n.tensor: self._constants[n.tensor] for n in nodes if n.op == "constant"}
        return Graph(nodes, renumbered[output], constants)

    def _add(self, node: Node) -> int:
        if node not in self._known:
            check_limits(len(self._nodes) + 1, self._starts[-1] + node.size)
            self._known[node] = len(self._nodes)
            self._nodes.append(node)
            self._starts.append(self._starts[-1] + node.size)
        return self._known[node]

    def _view(self, index: int, shape: tuple[int, ...]) -> Traced:
        return Traced(np.arange(*self._starts[index : index + 2], dtype=np.int32).reshape(shape))

    def _vector(self, value: Value) -> int:
        """The node that holds exactly these elements, in this order."""
        if not isinstance(value, Traced):
            data = value.astype(np.float32).ravel()
            if value.dtype.kind in "iu" and np.any(data != value.ravel()):
                raise InputError("Cannot export whole numbers above 2**24 = 16,777,216.")
            name = constant_name(data)
            self._constants[name] = data
            return self._add(Node("constant", data.size, tensor=name))
        ids = value.ids.ravel()
        first = bisect_right(self._starts, ids[0]) - 1
        if ids.size == self._nodes[first].size == 1:  # Most code is written in scalars.
            return first
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        sources = [int(owner) for owner in owners[np.sort(np.unique(owners, return_index=True)[1])]]
        pool = np.concatenate([self._view(source, (-1,)).ids for source in sources])
        table = sources[0]
        if len(sources) > 1:
            table = self._add(Node("concat", len(pool), tuple(sources)))
        if np.array_equal(pool, ids):
            return table
        order = np.argsort(pool)
        places = order[np.searchsorted(pool, ids, sorter=order)]
        return self._add(Node("take", len(ids), (table, self._vector(places))))


def _compact(value: Value, shape: tuple[int, ...]) -> Value:
    """One element if all are the same, and otherwise the full `shape`."""
    array = value.ids if isinstance(value, Traced) else value
    if not array.shape:
        return value
    first = array.ravel()[:1].reshape(())
    array = first if np.all(array == first) else np.broadcast_to(array, shape)
    return Traced(array) if isinstance(value, Traced) else array
