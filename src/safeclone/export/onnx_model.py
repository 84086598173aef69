"""A policy as an ONNX model. What depends on the input has the shape (batch, size)."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from safeclone.errors import unknown
from safeclone.export.files import ONNX_PORTS
from safeclone.graph.core import Graph, Node, constant_name, is_run, positions
from safeclone.graph.operations import ELEMENTWISE, REDUCTIONS
from safeclone.graph.program import Program

OPSET, IR_VERSION = 17, 8


def build(program: Program, name: str = "act") -> onnx.ModelProto:
    """The model of the policy or of a converter, with its signals in the metadata."""
    if name not in program.functions:
        raise unknown("function", name, program.functions)
    function, acts = program.functions[name], name == "act"
    graph, (source, target) = function.graph, ONNX_PORTS["act" if acts else "converter"]
    writer = _Writer(graph, graph.fixed_values(program.weights if acts else {}), source)
    writer.nodes.append(helper.make_node("Identity", [writer.values[graph.output]], [target]))
    ports = {source: function.inputs, target: function.outputs}
    first, last = (
        helper.make_tensor_value_info(port, TensorProto.FLOAT, ["batch", len(signals)])
        for port, signals in ports.items()
    )
    model = helper.make_model(
        helper.make_graph(writer.nodes, name, [first], [last], [*writer.tensors.values()]),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="safeclone",
    )
    facts: dict[str, Any] = {"name": program.name}
    facts |= {f"{port}s": list(map(vars, signals)) for port, signals in ports.items()}
    if acts:
        facts |= {"low": program.low.tolist(), "high": program.high.tolist()}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    return model


class _Writer:
    """Translates a graph. A value is the name of an ONNX result, or an array if it is fixed."""

    def __init__(self, graph: Graph, fixed: Mapping[int, np.ndarray], source: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: dict[str, TensorProto] = {}
        self.values: dict[int, Any] = {0: source, **fixed}
        self._sizes = [node.size for node in graph.nodes]
        for index, node in enumerate(graph.nodes):
            if index not in self.values:
                self.values[index] = self._translate(node)

    def op(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node. An operand may also be a list of whole numbers."""
        if "to" in attributes:
            attributes["to"] = getattr(TensorProto, attributes["to"])
        names = [x if isinstance(x, str) else self._tensor(np.asarray(x)) for x in operands]
        result = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _tensor(self, array: np.ndarray) -> str:
        name = "_".join([str(array.dtype), *map(str, array.shape), constant_name(array)])
        self.tensors[name] = numpy_helper.from_array(array, name)
        return name

    def _translate(self, node: Node) -> str:
        op, operands = self.op, [self.values[operand] for operand in node.operands]
        first = self._sizes[node.operands[0]]
        if node.op in ELEMENTWISE:
            recipe = ELEMENTWISE[node.op].onnx
            return op(recipe, *operands) if isinstance(recipe, str) else recipe(op, *operands)
        if node.op in REDUCTIONS:
            runs = op("Reshape", operands[0], [0, node.size, first // node.size])
            return REDUCTIONS[node.op].onnx(op, runs)
        if node.op == "concat":
            return op("Concat", *map(self._for_each_row, operands), axis=1)
        if node.op == "take":
            return self._take(operands[0], first, operands[1])
        vector, matrix = operands
        if not isinstance(matrix, str):
            return op("MatMul", vector, matrix.reshape(first, node.size))
        row = op("Unsqueeze", self._for_each_row(vector), [1])
        return op("Squeeze", op("MatMul", row, op("Reshape", matrix, [0, first, node.size])), [1])

    def _for_each_row(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        column = self.op("Concat", self.op("Shape", self.values[0], end=1), [1], axis=0)
        return self.op("Expand", value, column)

    def _take(self, table: Any, size: int, indices: Any) -> str:
        op = self.op
        if not isinstance(indices, str):
            places = positions(indices, size)
            if is_run(places):
                return op("Slice", table, places[:1], places[-1:] + 1, [1])
            return op("Gather", table, places, axis=1)
        zero, last = np.array([[0], [size - 1]], np.float32)
        clamped = op("Where", op("Greater", indices, zero), op("Min", indices, last), zero)
        whole = op("Cast", clamped, to="INT64")
        if isinstance(table, str):
            return op("GatherElements", table, whole, axis=1)
        return op("Gather", table, whole, axis=0)
