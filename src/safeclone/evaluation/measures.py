"""What is measured on each episode: cost, task metrics and distance from the constraints."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from safeclone import seeds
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


@lru_cache(maxsize=8)
def margin_scale(system: System) -> Float[np.ndarray, "1 constraints"]:
    """Each constraint's typical size in the operating range, so that margins can be compared."""
    states = system.sample_range(seeds.stream("evaluation", "scale"), 512)
    size = np.abs(system.constraint_values(states)).mean(axis=0, keepdims=True)
    return np.where(np.isfinite(size) & (size > 0), size, 1)


def safety_score(system: System, margins: np.ndarray) -> Float[np.ndarray, " episodes"]:
    """One number an episode from its `least_margins`: lower is worse, and negative violates."""
    return (margins.astype(np.float64) / margin_scale(system)).min(axis=1)
