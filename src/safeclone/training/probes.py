"""Run the policy under stress: to validate it, and to find where it needs correcting."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from safeclone.batching import together
from safeclone.rollout import Controller, Disturbance, Trajectories, rollout
from safeclone.safety import SafeSets
from safeclone.safety.backup import scenarios
from safeclone.system import Params, System
from safeclone.task import Task

USUAL, LONGEST = 100, 800
"""Probes from the task's starts stop after `LONGEST` steps. Past `USUAL`, fewer of them run.

Some states, such as those of a flying lap, are only reached long after a start.
"""
BLACK_BOX_SHARE = 32
"""A simulator in plain Python runs this many times fewer episodes."""


@dataclass(frozen=True)
class Corner(Disturbance):
    """A corner of the declared uncertainty."""

    values: Params = field(default_factory=dict)

    def params(self, system: System) -> Params:
        return self.values


def affordable(system: System, episodes: int) -> int:
    """`episodes`, or fewer for a black box."""
    return -(-episodes // (BLACK_BOX_SHARE if system.black_box else 1))


def probe(
    task: Task,
    policy: Controller,
    sets: SafeSets | None,
    rng: np.random.Generator,
    episodes: int,
    noise: float,
    margin: float,
    robust: bool,
) -> list[Trajectories]:
    """Long episodes from the task's starts, and four times as many short ones from its range.

    Half of the long ones have action noise, and half run in a corner of the uncertainty, if
    `robust`. Short ones begin where the backup recovers with `margin` to spare.

    Where few long ones are affordable, more short ones begin at the task's starts. A start that
    is rare, such as one just before a hairpin, would else never be tried.
    """
    system = task.system
    episodes = affordable(system, episodes)
    corners = scenarios(system, robust)[1:] or [system.params]
    corner = Corner(values=corners[rng.integers(len(corners))])
    run, steps = partial(rollout, system, policy), min(task.steps, LONGEST)
    each = -(-episodes * USUAL // (2 * max(steps, USUAL)))
    noisy, short = Disturbance(action_noise=noise), min(task.steps, 2 * task.horizon)
    plans = [(each, steps, noisy), (each, steps, corner), (2 * (episodes - 2 * each), short, noisy)]
    calls = [
        partial(run, system.sample_starts(rng, count), length, upset, *rng.spawn(1))
        for count, length, upset in plans
        if count > 0
    ]
    if sets is not None:
        wide = system.sample_range(rng, 4 * episodes)
        wide = wide[sets.recoverable(wide, margin)]
        calls.append(partial(run, wide, short))
    return together(calls, threads=not system.black_box)


def violations(runs: list[Trajectories]) -> tuple[int, int]:
    """How many episodes violate, and how many there are."""
    return sum(int(run.violating.sum()) for run in runs), sum(map(len, runs))


def visited(runs: list[Trajectories], count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` of the safe states in `runs`, with an equal share from each run."""
    parts = []
    for run in runs:
        episodes, steps = np.nonzero(run.alive)
        picks = rng.choice(len(steps), min(count // len(runs), len(steps)), replace=False)
        parts.append(run.states[episodes[picks], steps[picks]])
    return np.concatenate(parts)


def before_failures(runs: list[Trajectories], steps: int) -> np.ndarray:
    """The last `steps` safe states of every episode that violates."""
    parts = []
    for run in runs:
        failed = run[run.violating]
        alive = failed.alive
        late = np.arange(alive.shape[1])[None] >= alive.sum(axis=1, keepdims=True) - steps
        parts.append(failed.states[alive & late])
    return np.concatenate(parts)
