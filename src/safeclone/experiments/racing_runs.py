"""The runs behind the racing experiments: the paper's recipe, on our car, expert and filter."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from safeclone import seeds, tasks
from safeclone.evaluation.statistics import interval
from safeclone.experiments.base import Study
from safeclone.machine import cores
from safeclone.rollout import Controller, Trajectories, rollout
from safeclone.safety import learn_backup
from safeclone.task import Task
from safeclone.training import Settings, Trainer

SOFT_EXPERT = {"stiffness": 0.34, "tolerance": np.inf}
QUICK = {"rounds": 2, "epochs": 2, "iterations": 128, "extra_rounds": 0, "validation_episodes": 0}
QUICK |= {"candidates": 8, "episodes": 16, "mining_episodes": 32, "new_safety_states": 64}
ILLUSTRATED = 40


class Row(NamedTuple):
    """One method's results over its seeds.

    Attributes:
        counts: each seed's violating episodes.
        laps: each seed's mean lap time.
        over_epochs: the share of episodes that violate after each round, over all seeds.
        panel: the episodes from the illustration starts, of all seeds.
        weight, loss: λ and the imitation loss at the end, as means over seeds.
    """

    counts: np.ndarray
    episodes: int
    laps: np.ndarray
    over_epochs: np.ndarray
    panel: Trajectories
    weight: float
    loss: float

    @property
    def violating(self) -> int:
        return int(self.counts.sum())

    @property
    def rate(self) -> float:
        return self.violating / self.episodes

    @property
    def lap(self) -> float:
        finished = self.laps[np.isfinite(self.laps)]
        return float(finished.mean()) if len(finished) else np.nan

    @property
    def safety(self) -> str:
        low, high = interval(self.violating, self.episodes)
        return f"{self.violating}/{self.episodes} ({low:.1%} to {high:.1%})"

    @property
    def by_seed(self) -> str:
        return ", ".join(map(str, self.counts))

    @property
    def pace(self) -> str:
        return f"{self.lap:.3f} ± {self.laps.std(ddof=1 if len(self.laps) > 1 else 0):.3f}"

    def safer_than(self, other: "Row") -> bool:
        """Whether it violates less, by a one-sided rank test over the seeds at 5%.

        A policy's episodes all settle on one line, and so tend to fail together.
        """
        return bool(mannwhitneyu(self.counts, other.counts, alternative="less").pvalue <= 0.05)

    def figures(self) -> dict[str, Any]:
        """What `results.json` keeps."""
        return {name: value for name, value in self._asdict().items() if name != "panel"}


class Bench:
    """Trains and judges policies. All share one expert, one backup and the same starts."""

    def __init__(self, study: Study) -> None:
        self.study, self.racing = study, tasks.load("racing")
        study.choose("car and track", "the benchmark's", "From the first author's earlier code.")
        self.soft = replace(self.racing.expert, **SOFT_EXPERT)
        study.choose(
            "expert",
            {name: str(value) for name, value in SOFT_EXPERT.items()},
            "Our MPCC with soft limits and no label dropped. It was set, on other starts, to "
            "leave the track about as often as the paper's: 5 episodes in 40.",
        )
        self.budget = QUICK if study.quick else {"validation_episodes": 0}
        self.paper = Settings(recipe="paper", **self.budget)  # type: ignore[arg-type]
        study.choose(
            "training",
            self.paper.model_dump(),
            "The paper gives 300 epochs, 57 candidates and λ. The rest is ours: the network, Adam, "
            "64 labels and 24 minibatches an epoch, and a learned backup.",
        )
        self.episodes = study.choose(
            "starts a seed", 120, "As in the paper; each seed has its own."
        )

    @cached_property
    def task(self) -> Task:
        """The task with the soft expert, and with a backup that is learned once."""
        backup = learn_backup(self.racing, steps=200 if self.study.quick else 1500)
        return replace(self.racing, expert=self.soft, backup=backup)

    def drive(self, controller: Controller, count: int, *stream: int | str) -> Trajectories:
        """Nominal episodes from starts that no training sees."""
        system = self.racing.system
        starts = system.sample_starts(seeds.stream("evaluation", *stream), count)
        return rollout(system, controller, starts, self.racing.steps)

    def judged(self, episodes: Trajectories) -> tuple[int, float]:
        """How many episodes violate, and the mean lap of the others."""
        laps = self.racing.metrics["lap_time"].measure(episodes[~episodes.violating])
        laps = laps[np.isfinite(laps)]
        return int(episodes.violating.sum()), float(laps.mean()) if len(laps) else np.nan

    def rows(self, methods: Mapping[str, tuple[Mapping[str, Any], int]]) -> dict[str, Row]:
        """A row for each name, given its settings and its number of seeds."""
        jobs = [
            (name, changes, seed)
            for name, (changes, count) in methods.items()
            for seed in range(1 if self.study.quick else count)
        ]
        task = self.task

        def cached(name: str, changes: Mapping[str, Any], seed: int) -> dict[str, Any]:
            return self.study.cached(f"{name}, seed {seed}", lambda: self._run(task, changes, seed))

        # The first run compiles what the others share.
        runs, threads = [cached(*jobs[0])], ThreadPoolExecutor(cores())
        try:
            runs += threads.map(lambda job: cached(*job), jobs[1:])
        finally:
            threads.shutdown(cancel_futures=True)
        return {
            name: self._row([run for run, job in zip(runs, jobs, strict=True) if job[0] == name])
            for name in methods
        }

    def _run(self, task: Task, changes: Mapping[str, Any], seed: int) -> dict[str, Any]:
        given = {"recipe": "paper", **self.budget, **changes, "seed": seed}
        if self.study.quick:
            given["hidden"] = (16,)
        if given["recipe"] == "default" and not self.study.quick:
            given = {**changes, "seed": seed}
        trainer = Trainer(task, Settings(**given))
        state, curve = trainer.init(), []
        while not trainer.done(state):
            state = trainer.step(state)
            if state.round % 2 == 0:
                watched = self.drive(trainer.policy(state), self.episodes, "epochs", seed)
                curve.append(watched.violating.mean())
        policy = trainer.policy(state)
        violating, lap = self.judged(self.drive(policy, self.episodes, "table", seed))
        return {
            "violating": violating,
            "lap": np.array([lap]),
            "over_epochs": np.array(curve),
            "panel": vars(self.drive(policy, ILLUSTRATED, "panels")),
            "weight": trainer.settings.safety_weight + float(state.method.multiplier),
            "loss": float(state.records[-1].loss),
        }

    def _row(self, runs: Sequence[dict[str, Any]]) -> Row:
        shortest = min(len(run["over_epochs"]) for run in runs)
        panel = {
            key: np.concatenate([run["panel"][key] for run in runs]) for key in runs[0]["panel"]
        }
        return Row(
            np.array([run["violating"] for run in runs]),
            self.episodes * len(runs),
            np.concatenate([run["lap"] for run in runs]),
            np.mean([run["over_epochs"][:shortest] for run in runs], axis=0),
            Trajectories(**panel),
            *(float(np.mean([run[key] for run in runs])) for key in ("weight", "loss")),
        )
