"""The built-in MPC against IPOPT, on problems that are written again here in CasADi."""

import casadi as ca
import jax.numpy as jnp
import numpy as np
import pytest

import safeclone as sc
from safeclone.experts.mpc import SOFTNESS

HORIZON, DT, WALL = 12, 0.1, 0.6
STARTS = np.array([[0, 0, 0.3, 1], [0, 0.3, 0.4, 1.2], [0, -0.5, -0.3, 0.5], [0, 0.1, 0, 2]], "f")


def unicycle(x, u, xp):
    return [
        x[0] + DT * x[3] * xp.cos(x[2]),
        x[1] + DT * x[3] * xp.sin(x[2]),
        x[2] + DT * x[3] * u[1],
        x[3] + DT * u[0],
    ]


def cost(x, u):
    """The target is beyond the wall, and the first action saturates."""
    return (x[1] - 1) ** 2 + (x[3] - 1.5) ** 2 + 0.02 * u[0] ** 2 + 0.1 * u[1] ** 2


def terminal_cost(x):
    return x[2] ** 2


@pytest.fixture(scope="module")
def system():
    return sc.System(
        step=lambda x, u: jnp.stack(unicycle(x, u, jnp)),
        constraints=lambda x: {"wall": x[1] - WALL},
        action_limits=([-1, -2], [1, 2]),
        starts=([0, -0.5, -0.5, 0.5], [1, 0.3, 0.5, 2]),
    )


@pytest.fixture(scope="module")
def mpc():
    return sc.MPC(cost, terminal_cost, horizon=HORIZON)


def ipopt(solver, start):
    actions, x, total = ca.SX.sym("u", 2, HORIZON), list(map(float, start)), 0
    for t in range(HORIZON):
        total += cost(x, actions[:, t])
        x = unicycle(x, actions[:, t], ca)
        excess = (x[1] - WALL) / float(solver.system.limit_change[0]) + solver.mpc.margin
        smooth = (excess + ca.sqrt(excess**2 + SOFTNESS**2)) / 2
        total += solver.cost_scale * solver.mpc.stiffness * smooth**2
    total += terminal_cost(x) - terminal_cost(start)
    quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    problem = ca.nlpsol("reference", "ipopt", {"x": ca.vec(actions), "f": total}, quiet)
    answer = problem(x0=0, lbx=[-1, -2] * HORIZON, ubx=[1, 2] * HORIZON)
    assert problem.stats()["success"]
    return answer["x"].full().reshape(HORIZON, 2), float(answer["f"])


def test_plans_match_ipopt(system, mpc):
    solver = mpc.solver(system)
    plan, ok = solver.solve(STARTS, iterations=40)
    plans, costs = zip(*(ipopt(solver, start) for start in STARTS), strict=True)
    assert ok.all()
    assert np.isclose(np.abs(np.array(plans)[:, 0, 0]), 1, atol=1e-4).any()
    np.testing.assert_allclose(plan.cost, costs, rtol=1e-3)
    np.testing.assert_allclose(system.from_unit(plan.actions), plans, atol=0.03)


def test_warm_started_labels_stay_near_ipopts(system, mpc):
    label, states = mpc.start(system, len(STARTS)), STARTS
    for _ in range(8):
        states = system.advance({}, states, label(states).actions)
    best = [ipopt(mpc.solver(system), state)[0][0] for state in states]
    np.testing.assert_allclose(label(states).actions, best, atol=0.05)


def test_a_failed_solve_is_flagged_and_harms_no_other(system, mpc):
    hopeless, broken = [0, 0.59, 1.5, 3], [0, np.nan, 0, 1]
    labels = mpc.start(system, 3)(np.array([STARTS[0], hopeless, broken], "f"))
    assert labels.ok.tolist() == [True, False, False]
    assert np.isfinite(labels.actions).all()
    np.testing.assert_allclose(labels.actions[0], mpc.start(system, 1)(STARTS[:1]).actions[0])
