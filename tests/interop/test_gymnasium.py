import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from safeclone import tasks
from safeclone.errors import InputError
from safeclone.interop.environment import TaskEnv
from safeclone.interop.gymnasium_model import gymnasium_step
from safeclone.rollout import rollout
from safeclone.system import System
from safeclone.task import Task


def pendulum(x, u):
    speed = jnp.clip(x[1] + 0.05 * (15 * jnp.sin(x[0]) + 3 * u[0]), -8, 8)
    return jnp.array([x[0] + 0.05 * speed, speed])


def system(step=pendulum, **options):
    return System(
        step=step,
        constraints=lambda x: jnp.abs(x[0]) - 0.5,
        action_limits=(-1, 1),
        starts=([-0.1, -0.1], [0.1, 0.1]),
        **options,
    )


def black_box(**accessors):
    step = gymnasium_step(gymnasium.make("Pendulum-v1", max_episode_steps=7), **accessors)
    return system(step, black_box=True, model=pendulum)


def balance(states):
    return -8 * states[..., :1] - 2 * states[..., 1:]


def test_an_environment_is_a_plant_for_many_episodes_at_once():
    starts = system().sample_starts(np.random.default_rng(0), 5)
    ours, theirs = (rollout(plant, balance, starts, 30) for plant in (system(), black_box()))
    np.testing.assert_allclose(theirs.states, ours.states, atol=1e-5)


def test_own_accessors():
    flipped = black_box(
        get_state=lambda env: env.state[::-1],
        set_state=lambda env, x: setattr(env, "state", x[::-1]),
    )
    x, u = np.array([0.3, -0.2]), np.array([0.5])
    np.testing.assert_allclose(flipped.step(x[::-1], u, {})[::-1], pendulum(x, u), atol=1e-6)


def test_unsuitable_environments_are_named():
    with pytest.raises(InputError, match="continuous"):
        gymnasium_step(gymnasium.make("CartPole-v1"))
    with pytest.raises(InputError, match="both"):
        black_box(get_state=lambda env: env.state)
    with pytest.raises(InputError, match="2 states"):
        black_box().step(np.zeros(3), np.zeros(1), {})


@pytest.mark.parametrize("build", [system, black_box])
def test_tasks_pass_the_checker(build):
    check_env(TaskEnv(Task(build(), cost=lambda x, u: x @ x)), skip_render_check=True)


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized space")  # actions are physical
@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_built_in_tasks_pass_the_checker(name):
    check_env(TaskEnv(tasks.load(name)), skip_render_check=True)


def test_the_environment_follows_the_rollout_and_is_truncated():
    task = Task(system(), cost=lambda x, u: u @ u, terminal_cost=lambda x: 5.0, steps=10)
    env = TaskEnv(task)
    state, _ = env.reset(seed=3)
    expected, total = rollout(task.system, balance, state[None], 10), 0
    for t in range(1, 11):
        state, reward, terminated, truncated, _ = env.step(balance(state))
        total += reward
        np.testing.assert_allclose(state, expected.states[0, t], atol=1e-6)
        assert (terminated, truncated) == (False, t == 10)
    assert total == pytest.approx(-np.square(expected.actions).sum() - 5)


@pytest.mark.parametrize(("start", "action"), [([0.49, 2], 0), ([0, 0], np.nan)])
def test_a_violation_ends_the_episode(start, action):
    env = TaskEnv(Task(system()), violation_penalty=10)
    env.reset(options={"state": start})
    state, reward, terminated, _, info = env.step([action])
    assert (reward, terminated, info["cost"]) == (-10, True, 1)
    assert state in env.observation_space
