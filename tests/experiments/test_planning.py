"""The planning problem against a plain simulation and a second solver, and its experiment."""

import json

import numpy as np
import optax
import pytest
from scipy.optimize import minimize

from safeclone import seeds
from safeclone.experiments import planning_problem as planning
from safeclone.experiments import reproduce
from safeclone.methods import Interleaved
from safeclone.methods.diagnostics import rms


def simulate(state, plan):
    speeds = state[1] + 0.1 * np.cumsum(plan)
    positions = state[0] + np.cumsum(0.1 * speeds - 0.005 * plan)
    return np.column_stack([positions, speeds])


@pytest.fixture(scope="module")
def sample():
    return planning.sample(seeds.stream(0, "planning states"), 200)


def test_the_optimum_is_the_cheapest_feasible_plan(sample):
    def cost(plan, state):
        return np.sum(simulate(state, plan) ** 2 * [1, 0.1]) + 0.1 * plan @ plan

    def room(plan, state):
        path = simulate(state, plan) / planning.STATE_LIMITS
        return 0.95 - np.r_[path, -path].ravel()

    for state, best in zip(sample.states[:4], sample.best, strict=False):
        found = minimize(
            cost,
            np.zeros(20),
            (state,),
            "SLSQP",
            bounds=[(-3, 3)] * 20,
            constraints={"type": "ineq", "fun": room, "args": (state,)},
            tol=1e-10,
        )
        np.testing.assert_allclose(best, found.x, atol=2e-3)


def test_scoring_tells_safe_plans_from_unsafe_ones(sample):
    def judge(plan):
        return planning.score(planning.Trained(plan, 0, None, None), sample, sample)

    def optimal(states):
        _, free, upper, lower = planning.plans(states)
        return planning.toys.optimum(planning.HESSIAN, free, planning.FACES, upper, lower)

    exact, free = judge(optimal), judge(lambda states: planning.plans(states).free)
    assert (exact["violating"], exact["overshooting"], exact["episodes"]) == (0, 0, 200)
    assert exact["distance"] < 1e-4
    assert free["overshooting"] > free["violating"] > 50


def test_more_whitened_features_come_nearer_to_the_optimum(sample):
    method = Interleaved(planning.WHITENED, optax.identity(), safety_rate=1.0)
    unconstrained = rms(planning.plans(sample.states).free - sample.best)
    shares = []
    for width in (64, 512):
        network = planning.Whitened(0, width, 1e-7)
        trained = network.train(method, sample.states, np.geomspace(1, 0.1, 100))
        shares.append(rms(trained.plan(sample.states) - sample.best) / unconstrained)
    assert shares[1] < 0.0165 < shares[0]


def test_the_quick_report(tmp_path):
    claims = reproduce("planning", tmp_path, quick=True)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(results["fused"]) == ["0", "10", "30", "100", "300", "1000"]
    assert list(results["interleaved"]) == ["1", "2", "4"]
    ours, rivals = results["whitened"]["interleaved"], results["whitened"]["fused"]
    assert all(rival["steps"] == ours["steps"] for rival in rivals.values())
    assert ours["violating"] == [0] < results["fused"]["0"]["violating"]
    # So short a run cannot come close, and the claim has to say so.
    assert not next(claim for claim in claims if "close to v*" in claim.claim).held
