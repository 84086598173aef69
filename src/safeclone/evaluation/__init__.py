"""Closed-loop evidence: banks, statistics, stress tests and counterexamples."""

from safeclone.evaluation.bank import banks
from safeclone.evaluation.closed_loop import evaluate
from safeclone.evaluation.counterexamples import search
from safeclone.evaluation.evidence import Effort, Evidence, gather
from safeclone.evaluation.measures import episode_cost
from safeclone.evaluation.results import Evaluation
from safeclone.evaluation.statistics import interval, upper_bound
from safeclone.evaluation.tolerance import stress

__all__ = [
    "Effort",
    "Evaluation",
    "Evidence",
    "banks",
    "episode_cost",
    "evaluate",
    "gather",
    "interval",
    "search",
    "stress",
    "upper_bound",
]
