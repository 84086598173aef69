"""The training loop as a pure `init` and `step` pair. A step is one round."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import ceil
from typing import Any

import jax
import numpy as np

from safeclone import experts, seeds
from safeclone.batching import together
from safeclone.errors import InputError, RunError
from safeclone.experts.base import Expert
from safeclone.network import Weights, network_of
from safeclone.policy import Policy
from safeclone.rollout import Controller, rollout
from safeclone.safety import PredictiveFilter, SafeSets, UserProjection
from safeclone.safety.backup import as_backup, initial_weights, lesson
from safeclone.task import Task
from safeclone.training import checks, dagger, fitting, mining, probes
from safeclone.training.anchor import Anchor, Coverage
from safeclone.training.settings import MAX_SETS, Settings
from safeclone.training.state import Buffer, Record, TrainState
from safeclone.training.summary import summarise

FINAL_RATE = 0.02
"""The learning rate decays along a cosine to this share of its peak."""
EARLY = 0.75
"""Gradient steps use one core, so this share of a round's go on while it collects its labels.

That is from the third round on, when there are labels and safety states to learn from already.
"""
VALIDATION_NOISE, MINING_NOISE = 0.05, 0.1


class Trainer:
    """Trains a policy for `task`. The constructor checks the task and learns what it lacks.

    Args:
        data: a log, as `(states, actions)`. With one, the task's expert is not used unless
            `settings.log_only` is false.
        meanwhile: other work for this thread, to be done while the backup learns.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings | None = None,
        data: tuple[np.ndarray, np.ndarray] | None = None,
        meanwhile: Callable[[], object] = tuple,
    ) -> None:
        self.task, self.system = task, task.system
        checks.check_task(task)
        self.settings = settings = (settings or Settings()).sized(task.steps)
        self.network = network_of(self.system)
        self._weights = self.network.init(seeds.stream(settings.seed, "weights"), settings.hidden)
        self.expert = None if data and settings.log_only else experts.resolve(task)
        if self.expert is None and data is None:
            raise InputError("The task needs an expert or a cost, or training needs a log (data).")
        if settings.method != "cloning" and not (task.project or self.system.has_model):
            raise InputError("A black-box system needs a JAX `model`, or its task a `project`.")
        self._log = data and (data[0], self.system.to_unit(data[1]).astype(np.float32))
        self.logged = len(data[0]) if data else 0
        self.coverage = Coverage(self.system, data[0]) if data else None

        self._backup, learn = self._backup_lesson()
        sets = self._sets(self._backup)
        self.problem = fitting.problem_for(sets and sets.projection, settings.reach)
        self.method = fitting.build_method(settings, self.problem)

        def prepare() -> tuple[Policy, Expert | None]:
            policy, teacher = untrained(task, settings.hidden), self._teacher()
            self._rehearse(policy)
            meanwhile()
            return policy, teacher

        # The backup learns on one core, while the interpreter traces the rest on another.
        (self._policy, self.teacher), self._backup = together(
            [prepare, learn], threads=not self.system.black_box
        )
        sets = self._sets(self._backup)
        self.recovered = sets and checks.check_recovery(task, sets)

    def init(self) -> TrainState:
        """The state before the first round."""
        settings, sets = self.settings, self._sets(self._backup)
        states = self.system.sample_starts(seeds.stream("checks"), 1)
        inputs, labels = self.network.inputs(states), self._outputs(self._weights, states)
        built = sets.build(states, labels)[0] if sets and settings.corrects else ()
        room = settings.safe_sets + self.logged * self._guards_labels
        if room > 2 * MAX_SETS:
            raise InputError(f'safety_states = "labelled" takes logs of at most {MAX_SETS:,} rows.')
        return TrainState(
            round=np.zeros((), np.int32),
            method=self.method.init(self._weights),
            labelled=Buffer.empty((inputs, labels), self.logged + settings.labels),
            guarded=Buffer.empty((inputs, built), room),
            backup=self._backup,
            best=self._weights,
            best_round=np.zeros((), np.int32),
            history=np.zeros((settings.most_rounds, len(Record._fields)), np.float32),
        )

    def step(self, state: TrainState) -> TrainState:
        """One round: collect labels, find safety states, take gradient steps, and validate."""
        settings, index, sets = self.settings, int(state.round), self._sets(state.backup)
        rng, tally = seeds.stream(settings.seed, "round", index), Counter[str]()
        before, losses = int(state.labelled.size), []

        def policy(states: np.ndarray) -> np.ndarray:
            """With the latest weights, which change from epoch to epoch."""
            return self.network.actions(state.method.params, states)

        def learned(state: TrainState, rates: np.ndarray) -> TrainState:
            if not len(rates):
                return state
            method, more = fitting.fit(self.method, state, rates, settings, self.logged, rng)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((method, more))):
                raise RunError(
                    f"Training diverged in round {index + 1}: the loss or the weights are not "
                    "finite. Lower learning_rate or safety_weight."
                )
            losses.extend(more)
            return state._replace(method=method)

        if self._log and not index:
            state = self._store(state, sets, *self._log, tally)
        pieces = self._demonstrations(policy, state.method.params, sets, index)
        collect = partial(next, pieces, dagger.nothing(self.system))
        overlaps = 1 < index < settings.rounds and settings.epochs == 1
        early = int(EARLY * settings.iterations) if overlaps else 0
        for epoch, rates in enumerate(np.split(self._rates(index), settings.epochs)):
            (states, labels, failed), state = together(
                [collect, partial(learned, state, rates[:early])]
            )
            tally["failed_labels"] += failed
            new = ~self.coverage(states) if self.coverage and not self.expert else slice(None)
            state = self._store(state, sets, states[new], labels[new], tally)
            if not state.labelled.size:
                raise RunError("The expert gave no usable label in the first round.")
            # The untrained network is unsafe everywhere, which says nothing about where to look.
            if sets and settings.corrects and not self._guards_labels and index and not epoch:
                state = self._guard(state, sets, states, rng, tally)
            state = learned(state, rates[early:])

        record = Record(
            float(np.sum(losses) / settings.iterations),
            float(np.mean(self.distances(state) > 0)),
            *self._validate(state.method.params, sets, final=index + 1 >= settings.rounds),
            labels=int(state.labelled.size) - before,
            **tally,
        )
        return self._recorded(state, record)

    def done(self, state: TrainState) -> bool:
        """Whether the schedule has ended, and validation finds no failure or no round is left."""
        last = (state.records or [Record()])[-1]
        failing = last.validation_violating / max(last.validation_episodes, 1)
        return int(state.round) >= self.settings.budget(failing)

    def policy(self, state: TrainState) -> Policy:
        """The best policy so far."""
        return self._policy.with_weights(state.best)

    def filter(self, state: TrainState) -> SafeSets | None:
        """What training knows of safety; None for a black box with no model and no projection."""
        return self._sets(state.backup)

    def distances(self, state: TrainState) -> np.ndarray:
        """From the latest policy's action to the safe set, at each safety state; [0] if none."""
        if not state.guarded.size:
            return np.zeros(1)
        return fitting.corrections(self.problem, state.method.params, state.guarded.filled)

    def summary(self, state: TrainState) -> dict[str, Any]:
        """Each round's figures; and at the end, why training stopped, notes and diagnostics."""
        return summarise(self, state)

    @property
    def _guards_labels(self) -> bool:
        return self.settings.corrects and self.settings.safety_states == "labelled"

    def _backup_lesson(self) -> tuple[Weights, Callable[[], Weights]]:
        """The backup's first weights, and a call that gives the learned ones."""
        task, settings = self.task, self.settings
        if task.backup or task.project or not self.system.has_model:
            return [], list
        seed = settings.seed
        return initial_weights(task, seed), lesson(task, seed, settings.backup_steps)

    def _rehearse(self, policy: Policy) -> None:
        """Compile what a round needs by a step of each kind, whose results are thrown away."""
        state, rng = self.init(), seeds.stream("checks")
        state = state._replace(labelled=state.labelled._replace(size=np.ones((), np.int32)))
        fitting.fit(self.method, state, np.zeros(1), self.settings, 0, rng)
        if not self.system.black_box:
            rollout(self.system, policy, self.system.sample_starts(rng, 1), 1)

    def _teacher(self) -> Expert | None:
        if self.expert:
            checks.check_expert(self.system, self.expert, dagger.batch_of(self.expert, 64))
        elif self._log and (self.system.has_model or self.task.backup):
            return Anchor(self.task, *self._log, self.settings.seed, 2 * self.settings.backup_steps)
        return self.expert

    def _sets(self, weights: Weights) -> SafeSets | None:
        task, settings = self.task, self.settings
        if task.project:
            return UserProjection(task)
        if not self.system.has_model:
            return None
        backup = task.backup or as_backup(task, weights)
        return PredictiveFilter(task, backup, settings.margin, settings.candidates, settings.robust)

    def _outputs(self, weights: Weights, states: np.ndarray) -> np.ndarray:
        return self.system.to_unit(self.network.actions(weights, states)).clip(-1, 1)

    def _rates(self, index: int) -> np.ndarray:
        settings = self.settings
        within = np.arange(settings.iterations) / settings.iterations
        progress = (
            (index + within) / settings.rounds if index < settings.rounds else 0.85 + 0.15 * within
        )
        decay = FINAL_RATE + (1 - FINAL_RATE) * (1 + np.cos(np.pi * progress)) / 2
        return settings.learning_rate * decay

    def _demonstrations(
        self, policy: Controller, weights: Weights, sets: SafeSets | None, index: int
    ) -> Iterator[dagger.Demonstrations]:
        settings = self.settings
        if self.teacher and index < settings.rounds:
            rng = seeds.stream(settings.seed, "dagger", index)
            driver = self._policy.with_weights(weights) if index else None
            starts = dagger.starts(self.task, driver, sets, settings, rng)
            share = settings.expert_share**index
            yield from dagger.demonstrate(
                self.system, self.teacher, policy, starts, settings, share, rng
            )

    def _store(
        self,
        state: TrainState,
        sets: SafeSets | None,
        states: np.ndarray,
        labels: np.ndarray,
        tally: Counter[str],
    ) -> TrainState:
        if not len(states):
            return state
        inputs = self.network.inputs(states)
        if sets and self.settings.filters_labels:
            safe = sets.corrected(states, labels)
            tally["corrected_labels"] += int((safe != labels).any(axis=1).sum())
            labels = safe
        if sets and self._guards_labels:
            built, _ = sets.build(states, labels)
            state = state._replace(guarded=state.guarded.added((inputs, built)))
        return state._replace(labelled=state.labelled.added((inputs, labels)))

    def _guard(
        self,
        state: TrainState,
        sets: SafeSets,
        labelled: np.ndarray,
        rng: np.random.Generator,
        tally: Counter[str],
    ) -> TrainState:
        settings, weights, runs = self.settings, state.method.params, []
        if settings.safety_states == "mined":
            # Failures grow rare as the schedule ends, so more episodes look for them.
            episodes = settings.mining_episodes * (2 if state.round >= settings.rounds - 2 else 1)
            policy = self._policy.with_weights(weights)
            runs = probes.probe(
                self.task, policy, sets, rng, episodes, MINING_NOISE, 0, settings.robust
            )
            tally["mining_violating"] = probes.violations(runs)[0]
        outputs, count = partial(self._outputs, weights), settings.new_safety_states
        states, built = mining.safety_states(self.task, sets, outputs, labelled, runs, count, rng)
        return state._replace(guarded=state.guarded.added((self.network.inputs(states), built)))

    def _validate(self, weights: Weights, sets: SafeSets | None, final: bool) -> tuple[int, int]:
        settings = self.settings
        # Only policies from the end of the schedule compete, so earlier ones get a glance.
        episodes = ceil(settings.validation_episodes * (4 if final else 0.25))
        if not episodes:
            return 0, 0
        rng = seeds.stream(settings.seed, "validation")
        runs = probes.probe(
            self.task,
            self._policy.with_weights(weights),
            sets,
            rng,
            episodes,
            VALIDATION_NOISE,
            settings.margin,
            settings.robust,
        )
        return probes.violations(runs)

    def _recorded(self, state: TrainState, record: Record) -> TrainState:
        """Close the round. A policy from before the end of the schedule never beats a finished
        one: it may be safe only because it has not yet learned the task.
        """
        index, history = int(state.round), np.array(state.history)
        history[index] = record
        rival = state.records[int(state.best_round) - 1] if index else None
        state = state._replace(round=np.asarray(index + 1, np.int32), history=history)
        if (
            rival is None
            or index + 1 == self.settings.rounds
            or record.validation_violating <= rival.validation_violating
        ):
            return state._replace(best=state.method.params, best_round=state.round)
        return state


@lru_cache(maxsize=8)
def untrained(task: Task, hidden: tuple[int, ...]) -> Policy:
    """A policy to put weights in. Runs that share it share their compiled closed loop."""
    system, network = task.system, network_of(task.system)
    return Policy.trace(
        network.act,
        network.init(seeds.stream("shapes"), hidden),
        states=system.states,
        actions=system.actions,
        low=system.low,
        high=system.high,
        name=task.name,
        converters=task.converters,
    )
