"""The outcome of one bank of episodes."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from safeclone.evaluation.statistics import percent_at_most, upper_bound
from safeclone.rollout import NOMINAL, Disturbance

PERCENTILES = (0.1, 1, 5, 25, 50, 75, 95)

# Keys that `Evidence` puts beside an evaluation's own. No metric may hide one.
_EVIDENCE_KEYS = {"format", "task", "plant", "banks", "expert", "stress", "search", "versions"}


class Record(BaseModel):
    """Immutable data that is checked when it is read back from JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Measure(Record):
    """A metric's summary, and the number of safe episodes that had a value to put into it."""

    value: float | None
    unit: str
    episodes: NonNegativeInt

    def __str__(self) -> str:
        return "none" if self.value is None else f"{self.value:.4g} {self.unit}".strip()


class Margin(Record):
    """The least distance of each episode from one constraint, in that constraint's own unit.

    Attributes:
        violating: episodes that this constraint ends. One step can break several.
        least: over all episodes that stay finite.
        percentiles: of the same episodes, by percent.
    """

    violating: NonNegativeInt
    least: float | None
    percentiles: dict[str, float]


class Evaluation(Record):
    """How a controller did on one bank.

    Attributes:
        not_finite: violating episodes that end in a NaN or an infinity.
        unsafe_starts: violating episodes that were unsafe before the first action.
        starts_digest: equal for two evaluations exactly when they began at the same states.
        worst, typical: a few `Trajectories`, the worst first, and the bank's first.
        least_margins: an array `(episodes, constraints)`, thinned if that would be large.
            These three are not part of the JSON, and are `None` after reading it.
    """

    bank: str
    episodes: PositiveInt
    violating: NonNegativeInt
    steps: PositiveInt
    description: str = ""
    disturbance: Disturbance = NOMINAL
    not_finite: NonNegativeInt = 0
    unsafe_starts: NonNegativeInt = 0
    starts_digest: str = ""
    measures: dict[str, Measure] = {}
    margins: dict[str, Margin] = {}
    warnings: tuple[str, ...] = ()
    worst: Any = Field(default=None, exclude=True, repr=False)
    typical: Any = Field(default=None, exclude=True, repr=False)
    least_margins: Any = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.violating > self.episodes:
            raise ValueError(f"{self.violating} of {self.episodes} episodes cannot violate")
        return self

    @property
    def violation_upper_95(self) -> float:
        """The one-sided 95% Clopper-Pearson bound on the share of episodes that violate."""
        return upper_bound(self.violating, self.episodes)

    @property
    def metrics(self) -> dict[str, float | None]:
        """Each metric over the episodes that do not violate; `None` where none has a value."""
        return {name: measure.value for name, measure in self.measures.items()}

    def to_json(self) -> dict[str, Any]:
        """Plain data. Each metric is also a top-level key, unless its name is taken."""
        data = {"violation_upper_95": self.violation_upper_95, **self.model_dump(mode="json")}
        taken = _EVIDENCE_KEYS | type(self).model_fields.keys() | data.keys()
        metrics = {name: value for name, value in self.metrics.items() if name not in taken}
        return {"episodes": self.episodes, "violating": self.violating, **metrics, **data}

    def __str__(self) -> str:
        return (
            f"{self.violating:,} of {self.episodes:,} episodes violate "
            f"(at most {percent_at_most(self.violation_upper_95)}, 95% confidence)"
        )


def describe(disturbance: Disturbance) -> str:
    """A disturbance in words."""
    noises = {"action noise": disturbance.action_noise, "sensor noise": disturbance.sensor_noise}
    parts = [f"{name} {100 * size:g}%" for name, size in noises.items() if size]
    if delay := disturbance.delay:
        parts.append(f"delay {delay:,} step{'s' * (delay != 1)}")
    parts += [f"{name} × {factor:g}" for name, factor in disturbance.scale.items()]
    return ", ".join(parts) or "none"
