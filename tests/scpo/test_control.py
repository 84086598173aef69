"""A residual on a frozen backup, on a damped pendulum."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from safeclone import scpo
from safeclone.errors import InputError
from safeclone.evaluation import evaluate
from safeclone.export.runtime import c_controller
from safeclone.policy import Policy
from safeclone.system import System
from safeclone.task import Task

STATES = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 2)).astype(np.float32)


def pendulum(xp=jnp, **options):
    return System(
        step=lambda x, u: x + 0.1 * xp.stack([x[1], xp.sin(x[0]) + u[0]]),
        constraints=lambda x: {"angle": jnp.abs(x[0]) - 1, "rate": jnp.abs(x[1]) - 2},
        action_limits=(-4, 4),
        starts=([-0.5, -0.5], [0.5, 0.5]),
        **options,
    )


def backup(x):
    return -(3 * x[:1] + 2 * x[1:])


@pytest.fixture(scope="module")
def residual():
    system = pendulum()
    value = scpo.cost_to_go(system, backup, [0, 0])
    return scpo.Residual(system, backup, value, 0.02, hidden=(8,))


@pytest.fixture(scope="module")
def constraints(residual):
    return residual.constraints(np.concatenate([STATES, [[0, 0]]]), steps=3)


@pytest.fixture(scope="module")
def trained(residual, constraints):
    def idleness(weights):
        return jnp.mean(jax.vmap(residual.act, (None, 0))(weights, STATES) ** 2)

    return scpo.minimize(idleness, constraints, residual.weights, steps=12, bank_size=8)


def test_the_start_is_the_backup_and_strictly_feasible(residual, constraints):
    actions = jax.vmap(residual.act, (None, 0))(residual.weights, STATES)
    np.testing.assert_array_equal(actions, jax.vmap(backup)(STATES))
    values = constraints(residual.weights)
    np.testing.assert_allclose(values["lyapunov"], -0.5, atol=1e-4)
    assert all(part.max() < 0 for part in values.values())


def test_constraints_that_no_weights_can_change_are_dropped(residual, constraints):
    values = constraints(residual.weights)
    assert values["invariance rate"].shape == (3, len(STATES))
    assert values["invariance angle"].shape == (2, len(STATES))


def test_an_idle_teacher_is_followed_only_as_far_as_stays_stable(residual, trained):
    assert trained.loss < 0.9 * trained.history.loss[0]
    assert max(trained.values.values()) > -0.05
    task = Task(residual.system, steps=200)
    assert evaluate(task, residual.policy(trained.params), episodes=100).violating == 0
    assert evaluate(task, lambda states: 0 * states[:, :1], episodes=100).violating > 90


def test_the_backup_acts_alone_near_the_target(residual, trained):
    near = STATES[0] / 100
    assert residual.act(trained.params, near) == backup(near)
    assert residual.act(trained.params, STATES[0]) != backup(STATES[0])


def test_it_saves_and_exports_like_any_policy(residual, trained, tmp_path):
    states = np.concatenate([STATES, STATES / 10, STATES * 10])
    expected = np.clip(jax.vmap(residual.act, (None, 0))(trained.params, states), -4, 4)
    residual.policy(trained.params).save(tmp_path / "policy.safetensors")
    policy = Policy.load(tmp_path / "policy.safetensors")
    policy.export_onnx(tmp_path / "policy.onnx")
    policy.export_c(tmp_path / "c")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for act in policy, lambda x: session.run(None, {"state": x})[0], c_controller(tmp_path / "c"):
        np.testing.assert_allclose(act(states), expected, atol=1e-4)


def test_a_black_box_gives_the_same_margins(residual):
    box = scpo.Residual(pendulum(np, black_box=True), backup, residual.lyapunov, 0.02)
    ours, theirs = (r.margins(lambda x: -4 * x[:1], STATES[:4], 2, 0.5) for r in (residual, box))
    assert ours["lyapunov"].max() > 0
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3)


def test_a_function_that_the_backup_does_not_lower_is_refused(residual):
    wrong = scpo.Residual(residual.system, backup, lambda x: x[0] ** 2, 1e-3, hidden=(8,))
    with pytest.raises(InputError, match=r"infeasible: lyapunov\[\d+\] is not finite"):
        scpo.minimize(lambda _: 0.0, wrong.constraints(STATES, 1), wrong.weights, steps=1, map=map)


def test_bad_input_is_named(residual):
    system, value = residual.system, residual.lyapunov
    for said, call in {
        "does not stabilise": lambda: scpo.cost_to_go(system, lambda x: x[:1], [0, 0]),
        "need the shapes": lambda: scpo.cost_to_go(system, backup, [0]),
        "inner must": lambda: scpo.Residual(system, backup, value, 0),
        "backup must give shape": lambda: scpo.Residual(system, lambda x: x, value, 1),
        "starts must have shape": lambda: residual.constraints(STATES[0]),
        "alone at every start": lambda: residual.constraints(STATES / 1000),
        "fraction must": lambda: residual.constraints(STATES, fraction=1)(residual.weights),
    }.items():
        with pytest.raises(InputError, match=said):
            call()
