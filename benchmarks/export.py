"""One call of the exported racing policy, in C and in onnxruntime, and the cost of exporting."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnxruntime

from safeclone import seeds, tasks
from safeclone.export.runtime import c_controller
from safeclone.policy import Policy
from safeclone.task import Task

HIDDEN = (64, 64, 64)


def untrained(task: Task) -> Policy:
    """The task's features and a tanh network. The time of a call does not depend on training."""
    system, rng = task.system, seeds.stream("export benchmark")
    features = system.features(system.sample_starts(rng, 1)[0])
    sizes = (len(features), *HIDDEN, len(system.actions))
    layers = [
        (rng.normal(0, rows**-0.5, (rows, columns)), rng.normal(0, 0.1, columns))
        for rows, columns in zip(sizes, sizes[1:], strict=False)
    ]
    centre, spread = rng.uniform(1, 2, (2, len(features))).astype(np.float32)

    def act(layers, state):
        x = (system.features(state) - centre) / spread
        for matrix, bias in layers[:-1]:
            x = jnp.tanh(x @ matrix + bias)
        return system.from_unit(x @ layers[-1][0] + layers[-1][1])

    signals = {"states": system.states, "actions": system.actions}
    return Policy.trace(
        act, layers, **signals, low=system.low, high=system.high, converters=task.converters
    )


def seconds(work: Callable[[], object], repeats: int = 7) -> float:
    """The median CPU time of `work`."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return float(np.median(times))


def rows() -> Iterator[tuple[str, str, str]]:
    task = tasks.load("racing", {}, None)
    policy = untrained(task)
    states = task.system.sample_range(seeds.stream("export benchmark", "states"), 20_000)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        saved, model = folder / "policy.safetensors", folder / "policy.onnx"
        policy.save(saved)
        yield "Load a policy", f"{seconds(lambda: Policy.load(saved)) * 1e3:.1f} ms", ""
        yield "Export to ONNX", f"{seconds(lambda: policy.export_onnx(model), 1):.2f} s", ""
        yield "Export to C", f"{seconds(lambda: policy.export_c(folder), 1):.2f} s", ""

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options)
        feeds = [{"state": state[None]} for state in states[:2000]]
        peer = seconds(lambda: [session.run(None, feed) for feed in feeds]) / len(feeds)
        # The batch is a C loop that calls policy_act once for each state.
        compiled = c_controller(folder, flags=("-O3", "-march=native"))
        ours = seconds(lambda: compiled(states)) / len(states)
        yield (
            "Racing policy, one state, in C at -O3 -march=native",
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
