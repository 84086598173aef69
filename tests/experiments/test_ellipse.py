"""The interleaving paper's theory, on its affine toy."""

import json

import numpy as np
import pytest

from safeclone.experiments import reproduce
from safeclone.experiments.ellipse_problem import (
    DEMONSTRATION,
    RADII,
    START,
    Toy,
    from_optimum,
    nearest,
    outside,
)

GAP = 0.7876
TOY = Toy(0.3)
CONSTANT = np.full(300, 0.2)


def bisect(point):
    """The projection, by a method that shares nothing with the library's."""
    low, high = 0.0, 100.0
    for _ in range(60):
        middle = (low + high) / 2
        candidate = RADII**2 * point / (RADII**2 + middle)
        low, high = (middle, high) if np.linalg.norm(candidate / RADII) > 1 else (low, middle)
    return candidate


def test_the_optimum():
    assert nearest(DEMONSTRATION) == pytest.approx([1.16, 0.23], abs=0.005)
    assert outside(DEMONSTRATION) == pytest.approx(GAP, abs=5e-5)


def test_the_methods_make_the_papers_recursions():
    ours, fused, kernel = START, START, np.array([[1, 0.3], [0.3, 1]])
    expected = [(ours, fused)]
    for t in range(149):
        rate = 0.2 * 0.01 ** (t / 149)
        ours = ours - rate * kernel @ (ours - DEMONSTRATION)
        for _ in range(int(np.ceil(np.log(t + 2)))):
            ours = ours - 0.9 / 1.3 * kernel @ (ours - bisect(ours))
        fused = fused - rate / 11 * kernel @ (fused - DEMONSTRATION + 10 * (fused - bisect(fused)))
        expected.append((ours, fused))
    paths = TOY.interleaved(TOY.rates).points, TOY.fused(10, TOY.rates, normalise=True).points
    np.testing.assert_allclose(np.stack(paths, axis=1), expected, atol=1e-5)


@pytest.mark.parametrize("weight", [0.1, 1, 10, 100])
@pytest.mark.parametrize("coupling", [0, 0.3])
def test_fused_training_settles_outside_by_its_bias(coupling, weight):
    toy = Toy(coupling)
    end = toy.fused(weight, np.full(600, 0.9 * toy.stability_limit(weight))).points[-1]
    assert outside(end) == pytest.approx(GAP / (1 + weight), rel=2e-3)
    assert outside(end) == pytest.approx(np.linalg.norm(end - DEMONSTRATION) / weight, rel=2e-3)


@pytest.mark.parametrize("weight", [10, 100])
def test_past_the_stability_limit_it_chatters(weight):
    points = TOY.fused(weight, np.full(300, 1.5 * TOY.stability_limit(weight))).points
    moves = np.linalg.norm(np.diff(points[-20:], axis=0), axis=1)
    assert moves.mean() > GAP / (1 + weight)


@pytest.mark.parametrize(("weight", "rate"), [(1, 1.5 * TOY.stability_limit(1)), (100, 0.2)])
def test_or_it_diverges(weight, rate):
    assert np.isnan(TOY.fused(weight, np.full(300, rate)).points[-1]).all()


@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize("coupling", [0, 0.05, 0.3])
def test_the_residual_falls_geometrically(coupling, refresh):
    residuals = Toy(coupling).residuals(4, refresh=refresh)
    fastest, slowest = 0.1, 1 - 0.9 * (1 - coupling) / (1 + coupling)
    ratios = residuals[1:] / residuals[:-1]
    assert (ratios > 0.99 * fastest).all()
    assert (ratios < 1.01 * slowest).all()


def test_the_offset_stays_at_a_constant_rate_and_goes_at_a_decaying_one():
    offsets = from_optimum(TOY.interleaved(np.full(600, 0.2)).points[[300, 600]])
    assert offsets[1] == pytest.approx(offsets[0], rel=0.01)
    assert offsets[1] > 0.01
    halved = from_optimum(TOY.interleaved(np.full(600, 0.1)).points[-1])
    assert halved == pytest.approx(offsets[1] / 2, rel=0.1)
    slower = np.geomspace(0.2, 0.002, 600)
    recipe, longer = (from_optimum(TOY.interleaved(r).points[-1]) for r in (TOY.rates, slower))
    assert recipe < offsets[1] / 5
    assert longer < recipe / 2


@pytest.mark.parametrize("refresh", [False, True], ids=["Proposition 2", "Theorem 1"])
@pytest.mark.parametrize("coupling", [0, 0.05, 0.3])
def test_the_bounds_hold(coupling, refresh):
    toy = Toy(coupling)
    path = toy.interleaved(CONSTANT, refresh=refresh)
    kappa, kappa_safety = (tilts[-1] for tilts in toy.tilts(path, CONSTANT))
    assert max(kappa, kappa_safety) <= coupling / np.sqrt(1 - coupling**2) + 1e-9
    total = kappa + refresh * kappa_safety
    assert from_optimum(path.points[-1]) <= total * GAP / (1 - total) + 1e-5
    assert outside(path.points[-1]) < 1e-3


def test_the_quick_report(tmp_path):
    claims = reproduce("ellipse", tmp_path, quick=True)
    assert [claim.claim for claim in claims if not claim.held] == []
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["steps"] for row in results["recipe"] if row["weight"]} == {149}
    page = (tmp_path / "report.html").read_text()
    assert "Predicted bias" in page
    assert page.index("Claims") < page.index("step by step")
