"""What training imitates: the built-in MPC, the LQR, or any Python callable."""

from functools import lru_cache
from typing import TYPE_CHECKING

from safeclone.errors import InputError
from safeclone.experts.base import Expert, Labels
from safeclone.experts.host import HostExpert
from safeclone.experts.lqr import lqr
from safeclone.experts.mpc import MPC

if TYPE_CHECKING:
    from safeclone.task import Task

__all__ = ["MPC", "Expert", "HostExpert", "Labels", "lqr", "resolve"]


@lru_cache(maxsize=8)
def resolve(task: "Task") -> Expert | None:
    """The task's own expert, or else the built-in MPC on its cost, or else None."""
    if task.expert is None:
        return MPC(task.cost, task.terminal_cost, task.horizon) if task.cost else None
    if isinstance(task.expert, Expert):
        return task.expert
    if not callable(task.expert):
        raise InputError(f"The expert must be callable or an Expert, not {task.expert!r}.")
    return HostExpert.of(task.expert)
