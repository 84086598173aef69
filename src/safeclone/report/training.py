"""The report's section on training, explained for a reader who did not run it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from safeclone.report import charts, wording
from safeclone.report.cells import Cell
from safeclone.report.page import Page

_MAX_CURVES = 6

_CURVES = {
    "loss": "The training loss.",
    "corrected": "Safety states at which the policy's action needs correction.",
    "validation_rate": "Episodes that violate from validation starts, which no bank uses.",
    "mining_violating": "Failures found by driving the policy under disturbance, to learn from.",
    "labels": "Labels added in each round.",
    "failed_labels": "Solves of the expert that failed, and gave no label.",
    "corrected_labels": "Labels that the safety filter changed.",
}
_MEANINGS = {
    "labels": "states with an action to imitate",
    "failed_labels": "failed solves of the expert, which were not trained on",
    "corrected_labels": "labels that the safety filter changed",
    "safety_states": "states at which the policy is pushed toward safe actions",
    "kappa": "κ, how far the network bends an imitation step",
    "kappa_safety": "κ_S, the same for the worst safety step",
    "fused_bias": "the distance from safe actions that a fused penalty is predicted to leave",
    "residuals": "the distance from safe actions, before and after each trial safety step",
    "feasibility_condition": "κ_S < 1",
    "conditions_hold": "κ + κ_S < 1",
}
_SHARES = {
    "recoverable_starts": "of the starts, from which the backup stays safe",
    "recoverable_range": "of the operating range, from which the backup stays safe",
    "false_safe_rate": "of the actions that a cached safe set accepts fail in simulation",
    "corrected": "of the sampled safety states need a correction",
    "no_target": "of the sampled safety states have no safe action",
}


def add_training(page: Page, summary: Mapping[str, Any]) -> None:
    """Why training stopped, its curves, and whatever else the trainer's summary holds."""
    if not summary:
        return
    rest = dict(summary)
    page.heading("Training")
    if stopped := rest.pop("stopped", None):
        page.text(str(stopped))
    for note in rest.pop("notes", None) or ():
        page.text(str(note), "warn")
    for name, figure in islice(
        charts.training_charts(rest.pop("history", None) or ()), _MAX_CURVES
    ):
        page.figure(figure, _CURVES.get(name, f"{name}, by round."))
    diagnostics = dict(rest.pop("diagnostics", None) or {})
    if rest:
        page.table([], _explained(wording.flattened(rest)))
    if diagnostics:
        page.heading("Diagnostics", 3)
        if verdict := diagnostics.pop("verdict", None):
            page.text(str(verdict))
        page.table([], _explained(wording.flattened(diagnostics)))


def _explained(pairs: Iterable[tuple[str, Any]]) -> Iterator[list[Any]]:
    for name, value in pairs:
        if name in _SHARES and isinstance(value, float):
            value = f"{100 * value:.4g}%"
        meaning = _MEANINGS.get(name) or _SHARES.get(name, "")
        yield [wording.spaced(name), value, Cell("", detail=meaning)]
