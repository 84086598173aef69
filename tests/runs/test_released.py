"""Run folders that version 0.1.0 wrote still open. Never write those in format-1/ again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import safeclone as sc
from safeclone.runs import Result, Source

STATES = [[1.0, 0.0], [-0.5, 0.3], [0.1, -0.1]]
ACTIONS = [[-0.5736603], [0.3742974], [0.2555797]]
"""What version 0.1.0 gave for the finished run's policy."""


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


def test_a_finished_run_gives_its_policy_and_evidence(stored):
    result = Result.read(stored / "finished")
    np.testing.assert_allclose(result.policy(STATES), ACTIONS, atol=1e-5)
    assert (result.safety.violating, result.safety.episodes) == (906, 10_000)
    assert len(result.summary["history"]) == 2


def test_an_interrupted_run_goes_on_from_its_checkpoint(stored):
    name, seen = "double-integrator", []
    result = sc.train(
        sc.tasks.load(name),
        out=stored / "interrupted",
        resume=True,
        progress=seen.append,
        source=Source(name),
    )
    assert [now.round for now in seen if now.stage == "training"] == [1, 2]
    np.testing.assert_allclose(result.policy(STATES), ACTIONS, atol=0.05)
