"""Simulation, safe sets and the filter on the racing task, after compiling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from timing import Row, seconds, timed

import safeclone as sc
from safeclone import seeds
from safeclone.batching import in_chunks
from safeclone.safety import build_filter


def rows() -> Iterator[Row]:
    task, rng = sc.tasks.load("racing"), seeds.stream("benchmark")
    system = task.system
    learning, guard = timed(lambda: build_filter(task))
    yield "Learn the backup, with compiling", f"{learning:.1f} s", ""
    for count in (512, 5120):
        states = system.sample_range(rng, count)
        actions = rng.uniform(-1, 1, (count, 2)).astype(np.float32)
        physical, (sets, _) = system.from_unit(actions), guard.build(states, actions)
        work = {
            "Step the plant": partial(system.advance, system.params, states, physical),
            "Build a safe set": partial(guard.build, states, actions),
            "Project onto it": partial(
                in_chunks, lambda rows: guard.projection(*rows), (sets, actions), 512
            ),
            "Filter a random action by simulation": partial(guard.filter, states, physical),
        }
        for what, call in work.items():
            each = seconds(call) / count
            yield f"{what}, a state in a batch of {count:,}", f"{each * 1e6:.3g} µs", ""
