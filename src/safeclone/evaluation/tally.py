"""Running totals over blocks of episodes, in memory that does not grow with their length."""

import numpy as np

from safeclone.errors import InputError
from safeclone.evaluation.measures import least_margins, safety_score, task_metrics
from safeclone.evaluation.results import PERCENTILES, Margin, Measure
from safeclone.rollout import Trajectories
from safeclone.task import Metric, Task

_KEPT_MARGINS = 2**22
_KEPT_WORST, _KEPT_TYPICAL = 12, 8


class Tally:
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
        """Count a block's episodes, and keep the few that are worth drawing."""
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
