"""What is measured on each episode: cost, task metrics and distance from the constraints."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from safeclone.batching import batched
from safeclone.errors import InputError
from safeclone.rollout import Trajectories
from safeclone.system import System
from safeclone.task import Metric, Task


def episode_cost(task: Task, trajectories: Trajectories) -> Float[np.ndarray, " episodes"]:
    """The sum of `task.cost` over each episode, plus `task.terminal_cost` of its last state."""
    running, terminal = _compiled_costs(task)
    episodes, steps, _ = trajectories.actions.shape
    # A rollout stores time as the slowest axis, so this order needs no copy.
    states, actions = (
        array.swapaxes(0, 1).reshape(-1, array.shape[2])
        for array in (trajectories.states[:, :-1], trajectories.actions)
    )
    with np.errstate(invalid="ignore"):
        total = running(states, actions).reshape(steps, episodes).sum(axis=0, dtype=np.float64)
        return total if terminal is None else total + terminal(trajectories.states[:, -1])


@lru_cache(maxsize=8)
def _compiled_costs(task: Task) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    if task.cost is None:
        raise InputError(f"The task {task.name!r} has no cost.")

    def compiled(cost: Callable[..., Any]) -> Callable[..., Any]:
        return batched(lambda *args: jnp.sum(cost(*args)), chunk=8192)

    return compiled(task.cost), None if task.terminal_cost is None else compiled(task.terminal_cost)


def task_metrics(task: Task) -> dict[str, Metric]:
    """The task's metrics, headline first, and then its cost."""
    metrics = dict(task.metrics)
    if task.cost is not None:
        metrics.setdefault("cost", Metric(partial(episode_cost, task)))
    return metrics


def first_violation(trajectories: Trajectories) -> np.ndarray:
    """The index of each episode's first unsafe state, or of its last state if none is."""
    return np.minimum(trajectories.alive.sum(axis=1), trajectories.actions.shape[1])


def least_margins(trajectories: Trajectories) -> Float[np.ndarray, "episodes constraints"]:
    """How near each episode comes to each constraint: negative beyond it, -inf if not finite.

    An episode counts up to its first violation. What a crashed system does next is no evidence.
    """
    peaks = trajectories.constraints.max(axis=1)
    violating = (peaks > 0).any(axis=1)
    failed = trajectories[violating]
    after = np.arange(failed.constraints.shape[1])[None, :] > first_violation(failed)[:, None]
    peaks[violating] = np.where(after[:, :, None], -np.inf, failed.constraints).max(axis=1)
    return -peaks


def scaled(system: System, margins: np.ndarray) -> Float[np.ndarray, "episodes constraints"]:
    """Margins in steps' worth of change, so that different constraints can be compared."""
    return margins.astype(np.float64) / system.limit_change[None, : margins.shape[1]]


def safety_score(system: System, margins: np.ndarray) -> Float[np.ndarray, " episodes"]:
    """One number an episode from its `least_margins`: lower is worse, and negative violates."""
    return scaled(system, margins).min(axis=1)


def closest_approach(system: System, episode: Trajectories) -> tuple[int, int]:
    """The step and the constraint of one episode's first violation, or else its nearest miss."""
    margins = scaled(system, -episode.constraints[0, : first_violation(episode)[0] + 1])
    step, constraint = np.unravel_index(margins.argmin(), margins.shape)
    return int(step), int(constraint)
