"""SCPO: one projection against Clarabel, a step's growth with the weights, and the regression."""

import tracemalloc
from collections.abc import Iterator

import clarabel
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from timing import Row, timed

from safeclone import scpo, seeds
from safeclone.experiments import scpo_regression
from safeclone.scpo.region import Region, project


def conic(region: Region, pull: np.ndarray) -> np.ndarray:
    """The same projection by Clarabel, on (ξ, a, q) with a ≥ |ξ| and q ≥ ξᵀSξ."""
    width, half = len(pull), region.curvature[:, None] / 2
    eye, column, last = np.eye(width), np.zeros((width, 1)), np.eye(2 * width + 1)[-1]
    linear = np.block(
        [
            [region.changes, half * region.gram.diagonal(), half],
            [eye, -eye, column],
            [-eye, -eye, column],
        ]
    )
    root = np.pad(np.linalg.cholesky(region.gram).T, ((0, 0), (0, width + 1)))
    options = clarabel.DefaultSettings()
    options.verbose = False
    solver = clarabel.DefaultSolver(
        scipy.sparse.csc_matrix(np.triu(np.pad(region.gram, (0, width + 1)))),
        np.pad(-pull, (0, width + 1)),
        scipy.sparse.csc_matrix(np.vstack([linear, -last, -last, -2 * root])),
        np.concatenate([region.slack, np.zeros(2 * width), [1, -1], np.zeros(width)]),
        [clarabel.NonnegativeConeT(len(linear)), clarabel.SecondOrderConeT(width + 2)],
        options,
    )
    return np.array(solver.solve().x[:width])


def projection(width: int, count: int, repeats: int) -> Row:
    rng, ours, peer, gaps = seeds.stream("scpo benchmark", width), [], [], []
    for _ in range(repeats):
        bank, values = rng.normal(0, 0.01, (width, 200)), -rng.uniform(0.001, 0.2, count)
        samples = values[:, None] + rng.normal(size=(count, 200)) @ bank.T
        region = Region(values, samples, bank @ bank.T, rng.uniform(0.5, 2, count), np.zeros(count))
        pull = region.gram @ rng.normal(size=width)
        seconds, found = timed(lambda r=region, p=pull: project(r, r.gram, p).coefficients)
        others, expected = timed(lambda r=region, p=pull: conic(r, p))
        ours.append(seconds)
        peer.append(others)
        gaps.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return (
        f"One projection, {width} candidates and {count:,} constraints",
        f"{np.median(ours) * 1e3:.2f} ms",
        f"Clarabel: {np.median(peer) * 1e3:.1f} ms; the answers differ by {max(gaps):.0e}",
    )


def growth(size: int) -> Row:
    """A step at a fixed width. Memory is NumPy's peak; XLA holds one more copy of the bank."""
    rates = jnp.linspace(0.1, 10, size)
    problem = scpo.Problem(
        lambda x: jnp.mean(rates * (x - 1) ** 2),
        lambda x: jnp.mean(x.reshape(100, -1) ** 2, axis=1) - 0.25,
        jnp.zeros(size),
        bank_size=16,
    )
    state = scpo.init(problem)._replace(width=np.asarray(16))
    first, (state, _) = timed(lambda: scpo.step(problem, state))
    state = state._replace(width=np.asarray(16))
    seconds = np.median([timed(lambda: scpo.step(problem, state))[0] for _ in range(3)])
    tracemalloc.start()
    scpo.step(problem, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"One step, {size:,} weights, 16 candidates, 100 constraints",
        f"{seconds * 1e3:.0f} ms and {peak / 1e6:.1f} MB; the first takes {first:.1f} s",
        "",
    )


def regression() -> Row:
    seconds, run = timed(lambda: scpo_regression.train("sliding", 0, 6000))
    others, paper = timed(lambda: scpo_regression.train("paper", 0, 6000, 0.1, 32))
    return (
        "Constrained regression, up to 6,000 evaluations, with compiling",
        f"{seconds:.1f} s to an error of {run['loss'][-1]:.3f}",
        f"the paper's algorithm: {others:.1f} s to {paper['loss'][-1]:.3f}",
    )


def rows() -> Iterator[Row]:
    yield projection(16, 128, 30)
    yield projection(64, 4096, 3)
    yield from map(growth, (10_000, 100_000, 1_000_000, 3_000_000))
    yield regression()
