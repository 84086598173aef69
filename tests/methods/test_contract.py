"""What every update rule promises."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safeclone.methods import Budget, Cloning, Fused, Interleaved, PrimalDual, Problem, safety_loss
from safeclone.safety.convex import project_ball

pytestmark = pytest.mark.usefixtures("exact_products")

STATES = np.random.default_rng(0).uniform(-1, 1, (32, 2)).astype(np.float32)
BATCH = STATES, 2 * STATES
TIGHT, ROOMY, EMPTY = ((STATES, np.float32(radius)) for radius in (0.5, 1e3, -1))
PARAMS = {"linear": eqx.nn.Linear(2, 2, key=jax.random.key(0)), "gain": [(jnp.ones(2), None)]}
PLAIN = optax.identity()


def act(params, states):
    return jax.vmap(lambda state: params["linear"](state) * params["gain"][0][0])(states)


PROBLEM = Problem(
    loss=lambda params, batch: jnp.mean(jnp.sum((act(params, batch[0]) - batch[1]) ** 2, 1)) / 2,
    outputs=lambda params, safety: act(params, safety[0]),
    project=lambda outputs, safety: project_ball(outputs, 0, safety[1]),
)

SAFE = {
    "interleaved": (Interleaved, {}),
    "fixed targets": (Interleaved, {"refresh": False}),
    "own safety rate": (Interleaved, {"safety_rate": 0.1}),
    "fused": (Fused, {}),
    "normalised": (Fused, {"normalise": True}),
    "primal-dual": (PrimalDual, {}),
}
safe_methods = pytest.mark.parametrize("name", SAFE)
all_methods = pytest.mark.parametrize("name", [*SAFE, "cloning"])


def make(name, weight=2.0, budget=None, problem=PROBLEM, direction=PLAIN):
    if name == "cloning":
        return Cloning(problem, direction)
    kind, options = SAFE[name]
    budget = Budget(constant=1) if budget is None else budget
    return kind(problem, direction, budget=budget, safety_weight=weight, **options)


@jax.jit
def advance(method, state, safety, rate):
    return method.step(state, BATCH, safety, rate)


def train(method, safety, iterations, rate=0.1, state=None):
    state = method.init(PARAMS) if state is None else state
    for _ in range(iterations):
        state, info = advance(method, state, safety, rate)
    return state, info


@safe_methods
@pytest.mark.parametrize("safety", [ROOMY, EMPTY], ids=["all safe", "no target"])
def test_nothing_to_correct_leaves_cloning(name, safety):
    state, info = train(make(name, weight=3.0), safety, 3)
    cloned, _ = train(make("cloning"), safety, 3, rate=0.025 if name == "normalised" else 0.1)
    assert eqx.tree_equal(state.params, cloned.params, rtol=1e-6)
    assert info.safety_loss == info.corrected == 0


@pytest.mark.parametrize("safety", [ROOMY, EMPTY], ids=["all safe", "no target"])
def test_nothing_to_correct_has_exactly_zero_gradient(safety):
    gradient = jax.jit(jax.grad(lambda params: safety_loss(PROBLEM, params, safety)[0]))(PARAMS)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


@safe_methods
def test_ends_safer_than_cloning_and_better_than_it_began(name):
    ours, cloned = (train(make(n), TIGHT, 150)[0].params for n in (name, "cloning"))
    assert safety_loss(PROBLEM, ours, TIGHT)[0] < safety_loss(PROBLEM, cloned, TIGHT)[0] / 3
    assert PROBLEM.loss(ours, BATCH) < PROBLEM.loss(PARAMS, BATCH)


@all_methods
def test_settings_cause_no_new_trace(name):
    traces = []

    def loss(params, batch):
        traces.append(None)
        return PROBLEM.loss(params, batch)

    problem, adam = PROBLEM._replace(loss=loss), optax.scale_by_adam()
    state, _ = train(make(name, problem=problem, direction=adam), TIGHT, 1)
    first = len(traces)
    for weight, budget, rate in [(10, Budget(growth=2), 0.01), (0.1, Budget(constant=7), 1e-3)]:
        state, _ = train(make(name, weight, budget, problem, adam), TIGHT, 5, rate, state)
    assert len(traces) == first > 0


@all_methods
def test_the_state_is_all_that_resuming_needs(name):
    method = make(name, budget=Budget(growth=1.5))
    saved = jax.tree.map(np.asarray, train(method, TIGHT, 3)[0])
    resumed, _ = train(method, TIGHT, 4, state=saved)
    assert eqx.tree_equal(resumed, train(method, TIGHT, 7)[0])
    assert jax.tree.structure(resumed) == jax.tree.structure(method.init(PARAMS))


@all_methods
def test_gradient_steps_are_counted(name):
    state, _ = train(make(name, budget=Budget(growth=2)), TIGHT, 20)
    blocks = np.ceil(2 * np.log(np.arange(20) + 2)).sum()
    expected = 20 if name == "cloning" else blocks + 20 * (SAFE[name][0] is Interleaved)
    assert (state.iteration, state.gradient_steps) == (20, expected)


@pytest.mark.parametrize(("name", "corrects_last"), [("interleaved", 1), ("fixed targets", 0)])
def test_each_refreshed_step_draws_its_own_states(name, corrects_last):
    method = make(name, budget=Budget(constant=3))

    def draw(index):
        return STATES, jnp.where(index == 2, 0.0, 1e3)

    _, info = jax.jit(lambda state: method.step(state, BATCH, draw, 0.1))(method.init(PARAMS))
    assert info.corrected == corrects_last


def test_the_multiplier_rises_only_while_outputs_are_unsafe():
    assert train(make("primal-dual"), TIGHT, 20)[0].multiplier > 0
    assert train(make("primal-dual"), ROOMY, 20)[0].multiplier == 0
