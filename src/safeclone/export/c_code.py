"""The statements that compute a graph in C.

A value that is read once is written into the expression that reads it, so chains of element-wise
operations become one loop. A long vector is computed anew, element by element, in each loop that
needs it. The remaining vectors share as few stack arrays as possible.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from safeclone.graph.core import Graph, Node, is_run, positions
from safeclone.graph.operations import ELEMENTWISE, REDUCTIONS

_BLOCK = 64
"""Outputs of a matrix product that are summed side by side: eight AVX registers."""
_LONGEST = 180
"""Characters in an expression, which keeps it within the 63 nested brackets of C99."""
_SHORT = 128
"""The most values that are worth a place on the stack just to compute them once."""
_LOCAL = re.compile(r"\be(\d+)\b")
_VECTOR = re.compile(r"\bv\d+\b")


def literal(value: float) -> str:
    """The shortest C constant that gives exactly this float32."""
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def initialiser(values: np.ndarray) -> str:
    """The lines between the braces of a constant array."""
    text = ", ".join(map(literal if values.dtype.kind == "f" else str, values.ravel()))
    return textwrap.fill(
        text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )


class Tables:
    """The constant arrays of one file, each distinct one once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, bytes], str] = {}
        self.definitions: list[str] = []

    def name(self, values: np.ndarray) -> str:
        kind = "float" if values.dtype.kind == "f" else "int"
        key = kind, values.tobytes()
        if key not in self._names:
            name = self._names[key] = f"table{len(self._names)}"
            head = f"static const {kind} {name}[{values.size}]"
            self.definitions.append(f"{head} = {{\n{initialiser(values)}\n}};")
        return self._names[key]


def body(
    graph: Graph, fixed: Mapping[int, np.ndarray], tables: Tables, source: str, target: str
) -> str:
    """The inside of a function that reads the array `source` and writes the array `target`."""
    writer = _Writer(graph, fixed, tables, source)
    result, size = writer.array(graph.output), graph.nodes[graph.output].size
    declarations, statements = _share_arrays(
        [
            f"if (!allFinite({source}, {graph.nodes[0].size})) return 1;",
            *writer.statements,
            f"if (!allFinite({result}, {size})) return 2;",
            _loop(size, f"{target}[i] = {result}[i];"),
            "return 0;",
        ],
        writer.vectors,
    )
    return textwrap.indent("\n".join([*declarations, *statements]), "    ")


class _Writer:
    """Translates a graph. Each node becomes an expression for its element number `i`."""

    def __init__(
        self, graph: Graph, fixed: Mapping[int, np.ndarray], tables: Tables, source: str
    ) -> None:
        self.statements: list[str] = []
        self.vectors: dict[str, int] = {}
        self._nodes, self._fixed, self._tables = graph.nodes, fixed, tables
        self._arrays = {0: source}
        self._expressions: dict[int, str] = {}
        self._locals: dict[int, str] = {}
        readers = defaultdict(list)
        for node in graph.nodes:
            for operand in node.operands:
                readers[operand].append(node)
        for index, node in enumerate(graph.nodes):
            if index and index not in fixed:
                self._translate(index, node, readers[index])

    def array(self, index: int) -> str:
        """A pointer to the node's values."""
        if index in self._fixed:
            return self._tables.name(self._fixed[index])
        if index not in self._arrays:
            size, expression = self._nodes[index].size, self._element(index)
            self.statements.append(self._fill(self._new(index), 0, size, expression))
        return self._arrays[index]

    def _element(self, index: int) -> str:
        single = self._nodes[index].size == 1
        if index in self._fixed and single:
            return re.sub(r"^-.*", r"(\g<0>)", literal(self._fixed[index][0]))
        if index in self._fixed or index in self._arrays:
            return f"{self.array(index)}[{0 if single else 'i'}]"
        return self._expressions[index]

    def _new(self, index: int) -> str:
        name = self._arrays[index] = f"v{index}"
        self.vectors[name] = self._nodes[index].size
        return name

    def _translate(self, index: int, node: Node, readers: list[Node]) -> None:
        if node.op in ELEMENTWISE:
            expression = ELEMENTWISE[node.op].c.format(*map(self._element, node.operands))
            self._define(index, expression, readers)
        elif node.op in REDUCTIONS:
            self._reduce(index, node)
        elif node.op == "take":
            self._take(index, node, readers)
        elif node.op == "matvec":
            self._matvec(index, node)
        else:
            name, start, parts = self._new(index), 0, []
            for operand in node.operands:
                size = self._nodes[operand].size
                parts.append(self._fill(name, start, size, self._element(operand)))
                start += size
            self.statements += parts

    def _define(self, index: int, expression: str, readers: list[Node]) -> None:
        """Leave the expression to its reader if that computes nothing twice, or else store it."""
        size = self._nodes[index].size
        self._expressions[index] = expression
        once = len(readers) == 1 and (size > 1 or readers[0].size == 1 or readers[0].op == "concat")
        if once and len(expression) <= _LONGEST:
            return
        if size > _SHORT:
            self._locals[index], self._expressions[index] = expression, f"e{index}"
        elif size > 1:
            self.array(index)
        else:
            self.statements.append(f"const float s{index} = {expression};")
            self._expressions[index] = f"s{index}"

    def _declarations(self, expression: str) -> list[str]:
        """The elements of long vectors that `expression` needs, each after those that it needs."""
        needed = set(map(int, _LOCAL.findall(expression)))
        for index in reversed(self._locals):
            if index in needed:
                needed.update(map(int, _LOCAL.findall(self._locals[index])))
        return [f"const float e{index} = {self._locals[index]};" for index in sorted(needed)]

    def _fill(self, name: str, start: int, count: int, expression: str) -> str:
        if count == 1:
            return f"{name}[{start}] = {expression};"
        lines = [*self._declarations(expression), f"{name}[{_shifted(start)}] = {expression};"]
        return _loop(count, "\n    ".join(["{", *lines]) + "\n}" if lines[1:] else lines[0])

    def _take(self, index: int, node: Node, readers: list[Node]) -> None:
        table, indices = node.operands
        array, size = self.array(table), self._nodes[table].size
        if indices not in self._fixed:
            self._define(index, f"{array}[place({self._element(indices)}, {size - 1})]", readers)
            return
        places = positions(self._fixed[indices], size)
        if node.size == 1:
            self._expressions[index] = f"{array}[{places[0]}]"
        elif is_run(places):
            self._arrays[index] = f"({array} + {places[0]})" if places[0] else array
        else:
            self._define(index, f"{array}[{self._tables.name(places)}[i]]", readers)

    def _reduce(self, index: int, node: Node) -> None:
        [operand] = node.operands
        length = self._nodes[operand].size // node.size
        start, step, result = REDUCTIONS[node.op].c
        element = self._element(operand)
        lines = [
            f"for (int run = 0; run < {node.size}; ++run) {{",
            f"    float best = {start};",
            *(["    int where = 0;"] if "where" in result else []),
            f"    for (int i = run * {length}, at = 0; at < {length}; ++i, ++at) {{",
            *(f"        {line}" for line in self._declarations(element)),
            f"        const float x = {element};",
            f"        {step}",
            "    }",
            f"    {self._new(index)}[run] = {result};",
            "}",
        ]
        self.statements.append("\n".join(lines))

    def _matvec(self, index: int, node: Node) -> None:
        vector, matrix = map(self.array, node.operands)
        name, rows = self._new(index), self._nodes[node.operands[0]].size
        for start in range(0, node.size, _BLOCK):
            width = min(_BLOCK, node.size - start)
            weight = f"{matrix}[k * {node.size} + {_shifted(start)}]"
            lines = [
                "{",
                f"    float sum[{width}] = {{0.0f}};",
                f"    for (int k = 0; k < {rows}; ++k)",
                "        " + _loop(width, f"sum[i] += {vector}[k] * {weight};"),
                "    " + _loop(width, f"{name}[{_shifted(start)}] = sum[i];"),
                "}",
            ]
            self.statements.append("\n".join(lines))


def _shifted(start: int) -> str:
    return f"{start} + i" if start else "i"


def _loop(count: int, statement: str) -> str:
    return f"for (int i = 0; i < {count}; ++i) {statement}"


def _share_arrays(statements: list[str], sizes: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """Give each vector an array that is free from its first mention to its last."""
    last = {name: at for at, text in enumerate(statements) for name in _VECTOR.findall(text)}
    capacity: list[int] = []
    busy_until: list[int] = []
    homes: dict[str, str] = {}
    for at, text in enumerate(statements):
        for name in _VECTOR.findall(text):
            if name in homes:
                continue
            size = sizes[name]
            free = [slot for slot, end in enumerate(busy_until) if end < at]
            slot = min(free, key=lambda slot: abs(capacity[slot] - size), default=len(capacity))
            if not free:
                capacity.append(0)
                busy_until.append(0)
            capacity[slot], busy_until[slot] = max(capacity[slot], size), last[name]
            homes[name] = f"work{slot}"
    declarations = [f"float work{slot}[{size}];" for slot, size in enumerate(capacity)]
    return declarations, [_VECTOR.sub(lambda found: homes[found[0]], text) for text in statements]
