"""What `minimize` accepts, what it refuses, and how it fails."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safeclone import scpo
from safeclone.errors import InputError
from safeclone.executor import Processes
from safeclone.runs import checkpoint

START = np.zeros(3, np.float32)


def loss(x):
    return jnp.sum(np.array([1, 3, 9], np.float32) * (x - 2) ** 2)


def ball(x):
    return np.sum(np.asarray(x) ** 2) - 1


def test_the_callback_sees_every_accepted_iterate_and_evaluations_are_counted():
    calls, seen = [], []
    result = scpo.minimize(
        loss, lambda x: calls.append(x) or ball(x), START, steps=8, callback=seen.append, map=map
    )
    assert (result.stopped, result.steps, result.evaluations) == ("steps", 8, len(calls))
    assert len(seen) == np.count_nonzero(np.diff(result.history.loss)) > 3
    np.testing.assert_array_equal(seen[-1], result.params)
    assert result.values == {"constraint": ball(result.params)}
    assert "all of its steps" in repr(result)


@pytest.mark.parametrize("budget", [1, 2, 3, 11])
def test_the_budget_of_evaluations_is_never_passed(budget):
    result = scpo.minimize(loss, ball, START, steps=99, evaluations=budget)
    assert result.stopped == "evaluations"
    assert budget - 1 <= result.evaluations <= budget


def test_it_stops_when_it_stalls_or_the_batches_run_out():
    assert scpo.minimize(loss, ball, START, steps=999).stopped == "stalled"
    result = scpo.minimize(lambda x, b: b * loss(x), ball, START, steps=9, batches=[1.0, 2.0])
    assert (result.stopped, result.steps) == ("batches", 2)


def test_a_traceable_bank_is_one_call_and_the_constraint_is_never_differentiated():
    @jax.custom_jvp
    def opaque(x):
        return jnp.sum(x**2) - 1

    opaque.defjvp(lambda *_: pytest.fail("The constraint was differentiated."))
    calls = []
    result = scpo.minimize(
        loss, lambda x: calls.append(isinstance(x, np.ndarray)) or opaque(x), START, steps=5
    )
    assert calls.count(False) == 1
    assert calls.count(True) == result.evaluations - 5 * len(START)


def test_worker_processes_evaluate_the_banks():
    here = []

    def black_box(x):
        here.append(x)
        return np.sum(np.asarray(x) ** 2) - 1

    with Processes(1) as workers:
        result = scpo.minimize(loss, black_box, START, steps=4, map=workers.map)
    assert len(here) == result.evaluations - 4 * len(START)
    np.testing.assert_array_equal(result.params, scpo.minimize(loss, ball, START, steps=4).params)


@pytest.mark.parametrize("proposal", [None, optax.adam(0.1)])
def test_a_checkpoint_resumes_exactly_and_steps_give_what_minimize_does(tmp_path, proposal):
    problem = scpo.Problem(loss, ball, START, proposal=proposal)
    state = first = scpo.init(problem)
    for _ in range(3):
        state, _ = scpo.step(problem, state)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, first)
    checkpoint.save(tmp_path / "state", state)
    state = checkpoint.load(tmp_path / "state", first)
    resumed, whole = (
        scpo.minimize(loss, ball, START, steps=7, proposal=proposal, state=begin)
        for begin in (state, None)
    )
    np.testing.assert_array_equal(resumed.params, whole.params)
    with pytest.raises(InputError, match="infeasible"):
        scpo.minimize(loss, lambda x: ball(x) + 1, START, steps=7, state=state)
    with pytest.raises(InputError, match="other weights, constraints or settings"):
        scpo.minimize(loss, ball, START, steps=7, state=state, bank_size=4)


def test_a_pytree_keeps_its_structure_and_types_and_is_feasible_in_them():
    params = {
        "layer": eqx.nn.Linear(2, 1, key=jax.random.key(0)),
        "half": jnp.zeros(2, jnp.bfloat16),
        "double": np.zeros(1),
        "fixed": (np.arange(2), "name"),
    }

    def weights(params):
        return params["layer"].weight[0], params["half"], params["double"]

    def total(params):
        return sum(np.asarray(part, float).sum() for part in weights(params)) - 2.3

    def distance(params):
        return sum(jnp.sum((part.astype(np.float32) - 1) ** 2) for part in weights(params))

    result = scpo.minimize(distance, total, params, steps=20)
    assert jax.tree.structure(result.params) == jax.tree.structure(params)
    assert [x.dtype for x in weights(result.params)] == [x.dtype for x in weights(params)]
    assert result.params["fixed"][1] == "name"
    assert total(result.params) <= 0
    assert result.loss < 0.6 * result.history.loss[0]


@pytest.mark.parametrize(("value", "said"), [(0.25, "0.25"), (np.nan, "not finite")])
def test_an_infeasible_start_is_refused_by_name(value, said):
    with pytest.raises(InputError, match=rf"speed\[1\] is {said}"):
        scpo.minimize(loss, lambda x: {"wall": -1.0, "speed": [-1, value]}, START, steps=1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_infeasible(bad):
    result = scpo.minimize(loss, lambda x: -1.0 if ball(x) <= 0 else bad, START, steps=30)
    assert -0.1 < ball(result.params) <= 0


def test_the_update_is_zero_when_the_retries_run_out():
    problem = scpo.Problem(loss, lambda x: 1.0 if x.any() else -1.0, START, retries=2, map=map)
    before = scpo.init(problem)
    problem.sample = lambda _, updates: -np.ones((len(updates), 1))  # a bank that hides the wall
    after, info = scpo.step(problem, before)
    assert (info.accepted, info.rejections, after.stalls) == (False, 3, 1)
    np.testing.assert_array_equal(after.weights, before.weights)


def test_the_trust_radius_bounds_every_update():
    seen = [START]
    scpo.minimize(loss, ball, START, steps=9, trust_radius=0.05, callback=seen.append)
    assert 0.04 < np.linalg.norm(np.diff(seen, axis=0), axis=1).max() <= 0.05 + 1e-6


@pytest.mark.parametrize(
    ("kind", "stopped"), [(ZeroDivisionError, "error"), (KeyboardInterrupt, "interrupted")]
)
def test_the_last_feasible_weights_survive_an_exception(kind, stopped):
    seen = []

    def failing(x):
        if len(seen) == 2:
            raise kind
        return ball(x)

    with pytest.raises(kind) as caught:
        scpo.minimize(loss, failing, START, steps=50, callback=seen.append)
    assert caught.value.scpo_result.stopped == stopped
    np.testing.assert_array_equal(caught.value.scpo_result.params, seen[-1])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"bank_sise": 3}, "Did you mean 'bank_size'"),
        ({"bank_size": 10**6}, "from 1 to 256"),
        ({"algorithm": "papr"}, "Did you mean 'paper'"),
        ({"proposal": "adam"}, "Optax"),
        ({"curvature": [1, 2]}, "2 bounds for 1 constraints"),
        ({"curvature": -1}, "not negative"),
        ({"trust_radius": np.nan}, "trust_radius"),
        ({"batches": []}, "empty"),
        ({"params": np.zeros(3, int)}, "no floating-point"),
        ({"params": START + np.nan}, "not finite"),
        ({"loss": lambda x: x}, "one number"),
        ({"loss": lambda x: jnp.sqrt(x).sum()}, "gradient is not finite"),
        ({"loss": lambda x: np.asarray(x).sum()}, "jax.numpy"),
        ({"constraints": lambda x: ball(x) < 0}, "must be numbers"),
        ({"constraints": lambda x: []}, "no values"),
        ({"constraints": lambda x: -np.ones(1 + bool(x.any()))}, "1 values, then 2"),
    ],
)
def test_bad_input_is_named(change, said):
    with pytest.raises(InputError, match=said):
        scpo.minimize(**{"loss": loss, "constraints": ball, "params": START, "steps": 1} | change)
