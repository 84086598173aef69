import runpy
from pathlib import Path

import pytest

import safeclone as sc

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"hidden": [32, 32], "rounds": 4, "iterations": 512, "new_safety_states": 400}
SMALL |= {"mining_episodes": 256, "validation_episodes": 64, "candidates": 12, "backup_steps": 400}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_casadi_model_and_mpc(fit):
    task = sc.tasks.load(str(EXAMPLES / "casadi_mpc.py"))
    policy, summary = fit(task, **SMALL, episodes=16, episode_steps=12)
    assert summary["labels"] > 600
    assert sc.evaluate(task, policy, episodes=1000).violating <= 10
    assert policy([2, 0, 0, 0])[0] < -0.5 < 0.5 < policy([-2, 0, 0, 0])[0]


def test_a_csv_log(capsys):
    example = runpy.run_path(str(EXAMPLES / "from_log.py"))
    example["write_log"]("drive.csv")
    assert int(capsys.readouterr().out.split()[0]) > 5
    result = sc.train(example["task"](), data="drive.csv", **SMALL)
    assert result.safety.violating == 0
    assert result.policy([30, 0])[0] > 1


def test_a_loop_of_your_own():
    assert runpy.run_path(str(EXAMPLES / "own_loop.py"))["safety"].violating == 0
    assert Path("firmware/policy.c").exists()
