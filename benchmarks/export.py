"""One call of the exported racing policy, in C and in onnxruntime, and the cost of exporting."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from timing import Row, seconds

from safeclone import seeds, tasks
from safeclone.export.onnx_model import IR_VERSION, OPSET
from safeclone.export.runtime import c_controller
from safeclone.network import Network
from safeclone.policy import Policy
from safeclone.training.trainer import untrained

HIDDEN = (64, 64, 64)


def bare_network(weights: list[np.ndarray]) -> bytes:
    """The least that onnxruntime could be asked to do: no features, clipping or checks."""
    nodes, value = [], "state"
    for at in range(0, len(weights), 2):
        if at:
            nodes.append(helper.make_node("Tanh", [value], [value := f"tanh{at}"]))
        inputs = [value, f"w{at}", f"w{at + 1}"]
        nodes.append(helper.make_node("Gemm", inputs, [value := f"layer{at}"]))
    first, last = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])]
        for name, size in (("state", len(weights[0])), (value, len(weights[-1])))
    )
    tensors = [numpy_helper.from_array(array, f"w{at}") for at, array in enumerate(weights)]
    graph = helper.make_graph(nodes, "layers", first, last, tensors)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()


def one_thread(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def one_call(session: onnxruntime.InferenceSession, states: np.ndarray) -> float:
    feeds = [{"state": state[None]} for state in states[:2000]]
    return seconds(lambda: [session.run(None, feed) for feed in feeds]) / len(feeds)


def rows() -> Iterator[Row]:
    task = tasks.load("racing", {}, None)
    policy = untrained(task, HIDDEN)  # The time of a call does not depend on training.
    states = task.system.sample_range(seeds.stream("export benchmark", "states"), 20_000)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        saved, model = folder / "policy.safetensors", folder / "policy.onnx"
        policy.save(saved)
        yield "Load a policy", f"{seconds(lambda: Policy.load(saved)) * 1e3:.1f} ms", ""
        yield "Export to ONNX", f"{seconds(lambda: policy.export_onnx(model), 1):.2f} s", ""
        yield "Export to C", f"{seconds(lambda: policy.export_c(folder), 1):.2f} s", ""

        session = one_thread(model.read_bytes())
        peer = one_call(session, states)
        # The batch is a C loop that calls policy_act once for each state.
        compiled = c_controller(folder, flags=("-O3", "-march=native"))
        ours = seconds(lambda: compiled(states)) / len(states)
        yield (
            "Racing policy, one state, in C at -O3 -march=native",
            f"{ours * 1e6:.2f} µs",
            f"onnxruntime from Python: {peer * 1e6:.1f} µs ({peer / ours:.0f} times as long)",
        )
        weights = list(policy.weights.values())
        peer = one_call(one_thread(bare_network(weights)), Network(task.system).inputs(states))
        yield (
            "The same call, against a model of the layers alone",
            f"{ours * 1e6:.2f} µs",
            f"onnxruntime from Python: {peer * 1e6:.1f} µs ({peer / ours:.0f} times as long)",
        )
        ours = seconds(lambda: policy(states)) / len(states)
        peer = seconds(lambda: session.run(None, {"state": states})) / len(states)
        yield (
            "Racing policy, a state in a batch, in JAX",
            f"{ours * 1e6:.2f} µs",
            f"onnxruntime: {peer * 1e6:.2f} µs",
        )
