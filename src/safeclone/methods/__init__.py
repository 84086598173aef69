"""Update rules. Each sees a loss and a projection, and nothing else."""

from safeclone.methods.base import Budget, Info, Method, MethodState, Problem, safety_loss
from safeclone.methods.cloning import Cloning
from safeclone.methods.diagnostics import diagnose
from safeclone.methods.interleaved import Interleaved
from safeclone.methods.penalty import Fused, PrimalDual

__all__ = [
    "Budget",
    "Cloning",
    "Fused",
    "Info",
    "Interleaved",
    "Method",
    "MethodState",
    "PrimalDual",
    "Problem",
    "diagnose",
    "safety_loss",
]
