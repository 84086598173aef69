"""Choose safety states. They need no label, so they can be wherever the policy is unsafe."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safeclone.rollout import Trajectories
from safeclone.safety import SafeSets
from safeclone.task import Task
from safeclone.training import probes
from safeclone.training.state import take

SCREENED = 8
"""States that are screened, by one rollout each, for each one that gets a safe set."""
NEAR = 0.25
"""An action with less slack than this is a near miss."""


def safety_states(
    task: Task,
    sets: SafeSets,
    outputs: Callable[[np.ndarray], np.ndarray],
    labelled: np.ndarray,
    runs: list[Trajectories],
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Any]:
    """Up to `count` states where the policy is unsafe or nearly so, and their safe sets.

    They come from just before the failures in `runs`; from those runs and the `labelled` states,
    as they are and perturbed; and from the operating range. States with no safe action are left
    out, since no target would be right for them.
    """
    system, share = task.system, SCREENED * count // 4

    def jittered(states: np.ndarray) -> np.ndarray:
        return states + rng.standard_normal(states.shape, np.float32) * system.step_change[None] / 2

    def at_risk(states: np.ndarray, most: int) -> np.ndarray:
        states = states[sets.slack(states, outputs(states)) < NEAR]
        return rng.permutation(states[(system.constraint_values(states) <= 0).all(axis=1)])[:most]

    seen, failing = rng.permutation(labelled)[:share], labelled[:0]
    if runs:
        seen = np.concatenate([seen[: share // 2], probes.visited(runs, share, rng)])
        failing = rng.permutation(probes.before_failures(runs, task.horizon))[:share]
        failing = np.concatenate([failing, *(jittered(failing) for _ in range(3))])[:share]
        failing = at_risk(failing, count // 2)
    others = at_risk(
        np.concatenate([seen, jittered(seen), system.sample_range(rng, share)]), 2 * count
    )
    states = np.concatenate([failing, others[sets.recoverable(others, -1.0)]])[:count]
    built, feasible = sets.build(states, outputs(states))
    return states[feasible], take(built, feasible)
