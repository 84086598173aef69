"""Diagnostics, against a linear model whose tangent kernel is known."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from safeclone.errors import InputError
from safeclone.methods import Problem, diagnose
from safeclone.safety.convex import project_box

PROBLEM = Problem(
    loss=lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2,
    outputs=lambda w, safety: safety[0] @ w,
    project=lambda outputs, safety: project_box(outputs, -10, safety[1]),
)


def run(kernel, outputs, labels, ceiling=1.0, **options):
    features = np.linalg.cholesky(kernel).astype(np.float32)
    outputs, labels = (np.array(values, np.float32)[:, None] for values in (outputs, labels))
    weights = np.linalg.solve(features, outputs)
    report = diagnose(PROBLEM, weights, (features, labels), (features, ceiling), **options)
    return json.loads(json.dumps(report, allow_nan=False))


def test_independent_outputs_have_no_distortion():
    report = run(3 * np.eye(4), [2, 3, 0, 0], [4, 5, 2, 2], safety_weight=10)
    assert report["kappa"] == pytest.approx(0, abs=1e-5)
    assert report["kappa_safety"] == pytest.approx(0, abs=1e-5)
    assert report["corrected"] == 0.5
    assert report["residuals"] == pytest.approx([np.sqrt(5 / 4), 0], abs=1e-6)
    assert report["fused_bias"] == pytest.approx(2 / 10, rel=1e-4)
    assert report["conditions_hold"]


@pytest.mark.parametrize(("coupling", "holds"), [(0.3, True), (0.6, False)])
@pytest.mark.parametrize("gradient", [None, [[-1], [0]]], ids=["inferred", "given"])
def test_distortion_is_the_coupling_along_an_axis(coupling, holds, gradient):
    report = run([[1, coupling], [coupling, 1]], [2, 0], [3, 0], loss_gradient=gradient)
    assert report["kappa"] == pytest.approx(coupling, rel=1e-3)
    assert report["kappa_safety"] == pytest.approx(coupling, rel=1e-3)
    assert report["feasibility_condition"]
    assert report["conditions_hold"] is holds
    assert (np.diff(report["residuals"]) < 0).all()


def test_sparse_corrections_break_the_conditions():
    report = run(0.5 * np.eye(50) + 0.5, [2] + [0] * 49, [2] + [0] * 49)
    assert report["corrected"] == 0.02
    assert report["kappa_safety"] == pytest.approx(0.5 * np.sqrt(49), rel=1e-3)
    assert report["feasibility_condition"] is report["conditions_hold"] is False
    assert "do not hold" in report["verdict"]


@pytest.mark.parametrize(
    ("outputs", "ceiling", "no_target", "words"),
    [
        ([0, 0], 1.0, 0, "No state needs correction"),
        ([0, 0], -20.0, 1, "does not apply"),
        ([np.nan, np.nan], 1.0, 1, "does not apply"),
    ],
)
def test_what_cannot_be_measured_is_not_claimed(outputs, ceiling, no_target, words):
    report = run(np.eye(2), outputs, [1, 1], ceiling)
    assert report["kappa_safety"] is report["conditions_hold"] is None
    assert report["no_target"] == no_target
    assert words in report["verdict"]


@pytest.mark.parametrize("bad", [{"block": 0}, {"safety_weight": -1}, {"loss_gradient": [1, 2]}])
def test_bad_options_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        run(np.eye(2), [2, 0], [3, 0], **bad)
