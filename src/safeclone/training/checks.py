"""Name the mistake in a task before training starts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safeclone import seeds
from safeclone.errors import InputError
from safeclone.experts.base import Expert
from safeclone.rollout import rollout
from safeclone.safety import SafeSets
from safeclone.system import System
from safeclone.task import Task

SAMPLES = 512
MOST_FAILURES = 0.5
LEAST_RECOVERED = 0.5


def check_task(task: Task) -> None:
    """Shapes, finite dynamics, and constraints that the starts meet."""
    system = task.system
    if not (task.steps >= 1 and task.horizon >= 1):
        raise InputError(f"steps and horizon must be at least 1: {task.steps}, {task.horizon}.")
    starts = system.sample_starts(seeds.stream("checks"), SAMPLES)
    if not np.isfinite(starts).all():
        raise InputError("Some of the starts are not finite.")
    state, action = starts[0], (system.low + system.high) / 2
    for name, function, arguments, shape in (
        ("step", system.step, (state, action, system.params), state.shape),
        ("model", system.has_model and system.model, (state, action, system.params), state.shape),
        ("features", system.features, (state,), None),
        ("cost", task.cost, (state, action), ()),
        ("terminal_cost", task.terminal_cost, (state,), ()),
        ("terminal", task.terminal, (state,), None),
        ("backup", task.backup, (state,), action.shape),
        ("project", task.project, (state, action), action.shape),
    ):
        if function:
            _check_call(name, function, arguments, shape, name != "step" or not system.black_box)

    for states, actions, after in (
        system.transitions,
        (
            starts,
            both := np.tile(action, (SAMPLES, 1)),
            system.advance(system.params, starts, both),
        ),
    ):
        for row, column in np.argwhere(~np.isfinite(after))[:1]:
            raise InputError(
                f"The dynamics are not finite: step gave {system.states[column].name!r} = "
                f"{after[row, column]} for the state {states[row]} and the action {actions[row]}."
            )
    _check_starts(system, starts)


def _check_call(
    name: str, function: Callable[..., Any], arguments: Any, shape: Any, traced: bool
) -> None:
    try:
        result = jax.eval_shape(function, *arguments) if traced else function(*arguments)
    except Exception as error:
        hint = ""
        if isinstance(error, jax.errors.JAXTypeError):
            hint = " Write it with jax.numpy, and jnp.where in place of `if`."
            hint += " For a plain Python simulator, set black_box=True." * (name == "step")
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        raise InputError(f"The task's {name} failed. {cause}{hint}") from error
    found = getattr(result if traced else np.asarray(result), "shape", None)
    if shape is not None and found != shape:
        got = f"a {type(result).__name__}" if found is None else f"shape {found}"
        raise InputError(f"The task's {name} must give an array of shape {shape}, but gave {got}.")


def _check_starts(system: System, starts: np.ndarray) -> None:
    values = system.constraint_values(starts)
    shares = 1 - (values <= 0).mean(axis=0)
    worst = shares.argmax()
    name, example = system.constraint_names[worst], starts[(values[:, worst] <= 0).argmin()]
    if not np.isfinite(values[:, worst]).all() and shares[worst]:
        raise InputError(f"The constraint {name!r} is not finite at the start {example}.")
    if shares[worst] > 0.9:
        raise InputError(
            f"The constraint {name!r} is positive at {shares[worst]:.0%} of the starts, so its "
            "sign is probably wrong. A state is safe where every constraint is at most 0."
        )
    if shares[worst]:
        raise InputError(
            f"{shares[worst]:.1%} of the starts already violate {name!r}, such as {example}. "
            "No policy can be safe from there: narrow the starts."
        )


def check_expert(system: System, expert: Expert, episodes: int) -> None:
    """The expert must answer on most of the first few steps from the task's own starts."""
    label, answers = expert.start(system, episodes), []

    def drive(states: np.ndarray) -> np.ndarray:
        answers.append(labels := label(states))
        return np.nan_to_num(labels.actions)

    rollout(system, drive, system.sample_starts(seeds.stream("checks"), episodes), 3)
    check_failures(expert, 1 - float(np.mean([labels.ok for labels in answers])))


def check_failures(expert: Expert, share: float) -> None:
    """Refuse an expert that failed on this `share` of states."""
    if share > MOST_FAILURES:
        cause = getattr(expert, "first_error", None)
        raise InputError(
            f"The expert failed on {share:.0%} of the states from the task's own starts."
            + (f" The first failure: {cause}" if cause else " Can the constraints be met at all?")
        )


def check_recovery(task: Task, sets: SafeSets) -> tuple[float, float]:
    """The shares of the starts and of the operating range that are known to be recoverable."""
    system, rng = task.system, seeds.stream("checks", "recovery")
    starts, wide = (
        float(sets.recoverable(draw(rng, 4 * SAMPLES)).mean())
        for draw in (system.sample_starts, system.sample_range)
    )
    if starts < LEAST_RECOVERED:
        who = "project" if task.project else "backup" if task.backup else "learned backup"
        raise InputError(
            f"The {who} recovers only {starts:.0%} of the starts over a horizon of {task.horizon} "
            "steps. Check it, the action limits and the terminal constraint, or narrow the starts."
        )
    return starts, wide
