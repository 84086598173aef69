"""The last step of a run: the policy and its evidence go into the folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from safeclone.errors import RunError
from safeclone.evaluation import Evidence
from safeclone.policy import Policy
from safeclone.report import write_report
from safeclone.runs.folder import METRICS, ONNX, POLICY, REPORT, TRAINING, replacing, write_json
from safeclone.task import Task


def save_policy(folder: Path, policy: Policy) -> None:
    """Write the policy and its ONNX model. Weights that are not finite replace nothing."""
    if not all(np.isfinite(array).all() for array in policy.weights.values()):
        raise RunError("Training diverged: the weights are not finite. No policy was replaced.")
    with replacing(folder / POLICY) as weights, replacing(folder / ONNX) as model:
        policy.save(weights)
        policy.export_onnx(model)


def publish(
    folder: Path,
    task: Task,
    policy: Policy,
    evidence: Evidence,
    training: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> None:
    """Write every result of a run. The report comes last, and marks the run as finished."""
    save_policy(folder, policy)
    write_json(folder / TRAINING, {"format": 1, **training})
    write_json(folder / METRICS, evidence.to_json())
    with replacing(folder / REPORT) as page:
        write_report(page, task, policy, evidence, dict(training), dict(settings))
