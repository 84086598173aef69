"""Batched convex projections, against solving each point with Clarabel."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import clarabel
import jax
import numpy as np
from scipy import sparse
from timing import Row, seconds

from safeclone import seeds
from safeclone.experiments import planning_problem as planning
from safeclone.safety.convex import project_ellipsoid, project_polytope

PEER_POINTS = 200


def with_clarabel(
    points: np.ndarray, matrix: np.ndarray, bounds: np.ndarray, cone: type
) -> tuple[float, np.ndarray]:
    """Seconds a point, and the nearest x with `bounds - matrix @ x` in the cone.

    One solver is set up and then updated, which is Clarabel's fastest way through a batch.
    """
    settings = clarabel.DefaultSettings()
    settings.verbose = settings.presolve_enable = False
    identity, matrix = sparse.identity(points.shape[1], format="csc"), sparse.csc_matrix(matrix)
    cones = [cone(bounds.shape[1])]
    solver = clarabel.DefaultSolver(identity, -points[0], matrix, bounds[0], cones, settings)
    start, nearest = time.perf_counter(), []
    for point, bound in zip(points[:PEER_POINTS], bounds, strict=False):
        solver.update(q=-point, b=bound)
        nearest.append(solver.solve().x)
    return (time.perf_counter() - start) / len(nearest), np.array(nearest)


def compare(what: str, project: Callable, arguments: tuple, peer: tuple[float, np.ndarray]) -> Row:
    count = len(arguments[0])
    call = partial(jax.jit(project), *jax.device_put(arguments))
    first = seconds(call, 1)
    ours = seconds(call, 5)
    error = abs(np.asarray(call())[:PEER_POINTS] - peer[1]).max()
    return (
        f"Project onto {what}, a point in a batch of {count:,}",
        f"{ours / count * 1e6:.2f} µs, after compiling for {first - ours:.2f} s",
        f"Clarabel: {peer[0] * 1e6:.0f} µs; answers differ by at most {error:.0e}",
    )


def rows() -> Iterator[Row]:
    rng = seeds.stream("projection benchmark")
    for count in (64, 10_000):
        _, free, upper, lower = planning.plans(planning.sample(rng, count).states)
        faces, bounds = np.vstack([planning.FACES, -planning.FACES]), np.hstack([upper, -lower])
        yield compare(
            "the planning polytope (20 variables, 120 faces)",
            project_polytope,
            (free, planning.FACES, upper, lower),
            with_clarabel(free, faces, bounds, clarabel.NonnegativeConeT),
        )
        points, radii = rng.normal(size=(count, 4)), np.array([0.1, 0.5, 1, 2])
        matrix = np.vstack([np.zeros(4), np.diag(1 / radii)])
        bounds = np.tile(np.eye(5)[0], (count, 1))
        yield compare(
            "an ellipsoid (4 variables)",
            project_ellipsoid,
            (points, 0.0, radii),
            with_clarabel(points, matrix, bounds, clarabel.SecondOrderConeT),
        )
