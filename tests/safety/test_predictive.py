import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeclone as sc
from safeclone.safety import FilteredController, PredictiveFilter, Status, learn_backup


def brake(x):
    return -10 * x[len(x) // 2 :]


def point_mass(constraints, dimensions, horizon=8, **task):
    """Positions, then velocities. Only the first coordinate's thrust is uncertain."""

    def step(x, u, params):
        speed = x[dimensions:] + 0.2 * u.at[0].multiply(params["thrust"])
        return jnp.concatenate([x[:dimensions] + 0.2 * speed, speed])

    ones = np.ones(2 * dimensions)
    system = sc.System(
        step=step,
        constraints=constraints,
        action_limits=(-ones[:dimensions], ones[:dimensions]),
        starts=(-0.7 * ones, 0.7 * ones),
        params={"thrust": 1.0},
        uncertainty={"thrust": (0.5, 1.0)},
    )
    return sc.Task(system, horizon=horizon, steps=30, **task)


def guard(task, **options):
    return PredictiveFilter(task, lambda x: brake(x) / 2, **{"robust": False, **options})


WALL = point_mass(lambda x: {"wall": x[0] - 1}, 1)
BALL = point_mass(lambda x: {"ball": jnp.linalg.norm(x[:4]) - 1.2}, 4)
PILLAR = point_mass(lambda x: {"pillar": 0.25 - jnp.linalg.norm(x[:2])}, 2)
FILTERS = {"wall": guard(WALL), "four actions": guard(BALL), "not convex": guard(PILLAR)}


def doubtful(filter_, rng):
    """States and actions that are unsafe, where the backup's own action is comfortably safe."""
    states = filter_.system.sample_range(rng, 60_000)
    actions = rng.uniform(-1, 1, (60_000, len(filter_.system.actions))).astype("f")
    chosen = filter_.recoverable(states, 0.4) & (filter_.slack(states, actions) < -0.05)
    assert chosen.sum() > 50
    return states[chosen][:200], actions[chosen][:200]


@pytest.mark.parametrize("name", FILTERS)
def test_the_cached_projection_agrees_with_direct_simulation(name):
    filter_, rng = FILTERS[name], np.random.default_rng(0)
    states, actions = doubtful(filter_, rng)
    sets, feasible = filter_.build(states, actions)
    assert feasible.all()
    # The policy has moved a little since the set was built.
    actions = (actions + rng.normal(0, 0.05, actions.shape)).clip(-1, 1).astype("f")
    # A projection may stop a fifth short, and the next safety step closes in further.
    targets = np.asarray(filter_.projection(sets, filter_.projection(sets, actions)))
    assert (filter_.margins(states, targets)[:, 0] > 0).mean() >= 0.98
    assert np.quantile(filter_.slack(states, targets), 0.05) > -0.1

    tried = rng.uniform(-1, 1, (len(states), 500, actions.shape[1])).astype("f")
    slacks = filter_.slack(np.repeat(states, 500, axis=0), tried.reshape(-1, actions.shape[1]))
    distances = np.linalg.norm(tried - actions[:, None], axis=2)
    nearest = np.where(slacks.reshape(distances.shape) >= 0, distances, np.inf).min(axis=1)
    assert np.quantile(np.linalg.norm(targets - actions, axis=1) - nearest, 0.9) < 0.1
    assert filter_.false_safe_rate(rng, 500) < 0.02


def test_each_side_of_an_obstacle_is_kept():
    task = point_mass(PILLAR.system.constraints, 2, horizon=1)
    filter_ = PredictiveFilter(task, brake, margin=0, robust=False)
    # Only a swerve, to either side, misses the pillar in the next step.
    states = np.tile(np.array([-0.45, 0, 1.215, 0], "f"), (2, 1))
    actions = np.array([[-1, 0.3], [-1, -0.3]], "f")
    assert filter_.slack(states, actions * np.array([[1, 0]], "f")).max() < 0
    sets, feasible = filter_.build(states, actions * np.array([[1, 0]], "f"))
    targets = np.asarray(filter_.projection(sets, actions))
    assert feasible.all()
    assert targets[0, 1] > 0.4
    assert targets[1, 1] < -0.4


@pytest.mark.parametrize("name", FILTERS)
@given(seed=st.integers(0, 2**16))
def test_a_safe_action_is_untouched_and_a_corrected_one_is_safe(name, seed):
    filter_, rng = FILTERS[name], np.random.default_rng(seed)
    states = filter_.system.sample_range(rng, 32)
    wanted = rng.uniform(-1, 1, (32, len(filter_.system.actions))).astype("f")
    actions, status = filter_.filter(states, wanted)
    safe = filter_.slack(states, wanted) >= 0
    assert (status[safe] == Status.SAFE).all()
    assert np.array_equal(actions[status == Status.SAFE], wanted[status == Status.SAFE])
    assert (filter_.margins(states, actions)[status != Status.INFEASIBLE] >= -1e-5).all()


def test_every_status_is_reported():
    states = np.array([[0, 0], [0.8, 0.4], [0.99, 2], [np.nan, 0]], "f")
    actions, status = FILTERS["wall"].filter(states, np.ones((4, 1)))
    assert status.tolist() == [Status.SAFE, Status.CORRECTED, Status.INFEASIBLE, Status.NOT_FINITE]
    assert actions[2, 0] == -1
    assert np.isnan(actions[3, 0])


def test_a_terminal_constraint_sees_past_the_horizon():
    fast, push = np.array([[0, 1.5]], "f"), np.ones((1, 1), "f")
    short = point_mass(WALL.system.constraints, 1, horizon=2)
    stops = point_mass(
        WALL.system.constraints, 1, horizon=2, terminal=lambda x: x[0] + x[1] ** 2 / 2 - 1
    )
    assert guard(short).slack(fast, push) > 0 > guard(stops).slack(fast, push)


def test_declared_uncertainty_shrinks_the_safe_set():
    state, coast = np.array([[0.4, 0.8]], "f"), np.zeros((1, 1), "f")
    assert guard(WALL).slack(state, coast) > 0 > guard(WALL, robust=True).slack(state, coast)


def test_a_learned_backup_makes_a_reckless_controller_safe():
    filter_ = PredictiveFilter(WALL, learn_backup(WALL, steps=300))
    starts = WALL.system.sample_starts(np.random.default_rng(0), 100)
    starts = starts[filter_.recoverable(starts, 1.0)]
    assert len(starts) > 90

    def reckless(states):
        return np.where(states[:, 1:] < 0.5, 1.0, 0.0)

    guarded = FilteredController(reckless, filter_)
    assert sc.evaluate(WALL, reckless, starts).violating > 80
    assert sc.evaluate(WALL, guarded, starts).violating == 0
    assert 0 < guarded.summary()["corrected"] < 1
