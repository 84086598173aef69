"""`minimize`: the loop over `init` and `step`, and why it stops."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import optax

from safeclone.errors import InputError
from safeclone.scpo.optimizer import init, resumed, step
from safeclone.scpo.problem import Map, Problem, require_count
from safeclone.scpo.state import State

Reason = Literal["steps", "evaluations", "batches", "stalled", "interrupted", "error"]
_MESSAGES: dict[Reason, str] = {
    "steps": "It took all of its steps.",
    "evaluations": "It used all of its evaluations of the constraints.",
    "batches": "The batches ran out.",
    "stalled": (
        "No feasible update lowered the loss for `patience` steps in a row. This is a local "
        "optimum, or else a wider bank or a start with more margin may get further."
    ),
    "interrupted": "It was interrupted.",
    "error": "The loss, the constraints or the callback raised an exception.",
}
_MINIBATCH_RATE = 3e-3
_END = object()


class History(NamedTuple):
    """The loss, the largest constraint value and the evaluations so far: at first, then by step."""

    loss: np.ndarray
    worst: np.ndarray
    evaluations: np.ndarray


@dataclass(frozen=True, eq=False)
class Result:
    """The last feasible weights, and how they were reached.

    Attributes:
        params: the very pytree values that passed the re-check.
        values: the constraints there, by name.
        rejections: how many re-checks failed.
        state: give it to `minimize` to carry on.
    """

    params: Any
    loss: float
    values: dict[str, float]
    stopped: Reason
    steps: int
    evaluations: int
    rejections: int
    history: History
    state: State

    @property
    def message(self) -> str:
        """Why it stopped, in words."""
        return _MESSAGES[self.stopped]

    def __repr__(self) -> str:
        return (
            f"<Result: loss {self.loss:.6g}, largest constraint {max(self.values.values()):.3g}, "
            f"{self.steps} steps, {self.evaluations} evaluations. {self.message}>"
        )


def minimize(
    loss: Callable[..., Any],
    constraints: Callable[[Any], Any],
    params: Any,
    *,
    steps: int,
    callback: Callable[[Any], Any] | None = None,
    batches: Iterable[Any] | None = None,
    evaluations: int | None = None,
    patience: int = 10,
    state: State | None = None,
    map: Map | None = None,
    **settings: Any,
) -> Result:
    """Lower `loss(params)` through iterates at which `constraints(params)` is at most 0.

    Whatever is raised once the start has been accepted, Ctrl-C included, is passed on with the
    `Result` so far as its attribute `scpo_result`.

    Args:
        loss, constraints, params, map, settings: as for `Problem`.
        steps: the most steps, counting those already in `state`.
        callback: called with every accepted iterate.
        batches: one for each step, which makes the loss `loss(params, batch)`, and the default
            proposal Adam at a rate of 0.003.
        evaluations: the most weights at which to evaluate the constraints, counted like `steps`.
        patience: stop after this many zero updates in a row.
        state: where an earlier run of the same problem stopped.
    """
    require_count("steps", steps, 0)
    require_count("patience", patience, 1)
    if evaluations is not None:
        require_count("evaluations", evaluations, 1)
    if batches is not None and settings.get("proposal") is None:
        settings["proposal"] = optax.adam(_MINIBATCH_RATE)
    supply = itertools.repeat(None) if batches is None else iter(batches)
    if (first := next(supply, _END)) is _END:
        raise InputError("batches is empty.")
    supply = itertools.chain([first], supply)
    problem = Problem(loss, constraints, params, map=map, **settings)
    now = init(problem, first) if state is None else resumed(problem, state)
    rows = [_row(now)]

    stopped: Reason
    try:
        while True:
            left = None if evaluations is None else evaluations - int(now.evaluations)
            if now.steps >= steps:
                stopped = "steps"
            elif now.stalls >= patience:
                stopped = "stalled"
            elif left is not None and left < 2:
                stopped = "evaluations"
            elif (batch := next(supply, _END)) is _END:
                stopped = "batches"
            else:
                now, info = step(problem, now, batch, budget=left)
                rows.append(_row(now))
                if info.accepted and callback is not None:
                    callback(problem.params(now.weights))
                continue
            return _result(problem, now, rows, stopped)
    except BaseException as error:
        stopped = "error" if isinstance(error, Exception) else "interrupted"
        vars(error)["scpo_result"] = _result(problem, now, rows, stopped)
        error.add_note("The last feasible weights are this exception's `scpo_result.params`.")
        raise


def _row(state: State) -> tuple[float, float, int]:
    return float(state.loss), float(state.values.max()), int(state.evaluations)


def _result(problem: Problem, state: State, rows: list[Any], stopped: Reason) -> Result:
    return Result(
        params=problem.params(state.weights),
        loss=float(state.loss),
        values=dict(zip(problem.names, state.values.tolist(), strict=True)),
        stopped=stopped,
        steps=int(state.steps),
        evaluations=int(state.evaluations),
        rejections=int(state.rejections),
        history=History(*(np.array(column) for column in zip(*rows, strict=True))),
        state=state,
    )
