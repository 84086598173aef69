"""Whole runs on random problems. Their data travel as the batch, so that JAX compiles once."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from safeclone import scpo

SEEDS = st.integers(0, 2**32 - 1)
PROPOSALS = {"model": None, "adam": optax.adam(0.1), "sgd": optax.sgd(0.05)}
VARIANTS = st.sampled_from(
    [("sliding", "model"), ("sliding", "adam"), ("paper", "sgd"), ("paper", "adam")]
)


def loss(x, data):
    matrix, target = data
    return ((matrix @ (x - target)) ** 2).sum() / 2


class Case:
    """A least-squares loss, and ellipsoids and half-spaces of any scale that hold the origin."""

    def __init__(self, seed, size=5, wavy=False):
        rng = np.random.default_rng(seed)
        count = rng.integers(1, 9)
        matrix = np.linalg.qr(rng.normal(size=(size, size)))[0] * 10 ** rng.uniform(-1, 0.5, size)
        self.data = matrix.astype(np.float32), rng.normal(0, 2, size).astype(np.float32)
        roots = rng.normal(size=(count, size, size)) * rng.choice([0, size**-0.5], (count, 1, 1))
        self.hessians, self.slopes = roots @ roots.swapaxes(1, 2), rng.normal(size=(count, size))
        self.margins, self.scale = rng.uniform(0.05, 1, count), 10 ** rng.uniform(-6, 3, count)
        self.waves = rng.normal(0, 3, (count, size)) * wavy
        norms = np.linalg.eigvalsh(self.hessians)[:, -1] + (self.waves**2).sum(axis=1)
        self.bounds, self.start = self.scale * norms, np.zeros(size, np.float32)

    def values(self, x):
        bowl = self.slopes @ x + self.hessians @ x @ x / 2
        return self.scale * (bowl + np.sin(self.waves @ x) - self.margins)

    def run(self, steps, variant=("sliding", "model"), **settings):
        """The last state, after checking that every iterate is feasible and none is worse."""
        options = {"algorithm": variant[0], "proposal": PROPOSALS[variant[1]], "map": map}
        problem = scpo.Problem(loss, self.values, self.start, **options, **settings)
        states = [scpo.init(problem, self.data)]
        while len(states) <= steps and states[-1].stalls < 10:
            states.append(scpo.step(problem, states[-1], self.data)[0])
        iterates = [problem.params(state.weights) for state in states]
        assert all(x.dtype == np.float32 and (self.values(x) <= 0).all() for x in iterates)
        losses = [loss(x.astype(float), self.data) for x in iterates]
        assert (np.diff(losses) <= 1e-9).all()
        assert losses[-1] < losses[0]
        return states[-1]


@given(SEEDS, VARIANTS, st.sampled_from([None, 0, 1e-4, 100]))
def test_every_iterate_is_feasible_whatever_the_bounds(seed, variant, factor):
    case = Case(seed, wavy=True)
    case.run(25, variant, curvature=None if factor is None else factor * case.bounds)


@given(SEEDS, VARIANTS, st.booleans())
def test_with_exact_bounds_the_recheck_never_fires(seed, variant, wavy):
    case = Case(seed, wavy=wavy)
    assert case.run(25, variant, curvature=case.bounds).rejections == 0


@given(SEEDS, st.sampled_from([2, 5, 20]))
def test_the_default_ends_within_a_hundredth_of_scipy(seed, size):
    case = Case(seed, size)
    best = scipy.optimize.minimize(
        loss,
        np.zeros(size),
        args=(case.data,),
        constraints={"type": "ineq", "fun": lambda x: -case.values(x) / case.scale},
        method="SLSQP",
        options={"maxiter": 500, "ftol": 1e-9},
    )
    assert case.values(best.x).max() <= 1e-6 * case.scale.max()
    assert case.run(100).loss == pytest.approx(best.fun, rel=0.01, abs=1e-6)


def test_a_bound_that_is_too_small_is_caught_and_tightened():
    def disk(x):
        return np.sum(np.square(x)) - 1

    result = scpo.minimize(
        lambda x: jnp.sum((x - 3) ** 2), disk, np.zeros(2, np.float32), steps=30, curvature=0
    )
    assert result.rejections > 0
    assert disk(result.params) <= 0
    np.testing.assert_allclose(result.params, 0.5**0.5, atol=0.01)


def test_a_linear_loss_reaches_the_far_side_of_a_ball_in_many_dimensions():
    pull = np.linspace(-1, 1, 200, dtype=np.float32)
    result = scpo.minimize(
        lambda x: x @ pull, lambda x: jnp.sum((x - 0.1) ** 2) - 4, jnp.zeros(200), steps=150
    )
    assert result.loss == pytest.approx(-2 * np.linalg.norm(pull), rel=0.01)


def test_minibatches_reach_the_constrained_mean():
    rng = np.random.default_rng(0)
    batches = (rng.normal([1, 0.3], 0.3, (16, 2)).astype(np.float32) for _ in itertools.count())
    result = scpo.minimize(
        lambda x, batch: jnp.mean((x[None] - batch) ** 2),
        lambda x: x[0] - 0.2,
        np.zeros(2, np.float32),
        steps=400,
        batches=batches,
    )
    np.testing.assert_allclose(result.params, [0.2, 0.3], atol=0.04)
