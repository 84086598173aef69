import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeclone as sc
from safeclone import fastmath, seeds
from safeclone.batching import batched, together
from safeclone.rollout import rollout


def integrator(**changes):
    given = {
        "step": lambda x, u: x + u,
        "constraints": lambda x: {"wall": x[0] - 3},
        "action_limits": (-1, 1),
        "starts": (-1, 1),
        "dt": 0.1,
    }
    return sc.System(**{**given, **changes})


def applied(system, commands, **disturbance):
    """What reaches the integrator, step by step."""
    queue, start = iter(commands), np.zeros((1, len(system.states)))
    run = rollout(
        system, lambda _: [[next(queue)]], start, len(commands), sc.Disturbance(**disturbance)
    )
    return np.diff(run.states[0, :, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_limits": (1, -1)}, "low <= high"),
        ({"action_limits": (1, 1)}, "no range"),
        ({"starts": ([0, 0], [1])}, "one length"),
        ({"constraints": lambda x: {}}, "constraints"),
        ({"constraints": lambda x: np.sin(x)}, "jax.numpy"),
        ({"params": {"mass": 1}, "uncertainty": {"mas": (1, 2)}}, "mass"),
    ],
)
def test_a_wrong_system_is_refused(changes, message):
    with pytest.raises(sc.InputError, match=message):
        integrator(**changes)


def test_actions_are_clipped_and_delayed():
    np.testing.assert_allclose(applied(integrator(), [5, -5, 0.5]), [1, -1, 0.5])
    np.testing.assert_allclose(applied(integrator(), [1, -1, 0.5], delay=1), [1, 1, -1])


def test_a_state_that_is_not_finite_violates():
    system = integrator(step=lambda x, u: jnp.sqrt(x + u))
    run = rollout(system, lambda x: -np.ones_like(x), np.array([[0.5], [1.0]]), 1)
    assert run.violating.tolist() == [True, False]


@pytest.mark.parametrize("black_box", [False, True])
def test_actuators(black_box):
    system = integrator(black_box=black_box)
    np.testing.assert_allclose(applied(sc.with_delay(system, 2), [1, -1, 0, 0]), [0, 0, 1, -1])
    limited = applied(sc.with_rate_limit(system, 4), [1, 1, 1, -1])
    np.testing.assert_allclose(limited, [0.4, 0.8, 1, 0.6], atol=1e-6)
    lagging = applied(sc.with_lag(system, 0.2), [1, 1, 1])
    np.testing.assert_allclose(lagging, 1 - np.exp(-np.arange(1, 4) / 2), atol=1e-6)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_integration_has_its_order(order):
    def error(substeps):
        step = sc.discretize(lambda x, u: -x, 2.0, substeps=substeps, order=order)
        return abs(float(step(jnp.ones(1), jnp.zeros(1))[0]) - np.exp(-2))

    assert np.log2(error(5) / error(10)) == pytest.approx(order, abs=0.4)


@given(st.floats(-50, 50, width=32, allow_subnormal=False))
def test_fast_mathematics_is_accurate(x):
    for name in ("sin", "cos", "arctan"):
        assert getattr(fastmath, name)(jnp.float32(x)) == pytest.approx(
            getattr(np, name)(x), abs=1e-5
        )


@given(st.floats(width=32, allow_subnormal=False))
def test_computing_once_changes_no_value_and_no_derivative(x):
    x = jnp.full(3, x)
    np.testing.assert_array_equal(jax.jit(jax.vmap(fastmath.once))(x), x)
    for derivative in (jax.jacfwd, jax.jacrev):
        assert np.array_equal(jax.jit(derivative(lambda x: fastmath.once(2 * x)))(x), 2 * np.eye(3))


def test_no_batch_size_causes_a_new_trace():
    traces = []
    double = batched(lambda x: traces.append(1) or 2 * x, chunk=8)
    for count in (0, 1, 8, 9, 100):
        rows = np.arange(count, dtype="f")
        assert np.array_equal(double(rows), 2 * rows)
    assert len(traces) == 1


def test_calls_that_overlap_keep_their_order_and_their_errors():
    assert together([lambda: 1, lambda: 2, lambda: 3]) == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        together([lambda: 1, lambda: 1 / 0])


@given(st.integers(0, 2**31))
def test_no_seed_trains_on_the_evaluation_stream(seed):
    first = seeds.stream("evaluation", "nominal").random()
    assert all(seeds.stream(seed, part).random() != first for part in ("nominal", "validation"))


@pytest.mark.parametrize("steps", [1, 8, 13])
def test_the_compiled_loop_agrees_with_the_loop_in_python(steps):
    system = sc.System(
        step=lambda x, u, params: x + params["gain"] * u,
        constraints=lambda x: x - 1,
        action_limits=([-1, -1], [1, 1]),
        starts=([-1, -1], [1, 1]),
        params={"gain": 0.2},
    )
    signals = {"states": system.states, "actions": system.actions}
    policy = sc.Policy.trace(
        lambda w, x: w - 3 * x, np.ones(2, "f"), low=[-2, -2], high=[2, 2], **signals
    )
    upset = sc.Disturbance(action_noise=0.3, sensor_noise=0.5, scale={"gain": 1.5})
    starts = system.sample_starts(np.random.default_rng(0), 300)
    compiled, plain = (
        rollout(system, controller, starts, steps, upset)
        for controller in (policy, policy.__call__)
    )
    assert compiled.actions.shape == (300, steps, 2)
    assert np.allclose(compiled.states, plain.states, atol=1e-5)
    assert np.allclose(compiled.actions, plain.actions, atol=1e-5)


def test_a_matrix_model_keeps_single_precision_on_any_device():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(32, 32)) / 8, rng.normal(size=(32, 1))
    system = sc.System(
        step=lambda x, u: a.astype(np.float32) @ x + b.astype(np.float32) @ u,
        constraints=lambda x: {"wall": x[0] - 9},
        action_limits=(-1, 1),
        starts=(-np.ones(32), np.ones(32)),
    )
    states, actions = system.sample_starts(rng, 512), np.ones((512, 1), np.float32)
    reached = system.advance(system.params, states, actions)
    np.testing.assert_allclose(reached, states @ a.T + actions @ b.T, atol=1e-5)
