"""Closed-loop evidence: banks, statistics, stress tests."""

from safeclone.evaluation.bank import banks
from safeclone.evaluation.closed_loop import evaluate
from safeclone.evaluation.measures import episode_cost
from safeclone.evaluation.results import Evaluation
from safeclone.evaluation.statistics import interval, upper_bound

__all__ = ["Evaluation", "banks", "episode_cost", "evaluate", "interval", "upper_bound"]
