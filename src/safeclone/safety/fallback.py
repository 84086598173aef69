"""The filter as an optional fallback around any controller at run time."""

from collections import Counter

import numpy as np

from safeclone.rollout import Controller
from safeclone.safety.backup import learn_backup
from safeclone.safety.predictive import PredictiveFilter, Status
from safeclone.task import Task


def build_filter(task: Task, seed: int = 0) -> PredictiveFilter:
    """A filter on the task's own backup, or on one that is learned now."""
    return PredictiveFilter(task, task.backup or learn_backup(task, seed))


class FilteredController:
    """A controller whose unsafe actions are replaced, and which counts how often and how far."""

    def __init__(self, controller: Controller, safety_filter: PredictiveFilter) -> None:
        self.controller, self.safety_filter = controller, safety_filter
        self._statuses: Counter[int] = Counter()
        self._total = self._largest = 0.0

    def __call__(self, states: np.ndarray) -> np.ndarray:
        system = self.safety_filter.system
        wanted = np.clip(self.controller(states), system.low, system.high)
        actions, status = self.safety_filter.filter(states, wanted)
        self._statuses.update(status.tolist())
        change = np.abs(actions - wanted) / (system.high - system.low)[None]
        change = np.nan_to_num(change.max(axis=1))[status == Status.CORRECTED]
        self._total += float(change.sum())
        self._largest = max(self._largest, float(change.max(initial=0)))
        return actions

    def summary(self) -> dict[str, float]:
        """The share of steps with each status, and corrections as shares of the action range."""
        steps = self._statuses.total()
        return {
            "steps": steps,
            **{status.name.lower(): self._statuses[status] / max(steps, 1) for status in Status},
            "mean_correction": self._total / max(self._statuses[Status.CORRECTED], 1),
            "largest_correction": self._largest,
        }
