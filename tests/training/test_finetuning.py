from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import safeclone as sc
from safeclone.rollout import rollout
from safeclone.training.finetuning import Finetuner


def line(**changes):
    """The cost draws a cart to a point beyond the wall."""
    system = sc.System(
        **{
            "step": lambda x, u: x + 0.2 * u,
            "constraints": lambda x: {"wall": x[0] - 1},
            "action_limits": (-1, 1),
            "starts": (-1, 0.5),
            **changes,
        }
    )
    return sc.Task(
        system,
        cost=lambda x, u: (x[0] - 1.5) ** 2,
        steps=12,
        horizon=4,
        banks={"nominal": sc.Bank(episodes=200), "noisy": sc.Bank(episodes=10)},
    )


def aiming_at(goal):
    # The factor makes the few steps that a test can afford count.
    return sc.Policy.trace(
        lambda weights, x: 2 * (20 * weights["goal"] - x),
        {"goal": jnp.full(1, goal / 20)},
        states=["state_0"],
        actions=["action_0"],
        low=-1,
        high=1,
    )


def test_the_cost_falls_and_the_wall_holds(tmp_path):
    task, start = line(), aiming_at(0.2)
    result = sc.finetune(task, start, out=tmp_path / "run", rounds=4)
    assert result.safety.violating == 0
    assert result.safety.metrics["cost"] < 0.7 * sc.evaluate(task, start).metrics["cost"]
    assert sc.Result.read(tmp_path / "run").policy.weights["goal"] == result.policy.weights["goal"]
    with pytest.raises(sc.InputError, match="already exists"):
        sc.finetune(task, start, out=tmp_path / "run", rounds=4)


def test_the_margins_are_the_simulators_and_not_the_models():
    """The model feels a drag that the plant lacks, so its gradient leads through the wall."""
    task = line(
        step=lambda x, u: x + np.float32(0.2) * u,
        model=lambda x, u: x + 0.2 * (u - 0.9),
        black_box=True,
    )
    tuner = Finetuner(task, aiming_at(0.7), rounds=4)
    state, starts = tuner.init(), tuner.groups["nominal"].starts
    while not tuner.done(state):
        state = tuner.step(state)
        iterate = tuner.start.with_weights(tuner.problem.params(state.optimizer.weights))
        run = rollout(task.system, iterate, starts, task.steps)
        assert not run.violating.any()
    assert run.states.max() > 0.85


@pytest.mark.parametrize(
    ("task", "goal", "words"),
    [(line(), 1.3, "cannot make it so"), (replace(line(), cost=None), 0.2, "cost or objective")],
)
def test_what_cannot_be_tuned_is_refused(task, goal, words, tmp_path):
    with pytest.raises(sc.InputError, match=words):
        sc.finetune(task, aiming_at(goal), out=tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()
