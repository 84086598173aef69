"""Improve a trained policy on its task's objective, with SCPO keeping its closed-loop margins.

The loss is differentiated through the model. The constraints are only evaluated, on the plant,
so a black-box simulator serves. They hold on the episodes that are listed here; the policy's
safety elsewhere is measured afterwards, like any other's.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone import scpo, seeds
from safeclone.errors import InputError
from safeclone.policy import Policy
from safeclone.rollout import NOMINAL, Disturbance, Trajectories, rollout
from safeclone.safety.backup import scenarios
from safeclone.task import Task
from safeclone.training import probes

ROUNDS, STEPS = 12, 6
"""A round is this many steps of SCPO on a fresh sample of the policy's own states."""
EPISODES = 512
NOISE = 0.05
WALL = 0.7
"""The loss pushes back on margins under this, in units of `System.limit_change`."""
FLOOR = 0.4
"""An episode must keep this margin, or half of what it had if that is less."""
STIFFNESS = 3.0


class TuningState(NamedTuple):
    """`history` has a row for each round, and one for the start: loss, violating, episodes."""

    round: np.ndarray
    optimizer: scpo.State
    best: np.ndarray
    best_round: np.ndarray
    history: np.ndarray


class Group(NamedTuple):
    """Episodes that are run again, with the same noise, for every candidate."""

    starts: np.ndarray
    steps: int
    disturbance: Disturbance


class Finetuner:
    """Like `Trainer`, but from a policy. A round is kept if validation finds it no less safe."""

    def __init__(self, task: Task, policy: Policy, seed: int = 0, rounds: int = ROUNDS) -> None:
        if not (task.objective or task.cost) or not task.system.has_model:
            raise InputError("Fine-tuning needs a task with a cost or objective, and a JAX model.")
        if rounds < 1:
            raise InputError(f"rounds must be at least 1, not {rounds}.")
        self.task, self.system, self.start = task, task.system, policy
        self.seed, self.rounds = seed, rounds
        self.groups = self._groups(seeds.stream(seed, "finetune", "constraints"))
        margins = {name: self._margins(policy, name) for name in self.groups}
        count = len(self.system.constraint_names)
        # An episode that the policy already loses cannot be a constraint of a feasible start.
        self.floors = {
            name: np.where(
                (room[:, :count] > 0).all(axis=1, keepdims=True),
                np.minimum(room[:, :count] / 2, FLOOR),
                -np.inf,
            )
            for name, room in margins.items()
        }
        self.kept = np.isfinite(self.floors["nominal"][:, 0])
        if self.kept.mean() < 0.9:
            raise InputError(
                f"The policy violates in {1 - self.kept.mean():.0%} of nominal episodes. "
                "Fine-tuning keeps a policy safe, and cannot make it so."
            )
        self.preferred = np.minimum(margins["nominal"][self.kept, count:].min(axis=0), 2 * WALL)
        self.walls = np.concatenate([np.full(count, WALL), self.preferred + 0.1]).astype(np.float32)
        self.unit = self.system.limit_change
        costs = jax.jit(jax.vmap(self._objective))(*self.system.transitions)
        self.scale = float(np.nanmean(np.abs(costs))) or 1.0
        self.problem = scpo.Problem(
            self._loss, self._constraints, policy.weights, map=map, bank_size=16, seed=seed
        )

    def init(self) -> TuningState:
        """The state before the first round."""
        optimizer = scpo.init(self.problem, self._batch(self.start, 0))
        history = np.zeros((self.rounds + 1, 3))
        history[0] = (optimizer.loss, *self._validate(self.start))
        zero = np.zeros((), np.int32)
        return TuningState(zero, optimizer, optimizer.weights, zero, history)

    def step(self, state: TuningState) -> TuningState:
        """One round."""
        optimizer, index = state.optimizer, int(state.round) + 1
        batch = self._batch(self._policy(optimizer.weights), index)
        for _ in range(STEPS):
            optimizer, _ = scpo.step(self.problem, optimizer, batch)
        history = np.array(state.history)
        history[index] = (optimizer.loss, *self._validate(self._policy(optimizer.weights)))
        state = state._replace(
            round=np.asarray(index, np.int32), optimizer=optimizer, history=history
        )
        if history[index, 1] > history[0, 1]:
            return state
        return state._replace(best=optimizer.weights, best_round=state.round)

    def done(self, state: TuningState) -> bool:
        """Whether every round has run."""
        return int(state.round) >= self.rounds

    def policy(self, state: TuningState) -> Policy:
        """The latest policy that validation found no less safe than the first."""
        return self._policy(state.best)

    def summary(self, state: TuningState) -> dict[str, Any]:
        """Each round's figures, and which policy is kept."""
        rows = [
            {
                "round": i,
                "loss": loss,
                "validation_violating": int(k),
                "validation_episodes": int(n),
            }
            for i, (loss, k, n) in enumerate(state.history[: int(state.round) + 1].tolist())
        ]
        kept = rows[int(state.best_round)]
        which = f"The policy of round {kept['round']}" if kept["round"] else "The original policy"
        return {
            "stopped": f"The budget ended after {len(rows) - 1} rounds. {which} is kept, and "
            f"violates in {kept['validation_violating']} of {kept['validation_episodes']:,} "
            f"validation episodes; the original did in {rows[0]['validation_violating']}.",
            "notes": list(self.task.notes),
            "history": rows[1:],
            "constraint_evaluations": int(state.optimizer.evaluations),
            "failed_rechecks": int(state.optimizer.rejections),
        }

    def _policy(self, vector: np.ndarray) -> Policy:
        return self.start.with_weights(self.problem.params(vector))

    def _groups(self, rng: np.random.Generator) -> dict[str, Group]:
        task, system = self.task, self.system
        count = probes.affordable(system, EPISODES)
        steps, short = min(task.steps, 6 * task.horizon), min(task.steps, 2 * task.horizon)
        corners = {
            f"corner {index}": probes.Corner(values=values)
            for index, values in enumerate(scenarios(system)[1:5], 1)
        }
        disturbances = {"nominal": NOMINAL, "noisy": Disturbance(action_noise=NOISE), **corners}
        groups = {
            name: Group(system.sample_starts(rng, count), steps, disturbance)
            for name, disturbance in disturbances.items()
        }
        wide = Group(system.sample_range(rng, 3 * count), short, NOMINAL)
        run = rollout(system, self.start, *wide)
        room = -(run.constraints / system.limit_change[None, None, : run.constraints.shape[2]])
        return {
            **groups,
            "range": wide._replace(starts=wide.starts[room.min(axis=(1, 2)) >= WALL][: 2 * count]),
        }

    def _margins(self, policy: Policy, name: str) -> np.ndarray:
        """The least margin of each episode (rows) to each limit."""
        run = rollout(self.system, policy, *self.groups[name], seeds.stream(self.seed, "finetune"))
        values = self.system.limit_values(run.states.reshape(-1, run.states.shape[2]))
        worst = values.reshape(*run.states.shape[:2], values.shape[1]).max(axis=1)
        return np.nan_to_num(-worst / self.system.limit_change[None], nan=-1e6)

    def _constraints(self, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
        policy, values = self.start.with_weights(weights), {}
        for name, floors in self.floors.items():
            room = self._margins(policy, name)
            values[name] = (floors - room[:, : floors.shape[1]]).max(axis=0, initial=-10)
            if name == "nominal":
                values["preference"] = self.preferred - room[self.kept, floors.shape[1] :].min(
                    axis=0
                )
        return values

    def _objective(self, state: Array, action: Array, after: Array) -> Array:
        task = self.task
        if task.objective:
            return task.objective(state, action, after)
        assert task.cost is not None
        return task.cost(state, action)

    def _batch(self, policy: Policy, index: int) -> Any:
        """Starts, noise and parameters for the loss; and range states with their first actions."""
        system, rng = self.system, seeds.stream(self.seed, "finetune", index)
        count, steps = EPISODES // 2, 2 * self.task.horizon
        runs = [rollout(system, policy, *self.groups["noisy"], rng)]
        starts = np.resize(probes.visited(runs, count, rng), (count, len(system.states)))
        noise = rng.normal(0, NOISE, (count, steps, len(system.actions))).astype(np.float32)
        cases = scenarios(system)
        params = {name: np.resize([case[name] for case in cases], count) for name in system.params}
        wide = system.sample_range(rng, 4 * EPISODES)
        return (starts, noise, params), wide, system.to_unit(self.start(wide))

    def _loss(self, weights: Mapping[str, Any], batch: Any) -> Array:
        system, act = self.system, partial(self.start.apply, weights)
        episodes, wide, before = batch

        def episode(start: Array, noise: Array, params: Any) -> Array:
            def advance(state: Array, upset: Array) -> tuple[Array, Array]:
                action = system.from_unit(system.to_unit(act(state)) + upset)
                after = system.model(state, action, params)
                excess = jax.nn.softplus(10 * (system.limits(after) / self.unit + self.walls)) / 10
                penalty = STIFFNESS * jnp.sum(jnp.log1p(excess**2))
                return after, self._objective(state, action, after) / self.scale + penalty

            return jax.lax.scan(advance, start, noise)[1].mean()

        # Far from where the policy drives, the objective says nothing, so it stays as trained.
        drift = system.to_unit(jax.vmap(act)(wide)) - before
        return jax.vmap(episode)(*episodes).mean() + DRIFT * jnp.mean(drift**2)

    def _validate(self, policy: Policy) -> tuple[int, int]:
        rng = seeds.stream(self.seed, "finetune", "validation")
        runs: list[Trajectories] = probes.probe(
            self.task, policy, None, rng, 8 * EPISODES, noise=NOISE, margin=0, robust=True
        )
        return probes.violations(runs)


import os

DRIFT = float(os.environ.get("DRIFT", 1))
STIFFNESS = float(os.environ.get("STIFF", 3))
WALL = float(os.environ.get("WALL", 0.7))
