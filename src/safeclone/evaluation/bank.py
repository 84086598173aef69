"""The banks of a task, and the starts that they hold."""

import numpy as np
from numpy.typing import ArrayLike

from safeclone import seeds
from safeclone.errors import InputError
from safeclone.rollout import Disturbance
from safeclone.system import System
from safeclone.task import Bank, Task

NOISY_EPISODES = 4_000


def banks(task: Task) -> dict[str, Bank]:
    """The task's own banks, with `nominal` and `noisy` for any that does not define them."""
    nominal = task.banks.get("nominal", Bank(description="The task's own starts, undisturbed."))
    noisy = Bank(
        nominal.starts,
        nominal.steps,
        min(nominal.episodes, NOISY_EPISODES),
        Disturbance(action_noise=0.05),
        "The nominal starts, with noise on every action.",
    )
    return {"nominal": nominal, "noisy": noisy, **task.banks}


def is_fixed(bank: Bank) -> bool:
    """Whether the bank is a list of starts, and not a distribution."""
    return bank.starts is not None and not callable(bank.starts)


def episode_length(task: Task, bank: Bank) -> int:
    """The steps in each of the bank's episodes."""
    return task.steps if bank.steps is None else bank.steps


def bank_size(bank: Bank) -> int:
    """The episodes that the bank runs unless told otherwise."""
    if bank.starts is None or callable(bank.starts):
        return bank.episodes
    return max(len(as_rows(bank.starts)), 1)


def as_rows(starts: ArrayLike) -> np.ndarray:
    """One start or many as a float32 matrix."""
    try:
        with np.errstate(over="ignore"):
            return np.atleast_2d(np.asarray(starts, np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"Starts must be rows of numbers: {error}") from error


def draw_starts(system: System, bank: Bank, episodes: int) -> np.ndarray:
    """The bank's first starts. A fixed bank gives fewer if it runs out: no start is repeated."""
    source = system.sample_starts if bank.starts is None else bank.starts
    given = source(seeds.stream("evaluation", "starts"), episodes) if callable(source) else source
    starts = as_rows(given)
    names = [signal.name for signal in system.states]
    if starts.shape[1:] != (len(names),) or not len(starts):
        raise InputError(f"Starts must be one or more rows of {names}, not shape {starts.shape}.")
    starts = starts[:episodes]
    for row, column in np.argwhere(~np.isfinite(starts))[:1]:
        raise InputError(f"Start {row + 1} has {names[column]!r} = {starts[row, column]}.")
    return starts
