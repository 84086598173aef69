"""Run a controller on a bank, a block of episodes at a time, and count what happens."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from safeclone import seeds
from safeclone.errors import InputError, unknown
from safeclone.evaluation.bank import (
    as_rows,
    bank_size,
    banks,
    draw_starts,
    episode_length,
    is_fixed,
)
from safeclone.evaluation.results import Evaluation
from safeclone.evaluation.tally import Tally
from safeclone.experts.base import Expert
from safeclone.rollout import NOMINAL, Controller, Disturbance, Trajectories, rollout
from safeclone.system import System
from safeclone.task import Bank, Task

MAX_EPISODES = 1_000_000
MAX_STEPS = 100_000
MAX_TOTAL_STEPS = 1_000_000_000

_BLOCK_EPISODES = 2048
_BLOCK_VALUES = 2**24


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
    asked = bank_size(bank) if episodes is None else episodes
    check_size(asked, steps)
    starts = draw_starts(task.system, bank, asked)

    tally = Tally(task, len(starts))
    for block in run_blocks(task.system, controller, starts, steps, bank.disturbance):
        tally.add(block)

    unsafe, warnings = _unsafe_starts(task.system, starts)
    if len(starts) < asked:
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
        yield rollout(system, act, part, steps, disturbance, rng)


def _resolve(task: Task, bank: str | Bank | ArrayLike) -> tuple[str, Bank]:
    if not isinstance(bank, str):
        return "custom", bank if isinstance(bank, Bank) else Bank(as_rows(bank))
    known = banks(task)
    if bank not in known:
        raise unknown("bank", bank, known)
    return bank, known[bank]


def check_size(episodes: int, steps: int) -> None:
    """Refuse work that is empty or over the limits."""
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
    warning = "Unsafe before the first action, and counted as violating: "
    return len(rows), [f"{warning}{', '.join(named)}{more}."]
