"""A system together with what to imitate and how to judge the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array

from safeclone.rollout import NOMINAL, Disturbance, Trajectories
from safeclone.signals import Signal
from safeclone.system import Action, Constraints, State, System

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class Bank:
    """A set of evaluation episodes.

    Attributes:
        starts: fixed states, or `starts(rng, count)`. By default the system's `starts`.
        steps: the length of an episode. By default the task's.
        episodes: how many are drawn, unless `starts` is fixed.
    """

    starts: np.ndarray | Callable[[np.random.Generator, int], np.ndarray] | None = None
    steps: int | None = None
    episodes: int = 10_000
    disturbance: Disturbance = NOMINAL
    description: str = ""


@dataclass(frozen=True, eq=False)
class Metric:
    """A figure of merit, summarised over the episodes that do not violate.

    Attributes:
        measure: gives one value an episode; NaN where it has none (an unfinished lap).
        summary: reduces the finite values to the figure that is reported.
    """

    measure: Callable[[Trajectories], np.ndarray]
    unit: str = ""
    summary: Callable[[np.ndarray], Any] = np.mean


@dataclass(frozen=True, eq=False)
class Converter:
    """A vector function that is saved and exported beside the policy, such as pose to state."""

    function: Callable[[Array], Array]
    inputs: Sequence[Signal]
    outputs: Sequence[Signal]
    description: str = ""


@dataclass(frozen=True, eq=False)
class Task:
    """What to train. It needs an `expert`, a `cost` or a log.

    Attributes:
        expert: any callable from a state to an action, or an `experts.Expert`.
        cost: `cost(state, action)` for one step. Without an expert, the built-in MPC minimises
            it. It is reported as the metric `cost`, and `finetune` lowers it.
        terminal_cost: added once, for the last state.
        objective: `objective(state, action, next_state)`, which `finetune` lowers in place of
            `cost`.
        steps: the length of an episode.
        horizon: steps that the filter and the built-in MPC look ahead.
        backup: a JAX function from a state to an action that steers away from trouble. It is
            learned from the model if not given.
        terminal: constraints that the last state of the backup's rollout must meet.
        project: `project(state, action)` gives the nearest safe action, in JAX. It replaces the
            predictive filter.
        banks: evaluation banks beside, or in place of, the default `nominal` and `noisy`.
        metrics: named figures of merit. The first is the headline.
        draw: draws the scene (a track, a goal) on Matplotlib axes, for the episodes given, and
            returns their paths in those axes as an array `(episodes, steps + 1, 2)`.
        converters: functions to export with the policy, by name.
        notes: what a reader of the report should know, such as repairs to an input file.
    """

    system: System
    expert: Any = None
    cost: Callable[[State, Action], Array] | None = None
    terminal_cost: Callable[[State], Array] | None = None
    objective: Callable[[State, Action, State], Array] | None = None
    name: str = "task"
    steps: int = 100
    horizon: int = 20
    backup: Callable[[State], Action] | None = None
    terminal: Constraints | None = None
    project: Callable[[State, Action], Action] | None = None
    banks: Mapping[str, Bank] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    draw: Callable[["Axes", Trajectories], np.ndarray] | None = None
    converters: Mapping[str, Converter] = field(default_factory=dict)
    notes: Sequence[str] = ()
