"""Improve a trained policy on its task's objective, with SCPO keeping its closed-loop margins.

The loss is differentiated through the model. The constraints are only evaluated, on the plant,
so a black-box simulator serves. They hold on the episodes that are listed here; the policy's
safety elsewhere is measured afterwards, like any other's.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from safeclone import scpo, seeds
from safeclone.errors import InputError
from safeclone.policy import Policy
from safeclone.rollout import NOMINAL, Disturbance, rollout
from safeclone.safety.backup import scenarios
from safeclone.task import Task
from safeclone.training import probes
from safeclone.training.objective import NOISE, WALL, Objective, least_margin

ROUNDS = 12
"""A round is one step of SCPO, which projects the change that many steps of Adam propose."""
ATTEMPTS = 3
EPISODES = 512
FLOOR = 0.1
"""An episode must keep this margin, or half of what it had if that is less."""
_HANDED_OVER = optax.GradientTransformation(
    lambda weights: jax.tree.map(jnp.zeros_like, weights), lambda _, step, __=None: (step, step)
)
"""An optimiser whose step is its state, so that each round can put its proposal there."""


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
        self.objective = Objective(task, policy, self.preferred)
        self.problem = scpo.Problem(
            self.objective.loss,
            self._constraints,
            policy.weights,
            map=map,
            proposal=_HANDED_OVER,
            bank_size=8,
            seed=seed,
        )

    def init(self) -> TuningState:
        """The state before the first round."""
        optimizer = scpo.init(
            self.problem, self._sampler(self.start, 0)(self.groups["range"].starts[:0])[0]
        )
        history = np.zeros((self.rounds + 1, 3))
        history[0] = (optimizer.loss, *self._validate(self.start))
        zero = np.zeros((), np.int32)
        return TuningState(zero, optimizer, optimizer.weights, zero, history)

    def step(self, state: TuningState) -> TuningState:
        """One round."""
        optimizer, index = state.optimizer, int(state.round) + 1
        policy = self._policy(optimizer.weights)
        batch, change = self._proposal(policy, index)
        handed = jax.tree.unflatten(jax.tree.structure(optimizer.proposal), jax.tree.leaves(change))
        # A least margin has kinks, so the curvature seen in one direction says little of the next.
        optimizer = optimizer._replace(proposal=handed, curvature=0 * optimizer.curvature)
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
        wide = system.sample_range(rng, 3 * count)
        wide = wide[least_margin(task, self.start, wide) >= WALL][: 2 * count]
        return {**groups, "range": Group(wide, short, NOMINAL)}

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

    def _proposal(self, policy: Policy, index: int) -> tuple[Any, Any]:
        """A batch to judge steps by, and a change of the weights.

        A recovery that a change loses is a cliff, which no projection can see from afar. So the
        change is made again, with the starts of those episodes in its minibatches.
        """
        starts, floors = self.groups["range"].starts, self.floors["range"]
        sample, lost = self._sampler(policy, index), np.zeros(len(starts), bool)
        for _ in range(ATTEMPTS):
            batch, minibatches = sample(starts[lost])
            share = 1 - (index - 1) / self.rounds
            change = self.objective.propose(policy.weights, minibatches, share)
            room = self._margins(
                policy.with_weights(optax.tree.add(policy.weights, change)), "range"
            )
            failing = (room[:, : floors.shape[1]] < floors).any(axis=1)
            if not (failing & ~lost).any():
                break
            lost |= failing
        return batch, change

    def _sampler(self, policy: Policy, index: int) -> Callable[[np.ndarray], tuple[Any, Any]]:
        """From lost starts to a round's batches. Every attempt shares the simulation and draws."""
        rng = seeds.stream(self.seed, "finetune", index)
        run = rollout(self.system, policy, *self.groups["noisy"], rng)
        visited = probes.visited([run], 8 * EPISODES, rng)
        # Speed is bought with reserve, and the fixed episodes are too few to show a rare failure.
        runs = probes.probe(self.task, policy, None, rng, 8 * EPISODES, NOISE, 0, robust=True)
        if len(failing := probes.before_failures(runs, 2 * self.task.horizon)):
            visited = np.concatenate([visited, rng.choice(failing, len(visited) // 4)])
        return lambda lost: self.objective.sample(policy, visited, lost, deepcopy(rng))

    def _validate(self, policy: Policy) -> tuple[int, int]:
        rng = seeds.stream(self.seed, "finetune", "validation")
        runs = probes.probe(self.task, policy, None, rng, 16 * EPISODES, NOISE, 0, robust=True)
        return probes.violations(runs)
