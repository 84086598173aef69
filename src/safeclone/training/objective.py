"""What fine-tuning descends: the task's objective along short rollouts of the model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from safeclone.fusion import fused_both_ways
from safeclone.policy import Policy
from safeclone.rollout import rollout
from safeclone.safety.backup import scenarios
from safeclone.task import Task
from safeclone.training.state import take

NOISE = 0.05
WALL = 0.7
"""The loss pushes back on margins under this, in units of `System.limit_change`."""
STIFFNESS = 5.0
SHARPNESS = 30.0
EXTRA = 0.2
"""A wall is soft, so a preference's stands this far inside the margin that is to be kept."""
STEPS, BATCH, RATE = 200, 64, 2e-4
"""Of the Adam steps behind one proposal."""


class Objective:
    """Smooth walls stand in for the limits here. They only steer proposals: SCPO enforces them.

    Args:
        preferred: the margin to each preference that is to be kept.
    """

    def __init__(self, task: Task, start: Policy, preferred: np.ndarray) -> None:
        self.task, self.system, self.start = task, task.system, start
        walls = np.full(len(self.system.constraint_names), WALL)
        self.walls = np.concatenate([walls, preferred + EXTRA]).astype(np.float32)
        costs = jax.jit(jax.vmap(self._cost))(*self.system.transitions)
        self.scale = float(np.nanmean(np.abs(costs))) or 1.0
        self.propose = jax.jit(self._propose)

    def sample(
        self, policy: Policy, visited: np.ndarray, lost: np.ndarray, rng: np.random.Generator
    ) -> Any:
        """One batch of episodes to judge steps by, and `STEPS` minibatches to propose them.

        An episode is a start, noise and parameters. The batch begins at `visited` states, and so
        does half of each minibatch. The rest begin in the operating range, where the first policy
        recovers, and half of those where `policy` comes closest to a limit. Without them, the
        policy would forget how to recover. Any `lost` starts make up a quarter of the closest.
        """
        system, steps, count = self.system, 2 * self.task.horizon, STEPS * BATCH
        wide = system.sample_range(rng, len(visited) * 2)
        wide = wide[least_margin(self.task, self.start, wide) > 0]
        wide = wide[np.argsort(least_margin(self.task, policy, wide))]
        closest = wide[: len(wide) // 16]
        repeated = np.repeat(lost, 1 + len(closest) // (3 * max(len(lost), 1)), axis=0)
        pools = [visited, visited, wide, np.concatenate([closest, repeated])]
        starts = [rng.choice(pool if len(pool) else visited, count // 4) for pool in pools]
        noise = rng.normal(0, NOISE, (count, steps, len(system.actions))).astype(np.float32)
        cases = jax.tree.map(lambda *values: np.array(values), *scenarios(system))
        picks = rng.integers(len(scenarios(system)), size=count)
        picks[count // 2 :], noise[count // 2 :] = 0, 0
        episodes = np.concatenate(starts), noise, take(cases, picks)
        order = rng.permutation(count).reshape(STEPS, BATCH)
        return take(episodes, slice(16 * BATCH)), take(episodes, order)

    def loss(self, weights: Mapping[str, Any], episodes: Any) -> Array:
        """The mean over steps of the objective, in its typical size, and of the walls."""
        system, act = self.system, partial(self.start.apply, weights)
        model = fused_both_ways(system.model)

        def episode(start: Array, noise: Array, params: Any) -> Array:
            def advance(state: Array, upset: Array) -> tuple[Array, Array]:
                action = system.from_unit(system.to_unit(act(state)) + upset)
                after = model(state, action, params)
                excess = system.limits(after) / system.limit_change + self.walls
                excess = jax.nn.softplus(SHARPNESS * excess) / SHARPNESS
                penalty = STIFFNESS * jnp.sum(jnp.log1p(excess**2))
                return after, self._cost(state, action, after) / self.scale + penalty

            return jax.lax.scan(advance, start, noise)[1].mean()

        return jax.vmap(episode)(*episodes).mean()

    def _propose(self, start: Mapping[str, Any], minibatches: Any, share: Array) -> Any:
        """The change that Adam makes, at a rate that rises to `share` of `RATE` and falls again."""
        adam = optax.chain(
            optax.zero_nans(),
            optax.clip(1e6),
            optax.clip_by_global_norm(0.3),
            optax.scale_by_adam(),
        )
        rates = share * RATE * np.interp(np.arange(STEPS), [-1, STEPS / 10, STEPS], [0, 1, 0])

        def update(carry: Any, inputs: Any) -> tuple[Any, None]:
            (weights, state), (episodes, rate) = carry, inputs
            step, state = adam.update(jax.grad(self.loss)(weights, episodes), state)
            return (optax.tree.add_scale(weights, -rate, step), state), None

        end = jax.lax.scan(update, (start, adam.init(start)), (minibatches, rates))[0][0]
        return optax.tree.sub(end, start)

    def _cost(self, state: Array, action: Array, after: Array) -> Array:
        task = self.task
        if task.objective:
            return task.objective(state, action, after)
        assert task.cost is not None
        return task.cost(state, action)


def least_margin(task: Task, policy: Policy, starts: np.ndarray) -> np.ndarray:
    """To any constraint, over a short nominal episode from each start."""
    values = rollout(task.system, policy, starts, min(task.steps, 2 * task.horizon)).constraints
    return -(values / task.system.limit_change[None, None, : values.shape[2]]).max(axis=(1, 2))
