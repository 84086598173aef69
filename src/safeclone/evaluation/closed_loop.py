"""Run a controller on a bank, a block of episodes at a time, and count what happens."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from safeclone import seeds
from safeclone.errors import InputError, unknown
from safeclone.evaluation.bank import banks, draw_starts, is_fixed
from safeclone.evaluation.measures import least_margins, safety_score, task_metrics
from safeclone.evaluation.results import PERCENTILES, Evaluation, Margin, Measure
from safeclone.experts.base import Expert
from safeclone.rollout import NOMINAL, Controller, Disturbance, Trajectories, rollout
from safeclone.system import System
from safeclone.task import Bank, Metric, Task

MAX_EPISODES = 1_000_000
MAX_STEPS = 100_000
MAX_TOTAL_STEPS = 1_000_000_000

_BLOCK_EPISODES = 2048
_BLOCK_VALUES = 2**24
_KEPT_MARGINS = 2**22
_KEPT_WORST, _KEPT_TYPICAL = 12, 24


def evaluate(
    task: Task,
    controller: Controller | Expert,
    bank: str | Bank | ArrayLike = "nominal",
    *,
    episodes: int | None = None,
    steps: int | None = None,
) -> Evaluation:
    """Drive the plant with `controller` from starts that no training has seen.

    Args:
        bank: the name of one of `banks(task)`, a `Bank`, or an array of starts.
        episodes: by default the bank's. A fixed bank never gives more than it holds.
        steps: the length of an episode; by default the bank's, or else the task's.
    """
    name, bank = _resolve(task, bank)
    steps = episode_length(task, bank) if steps is None else steps
    whole = episodes is None and is_fixed(bank)
    asked = bank_size(bank) if episodes is None else episodes
    _check_size(asked, steps)
    starts = draw_starts(task.system, bank, asked)

    tally = _Tally(task, len(starts))
    for block in run_blocks(task.system, controller, starts, steps, bank.disturbance):
        tally.add(block)

    unsafe, warnings = _unsafe_starts(task.system, starts)
    if len(starts) < asked and not whole:
        warnings.append(
            f"The bank holds {len(starts):,} starts, so that many episodes ran and not {asked:,}."
        )
    if is_fixed(bank) and not (bank.disturbance.action_noise or bank.disturbance.sensor_noise):
        distinct = len(np.unique(starts, axis=0))
        if distinct < len(starts):
            warnings.append(
                f"Only {distinct:,} of the {len(starts):,} starts differ. The bound holds only if "
                "they were drawn independently."
            )
    return Evaluation(
        bank=name,
        description=bank.description,
        disturbance=bank.disturbance,
        episodes=len(starts),
        steps=steps,
        violating=tally.violating,
        not_finite=tally.not_finite,
        unsafe_starts=unsafe,
        starts_digest=hashlib.sha256(starts.tobytes()).hexdigest()[:16],
        measures=tally.measures(),
        margins=tally.margins(),
        warnings=tuple(warnings),
        worst=tally.worst,
        typical=tally.typical,
        least_margins=np.concatenate(tally.kept_margins),
    )


def episode_length(task: Task, bank: Bank) -> int:
    """The steps in each of the bank's episodes."""
    return task.steps if bank.steps is None else bank.steps


def bank_size(bank: Bank) -> int:
    """The episodes that the bank runs unless told otherwise."""
    return max(len(np.atleast_2d(bank.starts)), 1) if is_fixed(bank) else bank.episodes  # type: ignore[arg-type]


def run_blocks(
    system: System,
    controller: Controller | Expert,
    starts: np.ndarray,
    steps: int,
    disturbance: Disturbance = NOMINAL,
) -> Iterator[Trajectories]:
    """`rollout` in pieces that fit in memory. An expert begins each piece afresh."""
    width = len(system.states) + len(system.actions) + len(system.constraint_names)
    size = int(np.clip(_BLOCK_VALUES // ((steps + 1) * width), 1, _BLOCK_EPISODES))
    for at in range(0, len(starts), size):
        part = starts[at : at + size]
        act = (
            controller.controller(system, len(part))
            if isinstance(controller, Expert)
            else controller
        )
        rng = seeds.stream("evaluation", "noise", at)
        yield rollout(system, _checked(system, act), part, steps, disturbance, rng)


def _checked(system: System, controller: Controller) -> Controller:
    """Without this, NumPy would broadcast one action to every episode."""

    def act(states: np.ndarray) -> np.ndarray:
        actions = np.asarray(controller(states))
        if actions.shape != (expected := (len(states), len(system.actions))):
            raise InputError(
                f"A controller maps a batch of states to a batch of actions. For shape "
                f"{states.shape} it must give {expected}, but gave {actions.shape}."
            )
        return actions

    return act


def _resolve(task: Task, bank: str | Bank | ArrayLike) -> tuple[str, Bank]:
    if not isinstance(bank, str):
        return "custom", bank if isinstance(bank, Bank) else Bank(np.asarray(bank))
    known = banks(task)
    if bank not in known:
        raise unknown("bank", bank, known)
    return bank, known[bank]


def _check_size(episodes: int, steps: int) -> None:
    for name, value, limit in (("episodes", episodes, MAX_EPISODES), ("steps", steps, MAX_STEPS)):
        if not (isinstance(value, int | np.integer) and 1 <= value <= limit):
            raise InputError(f"{name} must be a whole number from 1 to {limit:,}, not {value}.")
    if episodes * steps > MAX_TOTAL_STEPS:
        raise InputError(
            f"{episodes:,} episodes of {steps:,} steps are over the limit of "
            f"{MAX_TOTAL_STEPS:,} steps in all."
        )


def _unsafe_starts(system: System, starts: np.ndarray) -> tuple[int, list[str]]:
    """How many starts violate before any action, and a warning that names the first few."""
    broken = ~(system.constraint_values(starts) <= 0)
    rows = np.flatnonzero(broken.any(axis=1))
    if not len(rows):
        return 0, []
    named = [
        f"start {i + 1} breaks {system.constraint_names[broken[i].argmax()]!r}" for i in rows[:3]
    ]
    more = f", and {len(rows) - 3:,} more" if len(rows) > 3 else ""
    return len(rows), [
        f"Already unsafe before the first action, and counted as violating: {', '.join(named)}{more}."
    ]


class _Tally:
    """What is remembered of the blocks that have been run."""

    def __init__(self, task: Task, episodes: int) -> None:
        self.system = task.system
        self.metrics = task_metrics(task)
        constraints = len(self.system.constraint_names)
        self.stride = -(-episodes * constraints // _KEPT_MARGINS)
        self.violating = self.not_finite = 0
        self.broken = np.zeros(constraints, int)
        self.least = np.full(constraints, np.inf)
        self.kept_margins: list[np.ndarray] = []
        self.values = {name: [np.empty(0)] for name in self.metrics}
        self.worst: Trajectories | None = None
        self.typical: Trajectories | None = None

    def add(self, block: Trajectories) -> None:
        margins = least_margins(block)
        violating, finite = (margins < 0).any(axis=1), (margins > -np.inf).all(axis=1)
        self.violating += int(violating.sum())
        self.not_finite += int((~finite).sum())
        self.broken += (margins[finite] < 0).sum(axis=0)
        self.least = np.minimum(self.least, margins[finite].min(axis=0, initial=np.inf))
        self.kept_margins.append(margins[:: self.stride].copy())

        if self.typical is None:
            self.typical = block[np.arange(min(len(block), _KEPT_TYPICAL))]
        worst = block[self._worst_first(margins)]
        if self.worst is not None:
            worst = join(self.worst, worst)
        self.worst = worst[self._worst_first(least_margins(worst))]

        if self.metrics and not violating.all():
            safe = block[~violating] if violating.any() else block
            for name, metric in self.metrics.items():
                self.values[name].append(_finite_values(name, metric, safe))

    def _worst_first(self, margins: np.ndarray) -> np.ndarray:
        return np.argsort(safety_score(self.system, margins), kind="stable")[:_KEPT_WORST]

    def measures(self) -> dict[str, Measure]:
        measures = {}
        for name, metric in self.metrics.items():
            values = np.concatenate(self.values[name])
            value = _finite(metric.summary(values)) if len(values) else None
            measures[name] = Measure(value=value, unit=metric.unit, episodes=len(values))
        return measures

    def margins(self) -> dict[str, Margin]:
        kept = np.concatenate(self.kept_margins)
        margins = {}
        for index, name in enumerate(self.system.constraint_names):
            values = kept[np.isfinite(kept[:, index]), index]
            levels = np.percentile(values, PERCENTILES, method="lower") if len(values) else ()
            margins[name] = Margin(
                violating=int(self.broken[index]),
                least=_finite(self.least[index]),
                percentiles={f"{p:g}": float(v) for p, v in zip(PERCENTILES, levels, strict=False)},
            )
        return margins


def join(*parts: Trajectories) -> Trajectories:
    """The episodes of several rollouts of one length."""
    return Trajectories(
        np.concatenate([part.states for part in parts]),
        np.concatenate([part.actions for part in parts]),
        np.concatenate([part.constraints for part in parts]),
    )


def _finite_values(name: str, metric: Metric, episodes: Trajectories) -> np.ndarray:
    values = np.asarray(metric.measure(episodes), np.float64)
    if values.shape != (len(episodes),):
        raise InputError(
            f"The metric {name!r} must give one value an episode, but gave shape {values.shape} "
            f"for {len(episodes)} episodes."
        )
    return values[np.isfinite(values)]


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
