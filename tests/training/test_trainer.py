from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pydantic import ValidationError

import safeclone as sc
from safeclone.rollout import rollout
from safeclone.training.probes import probe
from safeclone.training.settings import METHODS


def violating(task, policy):
    return sc.evaluate(task, policy, episodes=1000).violating


def test_the_default_is_safe_where_its_expert_and_cloning_are_not(task, fit):
    (ours, summary), (cloned, _) = fit(task), fit(task, method="cloning")
    assert violating(task, cloned) > 20
    assert violating(task, ours) == 0
    starts = task.system.sample_starts(np.random.default_rng(0), 1000)
    easy = starts[~rollout(task.system, cloned, starts, task.steps).violating]
    costs = [sc.evaluate(task, policy, easy).metrics["cost"] for policy in (ours, cloned)]
    assert costs[0] < 1.05 * costs[1]
    assert summary["safety_states"] > 0
    assert summary["corrected_labels"] > 0
    assert summary["stopped"].startswith(("Failures stopped", "The budget ended"))
    assert "no terminal constraint" in summary["notes"][0]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_under_the_papers_recipe(task, fit, method):
    _, summary = fit(task, method=method, recipe="paper", rounds=2, epochs=2, iterations=200)
    first, second = summary["history"]
    assert second["loss"] < first["loss"]
    assert summary["safety_states"] == (0 if "cloning" in method else summary["labels"])


@pytest.mark.parametrize(
    ("changes", "failing", "rounds"),
    [
        ({}, 0, 4),
        ({}, 0.001, 5),
        ({}, 0.01, 9),
        ({"extra_rounds": 3}, 0.001, 7),
        ({"extra_rounds": 0}, 0.01, 4),
        ({"method": "cloning"}, 0.01, 4),
    ],
)
def test_extra_rounds_follow_the_failures_unless_they_are_set(changes, failing, rounds):
    assert sc.Settings(rounds=4, **changes).budget(failing) == rounds


def test_a_step_repeats_and_leaves_its_state_alone(task, small):
    trainer = sc.Trainer(task, sc.Settings(**small))
    state = trainer.step(trainer.init())
    before = jax.tree.map(np.array, state)
    first, second = trainer.step(state), trainer.step(state)
    jax.tree.map(np.testing.assert_array_equal, (state, first), (before, second))


def test_long_episodes_get_more_rounds_unless_those_are_set():
    assert [sc.Settings().sized(steps).rounds for steps in (160, 500, 501)] == [5, 5, 12]
    assert sc.Settings(rounds=3).sized(2000).rounds == 3


def test_probes_of_a_long_task_still_try_many_starts(task):
    def tried(steps):
        long, rng = replace(task, steps=steps), np.random.default_rng(0)
        runs = probe(long, lambda x: 0 * x[:, :1], None, rng, 64, 0.1, 0, robust=True)
        return [run.actions.shape[:2] for run in runs]

    assert tried(100) == [(32, 100), (32, 100)]
    assert tried(400) == [(8, 400), (8, 400), (96, 2 * task.horizon)]


def test_a_log_with_unsafe_actions_gives_a_safe_policy(task, fit):
    starts = task.system.sample_starts(np.random.default_rng(0), 100)
    log = rollout(task.system, jax.jit(jax.vmap(task.expert)), starts, 60)
    assert log.violating.any()
    data = log.states[:, :-1].reshape(-1, 2), log.actions.reshape(-1, 1)
    policy, summary = fit(replace(task, expert=None, cost=None), data)
    assert violating(task, policy) == 0
    assert "6,000 rows cover" in summary["notes"][-1]


def wall(**changes):
    given = {
        "step": lambda x, u: x + 0.2 * u,
        "constraints": lambda x: {"wall": x[0] - 1},
        "action_limits": (-1, 1),
        "starts": (-1, 0.9),
    }
    return sc.Task(sc.System(**given | changes), expert=lambda x: 1.3 - x, steps=12, horizon=2)


def simulator(x, u):
    return np.array([float(x[0]) + 0.2 * float(u[0])])


def project(x, u):
    return jnp.minimum(u, (0.95 - x) / 0.2)


@pytest.mark.parametrize(
    "black_box",
    [
        wall(step=simulator, black_box=True, model=lambda x, u: x + 0.19 * u),
        replace(wall(step=simulator, black_box=True), project=project),
    ],
    ids=["model", "projection"],
)
def test_a_black_box_trains_safely(black_box, fit):
    policy, _ = fit(black_box, rounds=3, episodes=16)
    assert violating(black_box, policy) == 0
    assert policy([0.0])[0] > 0.8


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (wall(step=lambda x, u: jnp.zeros(2)), r"step must give an array of shape \(1,\)"),
        (wall(step=simulator), "black_box=True"),
        (wall(step=lambda x, u: jnp.sqrt(x)), "dynamics are not finite"),
        (wall(starts=(0, 1.5)), "starts already violate 'wall'"),
        (wall(constraints=lambda x: {"wall": 1 - x[0]}), "sign is probably wrong"),
        (wall(step=simulator, black_box=True), "needs a JAX `model`"),
        (replace(wall(), backup=lambda x: jnp.ones(1), horizon=20), "backup recovers only 0%"),
        (replace(wall(), backup=jnp.negative, expert=lambda x: None), "expert failed on 100%"),
        (replace(wall(), expert=None), "needs an expert or a cost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_mistake_is_named_before_training(wrong, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Trainer(wrong)


def test_settings_past_a_limit_are_refused():
    with pytest.raises(ValidationError, match="the limit is 20,000,000"):
        sc.Settings(rounds=10_000, episodes=1000)
