"""Collect labels at the states that the policy visits (Ross et al., 2011)."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from safeclone.experts.base import Expert
from safeclone.rollout import Controller, Disturbance, rollout
from safeclone.safety import SafeSets
from safeclone.system import System
from safeclone.task import Task
from safeclone.training import probes
from safeclone.training.settings import Settings

EXPLORATION = Disturbance(action_noise=0.1)


class Demonstrations(NamedTuple):
    """States, the expert's actions on the scale of `System.to_unit`, and its failures."""

    states: np.ndarray
    labels: np.ndarray
    failed: int


def nothing(system: System) -> Demonstrations:
    """What a round without an expert collects."""
    sizes = len(system.states), len(system.actions)
    return Demonstrations(
        np.zeros((0, sizes[0]), np.float32), np.zeros((0, sizes[1]), np.float32), 0
    )


def starts(
    task: Task,
    policy: Controller | None,
    sets: SafeSets | None,
    settings: Settings,
    rng: np.random.Generator,
) -> np.ndarray:
    """Where a round's episodes begin: in the operating range, and at the task's own starts.

    Labelled episodes are short, so most of the latter are first driven on by `policy` alone.
    """
    system, count = task.system, settings.episodes
    wide = system.sample_range(rng, 4 * count if settings.range_share else 0)
    safe = sets.recoverable(wide) if sets else (system.constraint_values(wide) <= 0).all(axis=1)
    parts = [wide[safe][: round(settings.range_share * count)]]
    if policy:
        half = np.clip(task.steps // 2, probes.USUAL, probes.LONGEST // 2)
        own, steps = system.sample_starts(rng, count), min(task.steps, int(half))
        run = rollout(system, policy, own, steps, EXPLORATION, rng)
        parts.append(probes.visited([run], (count - len(parts[0])) * 3 // 4, rng))
    return np.concatenate([*parts, system.sample_starts(rng, count)])[:count]


def batch_of(expert: Expert, episodes: int) -> int:
    """How many of `episodes` the expert runs at once."""
    return min(getattr(expert, "batch", episodes), episodes)


def demonstrate(
    system: System,
    expert: Expert,
    policy: Controller,
    starts: np.ndarray,
    settings: Settings,
    expert_share: float,
    rng: np.random.Generator,
) -> Iterator[Demonstrations]:
    """Drive from `starts`, and yield the labels in a piece for each epoch, so that `policy` may
    learn between them.

    At each step the expert has the wheel with probability `expert_share`.
    """
    size, steps, pieces = batch_of(expert, len(starts)), settings.episode_steps, settings.epochs
    groups = (starts[at : at + size] for at in range(0, len(starts), size))
    drives = [
        _drive(system, expert, policy, group, steps // pieces, expert_share, rng)
        for group in groups
    ]
    for piece in range(pieces):
        parts = []
        for drive in drives:
            parts.append(next(drive))
            if piece == pieces - 1:
                drive.close()  # frees the group's solvers for the next group
        states, labels, failed = zip(*parts, strict=True)
        yield Demonstrations(np.concatenate(states), np.concatenate(labels), sum(failed))


def _drive(
    system: System,
    expert: Expert,
    policy: Controller,
    starts: np.ndarray,
    steps: int,
    expert_share: float,
    rng: np.random.Generator,
) -> Generator[Demonstrations, None, None]:
    label, alive, answers = expert.start(system, len(starts)), np.ones(len(starts), bool), []

    def act(states: np.ndarray) -> np.ndarray:
        # An episode that has violated gives no more labels, and the expert sees no wild state.
        alive[:] &= (system.constraint_values(states) <= 0).all(axis=1)
        alive[:] &= np.isfinite(states).all(axis=1)
        states = np.where(alive[:, None], states, starts)
        actions, ok = label(states)
        answers.append((states[alive & ok], actions[alive & ok], np.sum(alive & ~ok)))
        drives = (rng.random(len(states)) < expert_share) & np.isfinite(actions).all(axis=1)
        return np.where(drives[:, None], actions, policy(states))

    states = starts
    while True:
        states = rollout(system, act, states, steps, EXPLORATION, rng).states[:, -1]
        visited, actions, failed = zip(*answers, strict=True)
        answers.clear()
        labels = system.to_unit(np.concatenate(actions)).astype(np.float32)
        yield Demonstrations(np.concatenate(visited), labels, int(sum(failed)))
