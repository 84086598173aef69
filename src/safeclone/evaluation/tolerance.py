"""How much noise, delay or model error it takes to break a controller."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Literal

from safeclone.evaluation.bank import banks, draw_starts, episode_length
from safeclone.evaluation.closed_loop import check_size, run_blocks
from safeclone.evaluation.results import Record
from safeclone.rollout import NOMINAL, Controller, Disturbance
from safeclone.task import Task

MAX_PARAMETERS = 8

Kind = Literal["action noise", "sensor noise", "delay", "lower", "higher"]

# Seven levels each, from mild to severe, so that bisection takes three trials.
_LEVELS: dict[Kind, Sequence[float]] = {
    "action noise": (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1),
    "sensor noise": (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2),
    "delay": (1, 2, 3, 4, 6, 8, 12),
    "lower": (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25),
    "higher": (1.05, 1.1, 1.2, 1.3, 1.5, 2, 4),
}


class Trial(Record):
    """The episodes that violate at one level of a disturbance."""

    level: float
    violating: int


class Tolerance(Record):
    """The limit of one kind of disturbance. Levels are in the units of `Disturbance`.

    Attributes:
        parameter: the one that is scaled, where `kind` is `"lower"` or `"higher"`.
        holds: the severest level that was withstood; `None` if not even the mildest was.
        breaks: the next level up; `None` if all were withstood.
    """

    kind: Kind
    parameter: str = ""
    holds: Trial | None
    breaks: Trial | None

    @property
    def name(self) -> str:
        return f"{self.parameter}, {self.kind}" if self.parameter else self.kind


class Stress(Record):
    """Disturbances applied one at a time, all from the same nominal starts.

    Attributes:
        baseline: episodes that violate with no disturbance.
        threshold: a level breaks the controller if at least so many violate: more than the
            baseline plus twice its square root, which allows for chance. So it is 1 for a safe
            controller. If it is more than all of the episodes, nothing is tried.
        untested: parameters that are zero, or beyond the first `MAX_PARAMETERS`.
    """

    episodes: int
    steps: int
    baseline: int
    threshold: int
    tolerances: tuple[Tolerance, ...]
    untested: tuple[str, ...]


def stress(
    task: Task, controller: Controller, *, episodes: int = 512, steps: int | None = None
) -> Stress:
    """Find each limit by bisection, which takes it that more of a disturbance never helps."""
    system, bank = task.system, banks(task)["nominal"]
    length = episode_length(task, bank) if steps is None else steps
    check_size(episodes, length)
    starts = draw_starts(system, bank, episodes)

    def violating(disturbance: Disturbance) -> int:
        blocks = run_blocks(system, controller, starts, length, disturbance)
        return sum(int(block.violating.sum()) for block in blocks)

    baseline = violating(NOMINAL)
    threshold = baseline + 1 + math.isqrt(4 * baseline)
    uncertain_first = sorted(system.params, key=lambda name: name not in system.uncertainty)
    parameters = [name for name in uncertain_first if system.params[name] != 0][:MAX_PARAMETERS]
    kinds: list[tuple[Kind, str]] = [("action noise", ""), ("sensor noise", ""), ("delay", "")]
    for name in parameters:
        kinds += [("lower", name), ("higher", name)]
    return Stress(
        episodes=len(starts),
        steps=length,
        baseline=baseline,
        threshold=threshold,
        tolerances=tuple(
            _tolerance(*kind, violating, threshold) for kind in kinds if threshold <= len(starts)
        ),
        untested=tuple(name for name in system.params if name not in parameters),
    )


def _tolerance(
    kind: Kind, parameter: str, violating: Callable[[Disturbance], int], threshold: int
) -> Tolerance:
    levels, trials = _LEVELS[kind], {}

    def breaks(index: int) -> bool:
        count = violating(_disturbance(kind, parameter, levels[index]))
        trials[index] = Trial(level=levels[index], violating=count)
        return count >= threshold

    first = bisect_left(range(len(levels)), True, key=breaks)
    return Tolerance(
        kind=kind, parameter=parameter, holds=trials.get(first - 1), breaks=trials.get(first)
    )


def _disturbance(kind: Kind, parameter: str, level: float) -> Disturbance:
    match kind:
        case "action noise":
            return Disturbance(action_noise=level)
        case "sensor noise":
            return Disturbance(sensor_noise=level)
        case "delay":
            return Disturbance(delay=int(level))
    return Disturbance(scale={parameter: level})
