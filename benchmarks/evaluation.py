"""Closed-loop evaluation, the search and the report, for the racing task's cloning baseline."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timing import Row, timed

from safeclone import seeds, tasks
from safeclone.evaluation import evaluate, gather, search, stress
from safeclone.policy import Policy
from safeclone.report import write_report
from safeclone.safety import build_filter
from safeclone.tables import read_table
from safeclone.task import Task
from safeclone.training import Settings, Trainer

PEER_EPISODES = 20


def took(work: Callable[[], Any]) -> tuple[Any, str]:
    spent, result = timed(work)
    return result, f"{spent:.2f} s"


def loop_seconds(task: Task, policy: Policy) -> float:
    """Seconds an episode, run one at a time as in a Gymnasium loop, with each step compiled."""
    system, weights = task.system, jax.device_put(policy.weights)

    @jax.jit
    def step(state):
        state = system.step(state, policy.apply(weights, state), system.params)
        return state, system.constraints(state).max()

    def run(starts: np.ndarray) -> int:
        unsafe_steps = 0
        for state in starts:
            for _ in range(task.steps):
                state, worst = step(state)
                unsafe_steps += float(worst) > 0
        return unsafe_steps

    starts = system.sample_starts(seeds.stream("evaluation benchmark"), PEER_EPISODES)
    run(starts[:1])
    return timed(lambda: run(starts))[0] / PEER_EPISODES


def rows() -> Iterator[Row]:
    task = tasks.load("racing", {}, None)
    trainer = Trainer(task, Settings(method="cloning"))
    state = trainer.init()
    while not trainer.done(state):
        state = trainer.step(state)
    policy = trainer.policy(state)
    recoverable = (trainer.filter(state) or build_filter(task)).recoverable

    fresh = tasks.load("racing", {}, None)  # Training has compiled the first task's plant.
    first = took(lambda: evaluate(fresh, policy, episodes=1, steps=1))[1]
    yield "Compile the closed loop", first, ""
    peer = loop_seconds(task, policy)
    for episodes in (100, 1_000, 10_000, 100_000):
        text = took(lambda episodes=episodes: evaluate(fresh, policy, episodes=episodes))[1]
        yield (
            f"Evaluate {episodes:,} nominal racing episodes",
            text,
            f"compiled steps, one episode at a time: {peer * episodes:.3g} s "
            f"(scaled from {PEER_EPISODES} episodes)",
        )
    yield "Find the limits of noise, delay and grip", took(lambda: stress(fresh, policy))[1], ""

    with tempfile.TemporaryDirectory() as folder:
        found, text = took(lambda: search(fresh, policy, recoverable))
        files = found.save(folder)
        replayed = sum(
            evaluate(fresh, policy, read_table(file, task.system.states)).violating
            for file in files
        )
        yield (
            "Search for the cloning baseline's worst start",
            f"{text}; {found.policy_failures:,} failures that the backup avoids; "
            f"{replayed} of {len(files)} saved starts violate when replayed",
            "",
        )
        evidence, text = took(lambda: gather(task, policy, trainer.expert, recoverable))
        yield "Gather all the evidence of a run", text, ""
        page, summary = Path(folder, "report.html"), trainer.summary(state)
        text = took(lambda: write_report(page, task, policy, evidence, summary))[1]
        yield "Write the report", f"{text}, {page.stat().st_size / 1e6:.1f} MB", ""
