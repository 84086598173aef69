"""The predictive safety filter: an action is safe if a backup can take over after it."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, lru_cache

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from safeclone import seeds
from safeclone.batching import batched, in_chunks
from safeclone.errors import InputError
from safeclone.rollout import predict
from safeclone.safety.backup import Backup, excess_of, scenarios
from safeclone.safety.sets import (
    SafeSets,
    SampledSet,
    States,
    Units,
    project_sampled,
    squared_distances,
)
from safeclone.system import Action, Params, State
from safeclone.task import Task

STAGES = 3
"""Candidates are tried in this many groups: one over the whole range, the rest at the boundary."""
TOLERANCE = 0.1
"""Where the full margin is out of reach, actions this close to the best one count as safe."""
CORNER_SHARE = 0.2
"""The share of the margin that is asked for in the corners of the uncertainty, which are rare."""
SLACK_RANGE = 3.0
"""Slacks are cut off here before interpolation, since a crash's depth says little."""


class Status(IntEnum):
    """What the filter did with an action."""

    SAFE = 0
    """It came back untouched."""
    CORRECTED = 1
    """It was replaced by the nearest candidate that is safe in simulation."""
    INFEASIBLE = 2
    """No candidate is safe, and the least bad is returned. A better backup may help."""
    NOT_FINITE = 3
    """The state is not finite, and neither is the action returned."""


class PredictiveFilter(SafeSets):
    """Simulates an action and then the backup for `task.horizon` steps, on the model.

    The *margin* of an action is the least room that this rollout leaves to any limit, in units
    of `System.limit_change`, and in the worst corner of the declared uncertainty if `robust`.
    Nothing is known beyond the horizon unless the task has a `terminal` constraint.

    Args:
        margin: the margin that a safe action must have, where any action has it.
        candidates: first actions tried for a state. There is no grid, so the count need not
            grow exponentially with the number of actions.
    """

    def __init__(
        self,
        task: Task,
        backup: Backup,
        margin: float = 0.25,
        candidates: int = 36,
        robust: bool = True,
    ) -> None:
        if not task.system.has_model:
            raise InputError("A black-box system needs a JAX `model`, or its task a `project`.")
        self.task, self.system, self.margin = task, task.system, margin
        self.backup = backup if isinstance(backup, Partial) else Partial(backup)
        self.scenarios, self.projection = scenarios(task.system, robust), project_sampled
        m = len(self.system.actions)
        self._pattern = _spread(max(-(-candidates // STAGES) - 2, 2 * m), m)
        self._simulate, self._backup_actions = _kernels(task)

    def margins(self, states: States, actions: Units) -> np.ndarray:
        """The margin of each action (rows) in each scenario (columns, the nominal one first)."""
        columns = [self._simulate(self.backup, case, states, actions) for case in self.scenarios]
        return np.stack(columns, axis=1)

    def slack(self, states: States, actions: Units) -> np.ndarray:
        return self._worst(self.margins(states, actions)) - self.margin

    def recoverable(self, states: States, margin: float = 0.0) -> np.ndarray:
        actions = self._backup_actions(self.backup, states)
        ahead = self._simulate(self.backup, self.system.params, states, actions)
        return (ahead >= margin) & (self.system.constraint_values(states) <= 0).all(axis=1)

    def build(self, states: States, actions: Units) -> tuple[SampledSet, np.ndarray]:
        def fit(rows: tuple[np.ndarray, np.ndarray]) -> SampledSet:
            return SampledSet.fit(rows[0], rows[1].clip(-SLACK_RANGE, SLACK_RANGE))

        points, slacks = self._explore(states, actions)
        return in_chunks(fit, (points, slacks), 64), slacks.max(axis=1) >= 0

    def false_safe_rate(self, rng: np.random.Generator, count: int) -> float:
        """Of random actions that a cached set admits, the share that violate in simulation."""
        states = self.system.sample_range(rng, count)
        built_at, tried = rng.uniform(-1, 1, (2, count, len(self.system.actions))).astype(
            np.float32
        )
        sets, _ = self.build(states, built_at)
        admitted = (np.asarray(self.projection(sets, tried)) == tried).all(axis=1)
        return float(
            np.sum(admitted & (self.margins(states, tried)[:, 0] < 0)) / max(admitted.sum(), 1)
        )

    def filter(self, states: States, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Safe physical actions for a batch, by simulation alone, and a `Status` for each."""
        states = np.asarray(states, np.float32)
        actions = np.clip(actions, self.system.low, self.system.high).astype(np.float32)
        units = self.system.to_unit(actions)
        status = np.where(np.isfinite(states).all(axis=1), Status.SAFE, Status.NOT_FINITE)
        doubtful = np.flatnonzero((self.slack(states, units) < 0) & (status == Status.SAFE))

        points, slacks = self._explore(states[doubtful], np.nan_to_num(units[doubtful]))
        distances = np.where(slacks >= 0, squared_distances(points[:, :1], points)[:, 0], np.inf)
        feasible = slacks.max(axis=1) >= 0
        choice = np.where(feasible, distances.argmin(axis=1), slacks.argmax(axis=1))
        changed = (choice > 0) | np.isnan(units[doubtful]).any(axis=1)
        actions[doubtful[changed]] = self.system.from_unit(points[changed, choice[changed]])
        status[doubtful] = np.where(feasible, changed * Status.CORRECTED, Status.INFEASIBLE)
        actions[status == Status.NOT_FINITE] = np.nan
        return actions, status

    def _explore(self, states: States, actions: Units) -> tuple[np.ndarray, np.ndarray]:
        """Candidates for each state, `actions` first, and their slacks.

        Each of the first group starts a ray. In every later stage, a ray pairs its tip with the
        nearest candidate on the other side of the boundary, and tries the crossing between them.
        """
        count, rays = len(states), len(self._pattern) + 2
        repeated, rows = np.repeat(states, rays, axis=0), np.arange(count)[:, None]

        def simulate(points: np.ndarray) -> np.ndarray:
            margins = self.margins(repeated, points.reshape(-1, actions.shape[1]))
            return margins.reshape(count, rays, len(self.scenarios)).clip(-1e3, 1e3)

        own = np.stack([actions, np.nan_to_num(self._backup_actions(self.backup, states))], axis=1)
        points = np.concatenate([own, np.tile(self._pattern[None], (count, 1, 1))], axis=1)
        margins, tips = simulate(points), np.tile(np.arange(rays), (count, 1))
        for stage in range(1, STAGES):
            # Rays close in on the best actions even while none is safe: a narrow set may be there.
            slacks = self._slacks(margins, floor=-np.inf).clip(-SLACK_RANGE, SLACK_RANGE)
            near, near_slack = points[rows, tips], slacks[rows, tips]
            across = (near_slack >= 0)[:, :, None] != (slacks >= 0)[:, None]
            partners = np.where(across, squared_distances(near, points), np.inf).argmin(axis=2)
            drop = near_slack - slacks[rows, partners]
            share = (near_slack / np.where(drop == 0, 1, drop)).clip(0.15, 0.85)[:, :, None]
            fresh = near + share * (points[rows, partners] - near)
            fresh = np.where(across.any(axis=2)[:, :, None], fresh, near * (1 - stage / STAGES))
            points = np.concatenate([points, fresh], axis=1)
            margins = np.concatenate([margins, simulate(fresh)], axis=1)
            same_side = (self._slacks(margins, -np.inf)[:, -rays:] >= 0) == (near_slack >= 0)
            tips = np.where(same_side, stage * rays + np.arange(rays)[None], tips)
        return points, self._slacks(margins, floor=0)

    def _worst(self, margins: np.ndarray) -> np.ndarray:
        """The least margin over the scenarios, of which the corners need only `CORNER_SHARE`."""
        corners = margins[..., 1:].min(axis=-1, initial=np.inf)
        return np.minimum(margins[..., 0], corners + (1 - CORNER_SHARE) * self.margin)

    def _slacks(self, margins: np.ndarray, floor: float) -> np.ndarray:
        """Margins less the level asked for. If no action suits every scenario, nominal ones."""
        worst = self._worst(margins)
        margins = np.where(worst.max(axis=1, keepdims=True) >= 0, worst, margins[:, :, 0])
        return margins - np.clip(margins.max(axis=1, keepdims=True) - TOLERANCE, floor, self.margin)


@lru_cache(maxsize=8)
def _kernels(task: Task) -> tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]:
    system, excess = task.system, excess_of(task)

    def margin(backup: Backup, params: Params, state: State, unit: Action) -> Array:
        def act(state: State) -> Action:
            return jnp.clip(backup(state), system.low, system.high)

        states, _ = predict(system, act, state, task.horizon, params, system.from_unit(unit))
        # A NaN can get lost in a maximum, so it is looked for first.
        values = excess(states)
        finite = jnp.isfinite(states).all() & ~jnp.isnan(values).any()
        return jnp.where(finite, -values.max(), -jnp.inf)

    def first_action(backup: Backup, state: State) -> Action:
        return system.to_unit(backup(state)).clip(-1, 1)

    return batched(margin, shared=2), batched(first_action, shared=1)


@cache
def _spread(count: int, m: int) -> np.ndarray:
    """`count` points of [-1, 1]^m, corners and faces included, each far from those before it."""
    pool = seeds.stream("candidates").uniform(-1.4, 1.4, (4096, m)).clip(-1, 1)
    chosen, distance = [], np.sum(pool**2, axis=1)
    for _ in range(count):
        chosen.append(pool[distance.argmax()])
        distance = np.minimum(distance, np.sum((pool - chosen[-1][None]) ** 2, axis=1))
    return np.array(chosen, np.float32)
