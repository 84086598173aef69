"""Search the operating range for starts from which a controller violates."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy
from pydantic import Field

from safeclone import seeds
from safeclone.evaluation.closed_loop import check_size, run_blocks
from safeclone.evaluation.measures import closest_approach, least_margins, safety_score
from safeclone.evaluation.results import Record
from safeclone.rollout import Controller
from safeclone.system import System
from safeclone.task import Task

Recoverable = Callable[[np.ndarray], np.ndarray]

_KEPT, _KEPT_UNRECOVERABLE = 3, 1
_GENERATIONS, _PARENTS = 6, 16
_LARGEST = float(np.finfo(np.float32).max)


class Finding(Record):
    """One start, and what happens from it when it is replayed alone.

    Attributes:
        origin: drawn by the operating range's sampler, or refined from such a state.
        recoverable: whether the backup could have saved it; `None` if there was none to ask.
        step, constraint, margin: of the first violation, or else of the nearest miss. The last
            two are `None` where the state stops being finite.
        episode: the replay's `Trajectories`. It is not part of the JSON.
    """

    start: dict[str, float]
    origin: Literal["sampled", "refined"]
    recoverable: bool | None
    step: int
    constraint: str | None
    margin: float | None
    episode: Any = Field(default=None, exclude=True, repr=False)

    @property
    def violates(self) -> bool:
        return self.margin is None or self.margin < 0

    @property
    def blames_policy(self) -> bool:
        """Whether it violates, and the backup's own failure does not excuse that."""
        return self.violates and self.recoverable is not False

    @property
    def verdict(self) -> str:
        if not self.violates:
            return "no violation"
        if self.recoverable is None:
            return "the policy failed; no backup was asked"
        return "the policy failed" if self.recoverable else "the backup could not recover either"

    def save(self, path: str | PathLike[str]) -> None:
        """Write a start file, with the nine digits that give back each float32 exactly."""
        with open(path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(map(_inert, self.start))
            writer.writerow(f"{value:.9g}" for value in self.start.values())


class Search(Record):
    """What a search found.

    Attributes:
        sampled: starts drawn from the operating range, less the `unsafe_starts` among them.
        violating: how many of the sampled starts lead to a violation.
        policy_failures: how many of those the backup could have saved, if there was one to ask.
        refined: further starts that were tried near the worst ones. They count toward no rate.
        counterexamples: the policy's own failures first, and within those the worst first.
        closest: the nearest miss, if the policy has no failure of its own.
    """

    steps: int
    sampled: int
    unsafe_starts: int
    violating: int
    policy_failures: int | None
    refined: int
    counterexamples: tuple[Finding, ...]
    closest: Finding | None

    @property
    def policy_failed(self) -> bool:
        """Whether there is a counterexample that the backup's own failure does not excuse."""
        return any(found.blames_policy for found in self.counterexamples)

    def save(self, folder: str | PathLike[str]) -> list[Path]:
        """Write the counterexamples as `start_1.csv`, ..., in place of an earlier search's."""
        paths = [Path(folder, f"start_{i + 1}.csv") for i in range(_KEPT + _KEPT_UNRECOVERABLE)]
        for stale in paths[len(self.counterexamples) :]:
            stale.unlink(missing_ok=True)
        for found, path in zip(self.counterexamples, paths, strict=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            found.save(path)
        return paths[: len(self.counterexamples)]


def search(
    task: Task,
    controller: Controller,
    recoverable: Recoverable | None = None,
    *,
    starts: int = 4096,
    steps: int | None = None,
) -> Search:
    """Try `starts` states of the operating range; if the policy fails from none, refine the worst.

    `recoverable(states)` says from which states a backup stays safe. Failures from those are
    the policy's own, and are what the search is after.
    """
    system, steps = task.system, task.steps if steps is None else steps
    check_size(starts, steps)
    rng = seeds.stream("evaluation", "search")
    drawn = system.sample_range(rng, starts)
    pool = _Pool(system, controller, recoverable, steps)
    pool.add(drawn)
    sampled, violating, own = len(pool.states), pool.failures().size, pool.failures(True).size

    if sampled > 1 and not own:
        cloud = _Cloud(drawn)
        for generation in range(_GENERATIONS):
            parents = pool.states[pool.nearest_misses(_PARENTS)]
            if pool.failures(True).size or not len(parents):
                break
            pool.add(cloud.near(parents, 0.2 * 0.7**generation, max(starts // 8, 1), rng))

    def replayed(indices: np.ndarray) -> list[Finding]:
        return [pool.replay(i, "sampled" if i < sampled else "refined") for i in indices]

    failures = pool.failures(True)[:_KEPT]
    found = replayed(failures) + replayed(pool.failures(False)[:_KEPT_UNRECOVERABLE])
    misses = [] if failures.size else replayed(pool.nearest_misses(1))
    return Search(
        steps=steps,
        sampled=sampled,
        unsafe_starts=starts - sampled,
        violating=violating,
        policy_failures=None if recoverable is None else own,
        refined=len(pool.states) - sampled,
        counterexamples=tuple(each for each in found + misses if each.violates),
        closest=next((each for each in misses if not each.violates), None),
    )


@dataclass
class _Pool:
    """Every start that has been tried."""

    system: System
    controller: Controller
    recoverable: Recoverable | None
    steps: int

    def __post_init__(self) -> None:
        self.states = np.empty((0, len(self.system.states)), np.float32)
        self.scores, self.shares = np.empty(0), np.empty(0)
        self.excused = np.empty(0, bool)

    def add(self, states: np.ndarray) -> None:
        initial = -self.system.constraint_values(states).astype(np.float64)
        safe = (initial >= 0).all(axis=1) & np.isfinite(states).all(axis=1)
        states, initial = states[safe], initial[safe]
        if not len(states):
            return
        blocks = run_blocks(self.system, self.controller, states, self.steps)
        margins = np.concatenate([least_margins(block) for block in blocks])
        scores = safety_score(self.system, margins)
        # The share of its first margin that an episode keeps: starting near a wall is no miss.
        roomy = (initial > 0) & np.isfinite(initial)
        shares = np.divide(margins, initial, out=np.ones_like(initial), where=roomy).min(axis=1)
        excused = np.zeros(len(states), bool)
        if self.recoverable is not None and (scores < 0).any():
            excused[scores < 0] = ~np.asarray(self.recoverable(states[scores < 0]), bool)
        self.states = np.concatenate([self.states, states])
        self.scores = np.concatenate([self.scores, scores])
        self.shares = np.concatenate([self.shares, shares])
        self.excused = np.concatenate([self.excused, excused])

    def failures(self, own: bool | None = None) -> np.ndarray:
        """Indices of violating starts, worst first: the policy's own, the others, or all."""
        order = np.argsort(self.scores, kind="stable")
        wanted = self.scores < 0
        return order[(wanted if own is None else wanted & (self.excused != own))[order]]

    def nearest_misses(self, count: int) -> np.ndarray:
        order = np.argsort(self.shares, kind="stable")
        return order[self.scores[order] >= 0][:count]

    def replay(self, index: int, origin: Literal["sampled", "refined"]) -> Finding:
        """Run one start alone, as a user would: rounding can depend on the batch."""
        start = self.states[[index]]
        (episode,) = run_blocks(self.system, self.controller, start, self.steps)
        step, constraint = closest_approach(self.system, episode)
        # A constraint may be minus infinity where it does not apply, which JSON cannot hold.
        margin = min(-float(episode.constraints[0, step, constraint]), _LARGEST)
        asked = self.recoverable is not None and self.scores[index] < 0
        return Finding(
            start={s.name: float(x) for s, x in zip(self.system.states, start[0], strict=True)},
            origin=origin,
            recoverable=not self.excused[index] if asked else None,
            step=step,
            constraint=self.system.constraint_names[constraint] if np.isfinite(margin) else None,
            margin=margin if np.isfinite(margin) else None,
            episode=episode,
        )


class _Cloud:
    """The operating range, as far as its samples show it.

    A state belongs if it is in their bounding box, and no further from the nearest of them than
    most of them are from one another. Signals that take only a few values are never changed.
    """

    def __init__(self, samples: np.ndarray) -> None:
        samples = samples[np.isfinite(samples).all(axis=1)]
        self.low, self.high = samples.min(axis=0), samples.max(axis=0)
        self.width = np.where(self.high > self.low, self.high - self.low, 1)
        self.free = np.array([len(np.unique(column)) > 16 for column in samples.T])
        self.tree = scipy.spatial.KDTree(samples / self.width)
        self.reach = np.percentile(self.tree.query(self.tree.data[:512], k=2)[0][:, 1], 90)

    def near(
        self, parents: np.ndarray, spread: float, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Up to `count` states of the range, around the parents."""
        moves = rng.normal(0, spread, (4 * count, len(self.width))) * self.width * self.free
        states = (rng.choice(parents, len(moves)) + moves).clip(self.low, self.high)
        distance, _ = self.tree.query(states / self.width, distance_upper_bound=self.reach)
        return states[np.isfinite(distance) & moves.any(axis=1)][:count].astype(np.float32)


def _inert(name: str) -> str:
    """A header cell that is no formula or number. `read_table` ignores the underscores."""
    return re.sub(r"""(^|[,;|])(?=[ "']*[-=+@%/.\d])""", r"\1_", " ".join(name.split()))
