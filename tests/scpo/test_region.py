"""Equation 29 and the projection onto it, against the truth and a reference solver."""

import clarabel
import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclone.scpo import region as regions
from safeclone.scpo.region import Region, project

SEEDS = st.integers(0, 2**32 - 1)


def quadratics(rng, count, size=6, width=4, collinear=False):
    """Constraints of any scale and any sign of curvature, a bank, and the exact region."""
    scale = 10 ** rng.uniform(-6, 3, count)
    hessians = rng.normal(size=(count, size, size)) * rng.choice([0, 1], count)[:, None, None]
    hessians = (hessians + hessians.swapaxes(1, 2)) / 2
    slopes, start = rng.normal(size=(count, size)), -(10 ** rng.uniform(-2, 0, count))
    bank = rng.normal(size=(width, size)) * 10 ** rng.uniform(-2, -0.5, (width, 1))
    if collinear:
        bank[1:] = bank[0] * rng.uniform(0.5, 2, (width - 1, 1)) + 1e-9 * bank[1:]

    def values(x):
        return scale * (start + slopes @ x + hessians @ x @ x / 2)

    bounds = scale * np.abs(np.linalg.eigvalsh(hessians)).max(axis=1)
    samples = np.array([values(row) for row in bank]).T
    return values, bank, Region(values(0 * bank[0]), samples, bank @ bank.T, bounds, 0 * bounds)


def reference(region, bank, raw):
    """Clarabel on the variables (ξ, a, q), with a ≥ |ξ| and q ≥ |Dξ|²."""
    width, size = bank.shape
    eye, column = np.eye(width), np.zeros((width, 1))
    half = region.curvature[:, None] / 2
    rows = np.hstack([region.changes, half * region.gram.diagonal(), half]) / region.slack[:, None]
    last = np.eye(2 * width + 1)[-1]
    cone = np.hstack([-2 * bank.T, np.zeros((size, width + 1))])
    matrix = np.vstack(
        [rows, np.block([[eye, -eye, column], [-eye, -eye, column]]), -last, -last, cone]
    )
    bound = np.concatenate([np.ones(len(rows)), np.zeros(2 * width), [1, -1], np.zeros(size)])
    options = clarabel.DefaultSettings()
    options.verbose = False
    found = clarabel.DefaultSolver(
        scipy.sparse.csc_matrix(np.triu(np.pad(region.gram, (0, width + 1)))),
        np.pad(-bank @ raw, (0, width + 1)),
        scipy.sparse.csc_matrix(matrix),
        bound,
        [clarabel.NonnegativeConeT(len(rows) + 2 * width), clarabel.SecondOrderConeT(size + 2)],
        options,
    ).solve()
    assert "Solved" in str(found.status)
    return np.array(found.x[:width]) @ bank


@settings(max_examples=60)
@given(SEEDS, st.sampled_from([1, 5, 40, 600]), st.booleans())
def test_the_projection_is_feasible_and_matches_clarabel(seed, count, collinear):
    rng = np.random.default_rng(seed)
    values, bank, region = quadratics(rng, count, collinear=collinear)
    raw = rng.normal(size=6) * 0.3
    ours = project(region, region.gram, bank @ raw).coefficients @ bank
    assert (values(ours) <= 1e-7 * region.slack).all()
    np.testing.assert_allclose(ours, reference(region, bank, raw), atol=5e-4)


@given(SEEDS, st.booleans())
def test_sampled_points_of_the_certified_region_are_feasible(seed, collinear):
    rng = np.random.default_rng(seed)
    values, bank, region = quadratics(rng, 3, collinear=collinear)
    points = rng.normal(size=(600, 4)) * 10 ** rng.uniform(-2.5, 1.5, (600, 1))
    certified = (region.bound(points) <= 0).all(axis=1)
    assert 0 < certified.sum() < len(points)
    assert all((values(point @ bank) <= 0).all() for point in points[certified])


def test_the_bound_is_equation_29():
    rng = np.random.default_rng(0)
    region, xi = quadratics(rng, 3)[2], rng.normal(size=4)
    spread = xi @ region.gram @ xi + np.abs(xi) @ np.diag(region.gram)
    written = (1 - xi.sum()) * region.values + region.samples @ xi + region.curvature * spread / 2
    np.testing.assert_allclose(region.bound(xi), written)


def test_an_active_flat_constraint_with_a_curvature_bound_admits_only_zero():
    flat = Region(np.zeros(1), np.zeros((1, 2)), np.eye(2), np.ones(1), np.zeros(1))
    assert np.abs(project(flat, np.eye(2), np.ones(2)).coefficients).max() < 1e-8


def test_a_wrong_answer_from_the_solver_is_shortened(monkeypatch):
    values, bank, region = quadratics(np.random.default_rng(1), 20)
    answer = (np.arange(8.0) * 50, 0, 1, {"lam": np.zeros(28)})
    monkeypatch.setattr(regions.daqp, "solve", lambda *_, **__: answer)
    found = project(region, region.gram, np.ones(4)).coefficients
    assert found.any()
    assert (values(found @ bank) <= 0).all()
