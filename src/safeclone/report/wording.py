"""Evidence as the cells and sentences that the report and the comparison share."""

from collections.abc import Iterator, Mapping
from typing import Any

from safeclone.evaluation.counterexamples import Search
from safeclone.evaluation.results import Evaluation, Measure
from safeclone.evaluation.statistics import percent_at_most
from safeclone.evaluation.tolerance import Tolerance, Trial
from safeclone.report.cells import Cell
from safeclone.signals import Signal


def violations(result: Evaluation) -> Cell:
    """The count, with its bound as small print."""
    return Cell(
        f"{result.violating:,} of {result.episodes:,}",
        "bad" if result.violating else "good",
        f"at most {percent_at_most(result.violation_upper_95)}",
    )


def measured(measure: Measure | None, result: Evaluation) -> Cell:
    """A metric, which says so if it rests on only some of the safe episodes."""
    if measure is None or measure.value is None:
        return Cell(None)
    some = 0 < measure.episodes < result.episodes - result.violating
    return Cell(str(measure), detail=f"from {counted(measure.episodes, 'episode')}" if some else "")


def level(tolerance: Tolerance, trial: Trial) -> str:
    """One level of a disturbance, with its unit."""
    match tolerance.kind:
        case "action noise" | "sensor noise":
            return f"{trial.level:.0%}"
        case "delay":
            return counted(int(trial.level), "step")
    return f"× {trial.level:g}"


def withstood(tolerance: Tolerance) -> str:
    """The severest level that did not break the policy."""
    return level(tolerance, tolerance.holds) if tolerance.holds else "none"


def search_outcome(search: Search) -> Cell:
    """Whether the search found a start that the policy is to blame for."""
    if search.policy_failed:
        own = search.violating if search.policy_failures is None else search.policy_failures
        where = f"{own:,} in {counted(search.sampled, 'start')}" if own else "by refining"
        return Cell("found", "bad", where)
    if search.counterexamples:
        return Cell("none found", "warn", "except where the backup fails too")
    if not search.sampled:
        return Cell("not run", "warn", "every start drawn was already unsafe")
    return Cell("none found", "good", f"in {counted(search.sampled + search.refined, 'start')}")


def counted(count: int, noun: str) -> str:
    """`1 step`, `2,000 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spaced(key: str, capital: bool = False) -> str:
    """`lap_time` as `lap time`. A name that may be a symbol, such as `vx`, keeps its case."""
    words = key.replace("_", " ")
    return words.capitalize() if capital and len(words) > 3 and words.islower() else words


def labelled(signal: Signal) -> str:
    """A signal's name with its unit."""
    return f"{signal.name} ({signal.unit})" if signal.unit else signal.name


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as pairs of a dotted name and a value."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def exact(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flat settings whose numbers are written in full, so that they can be typed back in."""
    return {name: str(v) if type(v) in (int, float) else v for name, v in flattened(settings)}
