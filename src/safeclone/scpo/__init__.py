"""Sampling-based weight-space projection (SCPO; Cao, Borrelli and Joa, 2026).

Gradient training under constraints that can only be evaluated, with every iterate feasible.
"""

from safeclone.scpo.control import Residual, cost_to_go
from safeclone.scpo.loop import Result, minimize
from safeclone.scpo.optimizer import Info, init, step
from safeclone.scpo.problem import Problem, Settings
from safeclone.scpo.state import State

__all__ = [
    "Info",
    "Problem",
    "Residual",
    "Result",
    "Settings",
    "State",
    "cost_to_go",
    "init",
    "minimize",
    "step",
]
