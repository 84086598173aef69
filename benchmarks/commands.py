"""Whole commands, from the start of the process to its end."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from timing import Row, seconds, timed

import safeclone as sc

TURNS = 5
DAGGER = """
import safeclone as sc
from safeclone.runs.cache import enable_compile_cache

enable_compile_cache()
trainer = sc.Trainer(sc.tasks.load("racing"), sc.Settings(method="cloning", validation_episodes=0))
state = trainer.init()
while not trainer.done(state):
    state = trainer.step(state)
"""


def command(cache: Path, *arguments: object) -> tuple[float, str]:
    return python(cache, "-m", "safeclone", *arguments)


def python(cache: Path, *arguments: object) -> tuple[float, str]:
    """The seconds that it takes, and those with its peak memory as text."""

    def run() -> int:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "SAFECLONE_CACHE": str(cache)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            raise RuntimeError(f"{process.args} failed.")
        return usage.ru_maxrss

    spent, kilobytes = timed(run)
    return spent, f"{spent:.1f} s, {kilobytes / 1e6:.2f} GB"


def pipeline(cache: Path, folder: Path) -> Iterator[Row]:
    """The peer's labels and steps, as many as ours took, and nothing else.

    A shared machine's speed drifts, so the two sides take turns, and each gives its mean.
    """
    # A child's peak memory would count PyTorch, so these imports come late.
    from learning import fatrop_label, torch_step
    from peers import Fatrop

    task, solver, turns = sc.tasks.load("racing"), Fatrop(), []
    settings = sc.Settings().sized(task.steps)
    inputs = np.random.default_rng(0).normal(size=(settings.labels, 17)).astype(np.float32)
    for turn in range(TURNS):
        run = folder / f"turn {turn}"
        whole = command(cache, "train", "racing", "--out", run)[0]
        peer = fatrop_label(task, solver, 8)[0], torch_step(inputs, inputs[:, :2], settings)
        turns.append((whole, python(cache, "-c", DAGGER)[0], *peer))
    whole, dagger, label, step = np.transpose(turns)
    summary = json.loads((run / "training.json").read_text())
    for what, ours, steps in (
        ("The whole job, with safety, evaluation and report", whole, summary["gradient_steps"]),
        ("Plain DAgger alone, in a new process", dagger, settings.rounds * settings.iterations),
    ):
        peer = summary["labels"] * label + steps * step
        yield (
            f"{what}: {summary['labels']:,} labels, {steps:,} steps",
            f"{ours.mean():.1f} s ({ours.min():.1f} to {ours.max():.1f})",
            f"fatrop and PyTorch, scaled up: {peer.mean():.0f} s ({peer.min():.0f} to "
            f"{peer.max():.0f}), **{peer.mean() / ours.mean():.1f} times**",
        )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cache, run = folder / "cache", folder / "warm"
        yield "`--help`", f"{seconds(lambda: command(cache, '--help'), 7):.2f} s", ""
        train = cache, "train", "racing", "--out"
        yield "`train racing`, empty compile cache", command(*train, folder / "cold")[1], ""
        yield "`train racing`, warm cache", command(*train, run)[1], ""
        for episodes in (10_000, 100_000):
            text = command(cache, "evaluate", run, "--episodes", episodes)[1]
            yield f"`evaluate --episodes {episodes}`", text, ""
        yield "`export`", command(cache, "export", run, "--c", folder / "c")[1], ""
        for rows in (10_000, 100_000, 1_000_000):
            log, rng = folder / f"{rows}.npz", np.random.default_rng(0)
            states = rng.uniform([-5, -1.5], [5, 1.5], (rows, 2))
            np.savez(log, states=states, actions=(-states @ [[2.6], [3.4]]).clip(-1, 1))
            given = "train", "double-integrator", "--data", log, "--set", "rounds=3"
            text = command(cache, *given, "--out", folder / f"log {rows}")[1]
            yield f"`train double-integrator`, 3 rounds on a log of {rows:,} rows", text, ""
        python(cache, "-c", DAGGER)  # Cloning has programs of its own to compile.
        yield from pipeline(cache, folder)
