"""Everything about training that a user may change. Budgets count steps, never seconds."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from safeclone.errors import InputError
from safeclone.safety import backup

MethodName = Literal["interleaved", "cloning", "filtered-cloning", "fused", "primal-dual"]
METHODS = get_args(MethodName)
MAX_LABELS = 20_000_000
MAX_SETS = 1_000_000

SIZED = ("iterations", "episodes", "new_safety_states", "mining_episodes")
STEPS_PER_EFFORT, MOST_EFFORT = 500, 3
ROUNDS, LONG_ROUNDS = 5, 12
"""The latter is for episodes of over `STEPS_PER_EFFORT`, whose rare places are found slowly."""
RARE, MOST_EXTRA = 0.002, 5
"""Extra rounds gain little once so small a share of validation episodes fail."""

Share = Annotated[float, Field(ge=0, le=1)]

PAPER = {
    "effort": 1,
    "rounds": 30,
    "epochs": 10,
    "episodes": 64,
    "episode_steps": 10,
    "iterations": 240,
    "learning_rate": 1e-3,  # At the default rate, long safety blocks do not settle.
    "extra_rounds": 0,
    "range_share": 0.0,
    "safety_states": "labelled",
    "filter_labels": False,
    "margin": 0.0,
    "robust": False,
    "candidates": 57,
    "safety_growth": 1.0,
    "safety_weight": 10.0,
    "reach": 0.0,
}
"""What `recipe = "paper"` changes: 300 DAgger epochs, with safety steps at their states only."""


class Settings(BaseModel):
    """Training settings. `docs/training.md` describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: MethodName = "interleaved"
    recipe: Literal["default", "paper"] = "default"
    seed: int = Field(default=0, ge=0)
    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = Field(
        default=(64, 64, 64), max_length=16
    )

    effort: int = Field(default=0, ge=0, le=100)
    rounds: int = Field(default=0, ge=0, le=10_000)
    extra_rounds: Annotated[int, Field(ge=0, le=10_000)] | None = None
    epochs: int = Field(default=1, ge=1)
    iterations: int = Field(default=1536, ge=1)
    batch: int = Field(default=128, ge=1, le=65_536)
    learning_rate: float = Field(default=5e-3, gt=0)

    episodes: int = Field(default=320, ge=1, le=65_536)
    episode_steps: int = Field(default=24, ge=1)
    range_share: Share = 0.375
    expert_share: Share = 0.5
    log_only: bool = True

    safety_states: Literal["labelled", "unlabelled", "mined"] = "mined"
    new_safety_states: int = Field(default=1500, ge=1)
    filter_labels: bool = True
    margin: float = Field(default=0.55, ge=0)
    robust: bool = True
    candidates: int = Field(default=21, ge=6, le=512)
    backup_steps: int = Field(default=backup.STEPS, ge=1)
    mining_episodes: int = Field(default=1024, ge=1, le=100_000)
    validation_episodes: int = Field(default=512, ge=0, le=100_000)

    safety_weight: float = Field(default=1.0, ge=0)
    safety_growth: float = Field(default=0.1, ge=0, le=100)
    safety_steps: int = Field(default=0, ge=0, le=1000)
    reach: float = Field(default=0.1, ge=0)
    refresh: bool = True
    normalise: bool = False
    dual_rate: float = Field(default=1.0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _recipe(cls, given: Any) -> Any:
        is_paper = isinstance(given, dict) and given.get("recipe") == "paper"
        return {**PAPER, **given} if is_paper else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.episode_steps % self.epochs or self.iterations % self.epochs:
            raise ValueError("epochs must divide both episode_steps and iterations")
        if self.corrects and not (self.safety_growth or self.safety_steps):
            raise ValueError(f"{self.method} needs a positive safety_growth or safety_steps")
        for what, count, limit in (
            ("labels", self.labels, MAX_LABELS),
            ("safety states", self.safe_sets, MAX_SETS),
        ):
            if count > limit:
                raise ValueError(f"these settings need {count:,} {what}; the limit is {limit:,}")
        return self

    def sized(self, steps: int) -> Self:
        """With the budgets multiplied by `effort`, or else by one that suits episodes so long.

        A long episode has more ground to cover, such as the bends of a long track. The
        result has a number of `rounds` too.
        """
        effort = self.effort or min(max(-(-steps // STEPS_PER_EFFORT), 1), MOST_EFFORT)
        given = self.model_dump()
        larger = {name: given[name] * effort for name in SIZED}
        rounds = self.rounds or (LONG_ROUNDS if steps > STEPS_PER_EFFORT else ROUNDS)
        try:
            return self.model_validate(given | larger | {"effort": 1, "rounds": rounds})
        except ValidationError as error:
            raise InputError(f"The effort is too high. {error.errors()[0]['msg']}.") from error

    @property
    def corrects(self) -> bool:
        """Whether the method takes safety steps."""
        return self.method not in ("cloning", "filtered-cloning")

    @property
    def filters_labels(self) -> bool:
        """Whether unsafe labels are replaced by their projections."""
        return self.method == "filtered-cloning" or (self.corrects and self.filter_labels)

    @property
    def most_rounds(self) -> int:
        """The schedule, and every extra round that may follow it."""
        extra = MOST_EXTRA if self.extra_rounds is None else self.extra_rounds
        return (self.rounds or ROUNDS) + extra

    def budget(self, failing: float) -> int:
        """The rounds in all, for a policy that fails in this share of validation episodes."""
        if not (self.corrects and failing):
            return self.rounds
        is_rare = self.extra_rounds is None and failing <= RARE
        return self.rounds + 1 if is_rare else self.most_rounds

    @property
    def labels(self) -> int:
        """The most labels that DAgger can collect."""
        return (self.rounds or ROUNDS) * self.episodes * self.episode_steps

    @property
    def safe_sets(self) -> int:
        """The most safety states that are stored, a log's aside."""
        if not self.corrects:
            return 0
        if self.safety_states == "labelled":
            return self.labels
        return self.most_rounds * self.new_safety_states
