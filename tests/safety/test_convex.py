"""One contract for every convex set, with Clarabel as the reference."""

import os
import subprocess
import sys

import clarabel
import daqp
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from safeclone.errors import InputError
from safeclone.safety.convex import project_ball, project_box, project_ellipsoid, project_polytope

COUNT, SIZE, FACES = 8, 4, 12
box, ball, ellipsoid, polytope = map(
    jax.jit, (project_box, project_ball, project_ellipsoid, project_polytope)
)


def reference(point, matrix, bounds, cone=clarabel.NonnegativeConeT):
    """The nearest x with `bounds - matrix @ x` in the cone."""
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-11
    identity, matrix = sparse.identity(len(point), format="csc"), sparse.csc_matrix(matrix)
    solver = clarabel.DefaultSolver(identity, -point, matrix, bounds, [cone(len(bounds))], settings)
    return np.array(solver.solve().x)


def reference_ellipsoid(point, centre, whiten):
    matrix, bounds = np.vstack([np.zeros(len(point)), whiten]), np.r_[1, whiten @ centre]
    return reference(point, matrix, bounds, clarabel.SecondOrderConeT)


# Each draws one set a row around `centre`, and gives our projection onto those sets magnified by
# `scale`, and the reference's for one row at scale 1.


def boxes(rng, centre):
    low, high = centre - rng.uniform(0.1, 1, centre.shape), centre + 0.5
    faces = np.vstack([np.eye(SIZE), -np.eye(SIZE)])
    return (
        lambda points, scale: box(points, low * scale, high * scale),
        lambda point, i: reference(point, faces, np.r_[high[i], -low[i]]),
    )


def balls(rng, centre):
    radius = rng.uniform(0.1, 2, COUNT)
    return (
        lambda points, scale: ball(points, centre * scale, radius * scale),
        lambda point, i: reference_ellipsoid(point, centre[i], np.eye(SIZE) / radius[i]),
    )


def ellipsoids(rng, centre):
    radii = 10 ** rng.uniform(-2.5, 0.5, centre.shape)
    axes = np.linalg.qr(rng.normal(size=(COUNT, SIZE, SIZE))).Q
    return (
        lambda points, scale: ellipsoid(points, centre * scale, radii * scale, axes),
        lambda point, i: reference_ellipsoid(point, centre[i], (axes[i] / radii[i]).T),
    )


def polytopes(rng, centre, matrix=None, room=None):
    matrix = rng.normal(size=(COUNT, FACES, SIZE)) if matrix is None else matrix
    room = rng.uniform(0.1, 1, (COUNT, FACES)) if room is None else room
    upper = np.einsum("bij,bj->bi", matrix, centre) + room
    row_scale = 10 ** rng.uniform(-6, 3, (COUNT, FACES))
    return (
        lambda points, scale: polytope(
            points, matrix * row_scale[..., None], upper * row_scale * scale
        ),
        lambda point, i: reference(point, matrix[i], upper[i]),
    )


def collinear_polytopes(rng, centre):
    """Three faces, each also repeated, nearly repeated and reversed."""
    faces = rng.normal(size=(COUNT, 3, SIZE))
    nearly = faces + 10 ** rng.uniform(-8, -2) * rng.normal(size=faces.shape)
    room = np.tile(rng.uniform(0.1, 1, (COUNT, 3)), 4)
    return polytopes(rng, centre, np.hstack([faces, faces, nearly, -faces]), room)


every_set = pytest.mark.parametrize(
    "draw", [boxes, balls, ellipsoids, polytopes, collinear_polytopes]
)


@every_set
@given(seed=st.integers(0, 2**32), scale=st.sampled_from([1e-6, 1e-3, 1.0, 1e3]))
def test_agrees_with_the_reference(draw, seed, scale):
    rng = np.random.default_rng(seed)
    centre = rng.normal(size=(COUNT, SIZE))
    ours, theirs = draw(rng, centre)
    points = centre + rng.normal(size=centre.shape) * 10 ** rng.uniform(-1, 1, (COUNT, 1))
    nearest = ours(points * scale, scale)
    expected = [theirs(point, i) for i, point in enumerate(points)]
    np.testing.assert_allclose(nearest / scale, expected, atol=2e-4)
    np.testing.assert_allclose(ours(np.array(nearest, float), scale), nearest, atol=1e-5 * scale)


@every_set
def test_safe_points_are_untouched_and_bad_points_get_no_target(draw):
    rng = np.random.default_rng(0)
    centre = rng.normal(size=(COUNT, SIZE))
    points = centre + rng.uniform(-1e-3, 1e-3, centre.shape)
    points[:3, 1] = np.nan, np.inf, -np.inf
    nearest = draw(rng, centre)[0](points, 1.0)
    assert np.isnan(nearest[:3]).all()
    np.testing.assert_array_equal(nearest[3:], points[3:].astype(np.float32))


@pytest.mark.parametrize(
    ("project", "arguments"),
    [
        (box, ([0, 1], [1, 0])),
        (box, ([0, np.nan], 1)),
        (box, (np.inf, np.inf)),
        (ball, (0, -1)),
        (ball, (0, np.nan)),
        (ball, (np.inf, 1)),
        (ellipsoid, (0, [1, -1])),
        (ellipsoid, (np.nan, 1)),
        (ellipsoid, (0, 1, [[1, 1], [0, 1]])),
        (polytope, ([[1, 0], [-1, 0]], [0, -1e-3])),
        (polytope, ([[1, 0], [0, 1], [-1, -1]], [0, 0, -1])),
        (polytope, ([[1, 0], [0, 0]], [1, -1e-12])),
        (polytope, ([[1, 0]], [0], [1])),
        (polytope, ([[1, np.nan]], [1])),
        (polytope, ([[1, np.inf]], [1])),
        (polytope, ([[1, 0]], [np.nan])),
        (polytope, ([[1, 0]], [-np.inf])),
    ],
)
def test_an_empty_or_broken_set_gives_no_target(project, arguments):
    points = np.array([[0.0, 0.0], [3.0, -2.0]])
    assert np.isnan(project(points, *(np.array(a, float) for a in arguments))).all()


@pytest.mark.parametrize(
    ("project", "arguments", "expected"),
    [
        (box, (-np.inf, [1, np.inf]), [1, 4]),
        (ball, ([1, 1], 0), [1, 1]),
        (ellipsoid, (0, [1, 0]), [1, 0]),
        (ellipsoid, (0, [5, 0]), [3, 0]),
        (ellipsoid, (0, 0), [0, 0]),
        (ellipsoid, (0, 1e-6), [6e-7, 8e-7]),
        (polytope, ([[1, 1]], [1], [1]), [0, 1]),
        (polytope, ([[1, 1], [-1, -1]], [1, -1]), [0, 1]),
        (polytope, ([[1, 0], [0, 1], [1, 1]], [1, 1, 2]), [1, 1]),
        (polytope, ([[1, 0], [0, 0], [0, 1]], [1, 0, np.inf]), [1, 4]),
        (polytope, ([[1, 0]], [np.inf], [5]), [5, 4]),
        (polytope, (np.zeros((0, 2)), []), [3, 4]),
    ],
)
def test_flat_padded_and_unbounded_sets(project, arguments, expected):
    nearest = project(np.array([[3.0, 4.0]]), *(np.array(a, float) for a in arguments))
    np.testing.assert_allclose(nearest, [expected], rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(
    ("move", "multipliers"),
    [([0, 0], [0, 0]), ([-2, 0], [2, 0]), ([-1, -0.5], [1, 0])],
    ids=["outside", "too deep", "along the face"],
)
def test_a_wrong_answer_from_the_solver_is_caught(monkeypatch, move, multipliers):
    monkeypatch.setattr(daqp, "solve", lambda *_, **__: (move, 0, 1, {"lam": multipliers}))
    assert np.isnan(project_polytope(np.array([[2.0, 0.0]]), np.eye(2), 1.0)).all()


def test_polytopes_under_vmap():
    points = np.random.default_rng(0).normal(size=(3, 5, 2))
    nearest = jax.vmap(lambda batch: project_polytope(batch, np.eye(2), 0.5, -0.5))(points)
    np.testing.assert_allclose(nearest, points.clip(-0.5, 0.5), atol=1e-6)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Needs a choice of cores.")
def test_a_large_batch_does_not_deadlock_on_one_core():
    program = """
import os
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
import jax, numpy as np
from safeclone.safety.convex import project_polytope
nearest = jax.jit(project_polytope)(np.ones((4000, 20)), np.eye(20), np.zeros((4000, 20)))
assert abs(np.asarray(nearest)).max() < 1e-6
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=300).returncode == 0


def test_wrong_shapes_are_named():
    with pytest.raises(InputError, match="points must have shape"):
        project_box(np.zeros(3), 0, 1)
    with pytest.raises(InputError, match=r"radii must have shape \(2,\) or \(5, 2\)"):
        project_ellipsoid(np.zeros((5, 2)), 0, np.ones(3))
    with pytest.raises(InputError, match="matrix must have shape"):
        project_polytope(np.zeros((5, 2)), np.eye(3), 1)
