"""The last step of a run: the policy is evaluated, and goes into the folder with its evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from safeclone import report
from safeclone.atomic import replacing
from safeclone.errors import RunError
from safeclone.evaluation import Evaluation, Evidence, gather
from safeclone.evaluation.counterexamples import Recoverable
from safeclone.experts.base import Expert
from safeclone.policy import Policy
from safeclone.runs.folder import METRICS, ONNX, POLICY, REPORT, TRAINING, read_json, write_json
from safeclone.task import Task


@dataclass(frozen=True)
class Result:
    """A trained policy and what is known about it.

    Attributes:
        summary: why training stopped, notes, and each round's figures.
        folder: the run folder, if one was written.
    """

    policy: Policy
    evidence: Evidence = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    folder: Path | None

    @property
    def safety(self) -> Evaluation:
        """The bare policy on the nominal bank."""
        return self.evidence.nominal

    @classmethod
    def read(cls, folder: str | Path) -> "Result":
        """The result of a finished run. It has no trajectories, and no code is run."""
        folder = Path(folder)
        evidence, summary = Evidence.read(folder), read_json(folder / TRAINING)
        summary.pop("format", None)
        return cls(Policy.load(folder / POLICY), evidence, summary, folder)


def conclude(
    folder: Path | None,
    task: Task,
    policy: Policy,
    summary: Mapping[str, Any],
    settings: Mapping[str, Any],
    *,
    expert: Expert | None = None,
    recoverable: Recoverable | None = None,
) -> Result:
    """Evaluate a policy, and write every result to `folder` if there is one.

    The policy is saved first. The report comes last, and marks the run as finished.
    """
    if folder:
        save_policy(folder, policy)
    evidence = gather(task, policy, expert, recoverable)
    if folder:
        write_json(folder / TRAINING, {"format": 1, **summary})
        write_json(folder / METRICS, evidence.to_json())
        with replacing(folder / REPORT) as page:
            report.write_report(page, task, policy, evidence, summary, settings)
    return Result(policy, evidence, dict(summary), folder)


def preload() -> None:
    """Import what only the end of a run needs, for a caller that has time to spare."""
    for name in ("scipy.sparse.linalg", "scipy.spatial", "onnx", "safeclone.report.safety"):
        import_module(name)


def save_policy(folder: Path, policy: Policy) -> None:
    """Write the policy and its ONNX model. Weights that are not finite replace nothing."""
    if not all(np.isfinite(array).all() for array in policy.weights.values()):
        raise RunError("Training diverged: the weights are not finite. No policy was replaced.")
    with replacing(folder / POLICY) as weights:
        policy.save(weights)
        with replacing(folder / ONNX) as model:
            policy.export_onnx(model)
