"""Everything that is measured about a trained policy, and its form in `metrics.json`."""

import json
import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import ValidationError

from safeclone.batching import together
from safeclone.errors import InputError
from safeclone.evaluation.bank import bank_size, banks, episode_length
from safeclone.evaluation.closed_loop import evaluate
from safeclone.evaluation.counterexamples import Recoverable, Search, search
from safeclone.evaluation.results import Evaluation, Record
from safeclone.evaluation.tolerance import Stress, stress
from safeclone.experts.base import Expert
from safeclone.policy import Policy
from safeclone.rollout import Controller
from safeclone.system import System
from safeclone.task import Task

FORMAT = 1
MAX_BYTES = 2**26


@dataclass(frozen=True)
class Effort:
    """How much `gather` simulates.

    Attributes:
        bank_steps: a bank runs fewer episodes if it would take more steps than this.
        expert_steps: the same for the expert, who drives at most 64 episodes.
        probe_steps: the longest episode of the stress test and the search.
    """

    bank_steps: int = 5_000_000
    expert_steps: int = 5_120
    stress_episodes: int = 512
    search_starts: int = 4_096
    probe_steps: int = 300


BLACK_BOX_EFFORT = Effort(
    bank_steps=100_000, expert_steps=2_000, stress_episodes=32, search_starts=256, probe_steps=100
)


class SameStarts(Record):
    """The expert and the policy on the first few nominal starts."""

    expert: Evaluation
    policy: Evaluation


class Evidence(Record):
    """What `gather` measures.

    Attributes:
        plant: a few statistics of the dynamics and constraints, which show whether two runs
            were judged on the same system.
    """

    task: str
    plant: tuple[float, ...]
    banks: dict[str, Evaluation]
    expert: SameStarts | None
    stress: Stress
    search: Search
    versions: dict[str, str]

    @property
    def nominal(self) -> Evaluation:
        return self.banks["nominal"]

    def to_json(self) -> dict[str, Any]:
        """Plain data, with the nominal bank at the top level and the others under `banks`."""
        others = {name: bank.to_json() for name, bank in self.banks.items() if name != "nominal"}
        rest = self.model_dump(mode="json", exclude={"banks", "expert"})
        expert = self.expert and {name: bank.to_json() for name, bank in self.expert}
        top = {"format": FORMAT, "task": self.task, **self.nominal.to_json()}
        return {**top, "banks": others, "expert": expert, **rest}

    @classmethod
    def from_json(cls, data: Any, source: str = "The data") -> Self:
        """The inverse of `to_json`, without trajectories. Unknown keys are ignored."""
        if not (isinstance(data, dict) and isinstance(data.get("banks"), dict)):
            raise InputError(f"{source} does not hold the metrics of a safeclone run.")
        if data.get("format") != FORMAT:
            raise InputError(
                f"{source} has format {data.get('format')!r}, but this version of safeclone "
                f"reads format {FORMAT}."
            )
        try:
            return cls.model_validate({**data, "banks": {"nominal": data, **data["banks"]}})
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])).removeprefix("banks.nominal.")
            raise InputError(f"{source} is damaged at {where}: {first['msg']}.") from error

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """Read a `metrics.json`, given it or its run folder. No task is needed."""
        path = Path(path, "metrics.json") if Path(path).is_dir() else Path(path)
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give the folder of a finished run.")
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
            data = json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path} as JSON: {error}.") from error
        return cls.from_json(data, str(path))


def gather(
    task: Task,
    policy: Controller,
    expert: Expert | Controller | None = None,
    recoverable: Recoverable | None = None,
    *,
    effort: Effort | None = None,
) -> Evidence:
    """Run every bank, the expert, the stress test and the search. The result repeats exactly."""
    effort = effort or (BLACK_BOX_EFFORT if task.system.black_box else Effort())
    every = banks(task)
    steps = {name: episode_length(task, bank) for name, bank in every.items()}
    episodes = {
        name: min(bank_size(bank), max(effort.bank_steps // steps[name], 1))
        for name, bank in every.items()
    }

    def same_starts() -> SameStarts | None:
        if expert is None:
            return None
        few = max(min(effort.expert_steps // steps["nominal"], episodes["nominal"], 64), 1)
        return SameStarts(
            expert=evaluate(task, expert, episodes=few), policy=evaluate(task, policy, episodes=few)
        )

    stress_steps, search_steps = (
        min(n, effort.probe_steps) for n in (steps["nominal"], task.steps)
    )
    parts = {
        "expert": same_starts,
        "banks": lambda: {
            name: evaluate(task, policy, name, episodes=episodes[name]) for name in every
        },
        "stress": lambda: stress(task, policy, episodes=effort.stress_episodes, steps=stress_steps),
        "search": lambda: search(
            task, policy, recoverable, starts=effort.search_starts, steps=search_steps
        ),
    }
    # Any other controller may keep state between calls.
    threads = isinstance(policy, Policy) and not task.system.black_box
    found = dict(zip(parts, together(list(parts.values()), threads=threads), strict=True))
    return Evidence(task=task.name, plant=_fingerprint(task.system), versions=_versions(), **found)


def _fingerprint(system: System) -> tuple[float, ...]:
    before, _, after = system.transitions
    columns = np.concatenate([after - before, system.constraint_values(after)], axis=1)
    sizes = np.abs(np.nan_to_num(columns, posinf=0, neginf=0)).mean(axis=0, dtype=np.float64)
    return tuple(float(f"{size:.6g}") for size in sizes)


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("safeclone", "jax", "jaxlib", "numpy", "scipy", "onnx"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "unknown"
    return found | {"machine": f"{platform.system()} {platform.machine()}"}
