"""The quick version of each SCPO experiment runs, and keeps every iterate feasible."""

import json

import numpy as np

from safeclone import scpo
from safeclone.experiments import reproduce, scpo_regression
from safeclone.network import mlp


def results(name, folder):
    claims = reproduce(name, folder, quick=True)
    assert (folder / f"{name}.png").is_file()
    return claims, json.loads((folder / "results.json").read_text())["results"]


def test_the_toy_bears_out_the_theory_and_the_default_passes_the_stall(tmp_path):
    claims, found = results("scpo-toy", tmp_path)
    assert [claim for claim in claims if not claim.held] == []
    assert found["sliding"]["1"]["loss"] < 0.95 * found["paper"]["1"]["loss"]


def test_only_the_penalty_violates_in_regression(tmp_path):
    _, found = results("scpo-regression", tmp_path)
    assert all(max(found[name]["worst_constraint"]) <= 0 for name in ("paper", "sliding", "adam"))
    assert max(found["penalty"]["worst_constraint"]) > 0
    assert found["sliding"]["loss"][0] < 0.5 * found["paper"]["loss"][0]


def test_the_default_fits_the_regression_and_hardly_overshoots():
    loss, weights, _ = scpo_regression.setup(0)
    result = scpo.minimize(loss, scpo_regression.constraints, weights, steps=70)
    assert result.loss <= 0.06
    assert np.max(result.history.worst) <= 0
    assert np.abs(mlp(result.params, scpo_regression.FINE)).max() <= 1.42


def test_only_cloning_diverges_in_control(tmp_path):
    claims, found = results("scpo-control", tmp_path)
    assert [claim for claim in claims if not claim.held] == []
    assert found["diverging"]["cloning"]["worst_constraint"] > 0
