import json
import logging
from dataclasses import replace

import jax
import pytest
from evaluation import cart
from evaluation.cart import TASK, brake, can_stop, gentle

from safeclone.errors import InputError
from safeclone.evaluation import Effort, Evidence, evaluate, gather
from safeclone.task import Bank

EFFORT = Effort(bank_steps=6000, expert_steps=300, stress_episodes=16, search_starts=64)


@pytest.fixture(scope="module")
def data():
    task = replace(TASK, banks={"fast": Bank([[0, 1.0], [0.5, 1.1]], steps=20)})
    return gather(task, gentle, brake, can_stop, effort=EFFORT).to_json()


def test_the_nominal_bank_is_at_the_top_level(data):
    assert (data["episodes"], data["violating"], data["format"]) == (200, 0, 1)
    assert data["final_offset"] == evaluate(TASK, gentle, episodes=200).metrics["final_offset"]
    assert list(data["banks"]) == ["noisy", "fast"]
    assert (data["banks"]["fast"]["episodes"], data["banks"]["fast"]["violating"]) == (2, 1)


def test_the_expert_and_the_policy_drive_the_same_starts(data):
    expert, policy = data["expert"]["expert"], data["expert"]["policy"]
    assert expert["episodes"] == 10
    assert expert["starts_digest"] == policy["starts_digest"]
    assert expert["cost"] == evaluate(TASK, brake, episodes=10).metrics["cost"] != policy["cost"]


def test_no_bank_disturbance_or_search_compiles_anything_new(caplog):
    task = replace(TASK, system=cart.system())
    policy = cart.policy(task.system)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        evaluate(task, policy, episodes=3, steps=2)
        assert "Compiling" in caplog.text
        caplog.clear()
        first = gather(task, policy, brake, can_stop, effort=EFFORT)
        assert "Compiling" not in caplog.text
    assert gather(task, policy, brake, can_stop, effort=EFFORT).to_json() == first.to_json()


def test_the_file_reads_back_from_its_folder(data, tmp_path):
    (tmp_path / "metrics.json").write_text(json.dumps(data, allow_nan=False))
    assert Evidence.read(tmp_path).to_json() == data


def test_a_stored_bound_is_not_trusted(data):
    edited = Evidence.from_json(data | {"violation_upper_95": 0})
    assert edited.nominal.violation_upper_95 == data["violation_upper_95"] > 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: json.dumps(data)[:500], "as JSON"),
        (lambda data: "[" * 100_000, "as JSON"),
        (lambda data: "[]", "does not hold the metrics"),
        (lambda data: json.dumps(data | {"format": 2}), "has format 2"),
        (lambda data: json.dumps(data | {"episodes": "many"}), "damaged at episodes"),
        (lambda data: json.dumps(data | {"violating": 201}), "201 of 200"),
        (lambda data: json.dumps(data | {"stress": None}), "damaged at stress"),
        (lambda data: json.dumps(data | {"disturbance": {"delay": -1}}), "damaged at disturbance"),
    ],
)
def test_a_damaged_file_is_named(data, tmp_path, damage, message):
    (tmp_path / "metrics.json").write_text(damage(data))
    with pytest.raises(InputError, match=message):
        Evidence.read(tmp_path)


def test_an_unfinished_run_is_named(tmp_path):
    with pytest.raises(InputError, match="folder of a finished run"):
        Evidence.read(tmp_path)
