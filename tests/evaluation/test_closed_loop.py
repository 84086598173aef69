import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from evaluation import cart
from evaluation.cart import TASK, coast, gentle
from hypothesis import given
from hypothesis import strategies as st

from safeclone import seeds
from safeclone.errors import InputError
from safeclone.evaluation import banks, closed_loop, evaluate, upper_bound
from safeclone.evaluation.bank import draw_starts
from safeclone.experts.base import Expert, Labels
from safeclone.rollout import Disturbance, rollout
from safeclone.tables import read_table
from safeclone.task import Bank, Metric, Task

SYSTEM = TASK.system
NOMINAL = banks(TASK)["nominal"]


@given(st.integers(1, 3000), st.integers(1, 40))
def test_the_count_is_that_of_the_closed_form(episodes, steps):
    position, speed = draw_starts(SYSTEM, NOMINAL, episodes).T
    reach = np.abs(position + speed * steps * cart.DT)
    result = evaluate(TASK, coast, episodes=episodes, steps=steps)
    assert (reach > 1 + 1e-5).sum() <= result.violating <= (reach > 1 - 1e-5).sum()
    assert sum(margin.violating for margin in result.margins.values()) == result.violating
    assert result.violation_upper_95 == upper_bound(result.violating, episodes)


def test_margins_stop_at_the_first_violation_and_metrics_leave_it_out():
    result = evaluate(TASK, coast, [[0.5, 0], [0.95, 1], [-0.25, 0]])
    assert (result.episodes, result.violating) == (3, 1)
    assert result.margins["right wall"].least == pytest.approx(-0.05, abs=1e-6)
    assert result.margins["left wall"].least == 0.75
    assert result.metrics == pytest.approx({"final_offset": 0.375, "cost": 30 * 0.15625})
    np.testing.assert_allclose(result.worst.states[:, 0, 0], [0.95, 0.5, -0.25])


def test_touching_a_constraint_is_safe():
    assert evaluate(TASK, coast, [[1, 0]]).violating == 0


def test_the_terminal_cost_counts_once():
    task = replace(TASK, terminal_cost=lambda state: 100 * state[0])
    assert evaluate(task, coast, [[0.5, 0]]).metrics["cost"] == pytest.approx(7.5 + 50)


def test_blocks_change_nothing(monkeypatch):
    whole = evaluate(TASK, coast, episodes=100)
    monkeypatch.setattr(closed_loop, "_BLOCK_EPISODES", 9)
    pieces = evaluate(TASK, coast, episodes=100)
    assert whole.violating > 0
    assert pieces.to_json() == whole.to_json()
    np.testing.assert_array_equal(pieces.worst.states, whole.worst.states)


def test_starts_are_shared_by_all_runs_and_held_out_from_training():
    starts = draw_starts(SYSTEM, NOMINAL, 500)
    np.testing.assert_array_equal(draw_starts(SYSTEM, NOMINAL, 20), starts[:20])
    for seed in range(3):
        training = SYSTEM.sample_starts(seeds.stream(seed, "starts"), 500)
        assert not {*map(tuple, training)} & {*map(tuple, starts)}
    digests = [
        evaluate(TASK, c, episodes=n).starts_digest
        for c, n in ((coast, 5), (gentle, 5), (coast, 6))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_the_noisy_bank_follows_the_tasks_own_nominal_one():
    own = Bank(lambda rng, count: np.zeros((count, 2)), steps=7, episodes=11)
    result = evaluate(replace(TASK, banks={"nominal": own}), coast, "noisy")
    assert (result.episodes, result.steps, result.disturbance.action_noise) == (11, 7, 0.05)
    assert not result.typical.states[:, 0].any()


def test_a_fixed_bank_is_never_repeated_to_tighten_its_bound():
    result = evaluate(TASK, coast, [[0, 0], [0.1, 0]], episodes=1000)
    assert result.episodes == 2
    assert "holds 2 starts" in result.warnings[0]
    assert "Only 1 of the 3 starts differ" in evaluate(TASK, coast, np.zeros((3, 2))).warnings[0]


def test_a_start_file_is_read_by_name_and_an_unsafe_row_counts(tmp_path):
    path = tmp_path / "starts.csv"
    path.write_text("speed (m/s),position\n0,0.5\n0,-1.5\n")
    result = evaluate(TASK, gentle, read_table(path, SYSTEM.states))
    assert (result.violating, result.unsafe_starts) == (1, 1)
    assert "start 2 breaks 'left wall'" in result.warnings[0]


def disturbed(controller, steps, **sizes):
    bank = Bank(np.zeros((8, 2)), steps, disturbance=Disturbance(**sizes))
    return evaluate(TASK, controller, bank).typical


def test_action_noise_has_its_size_and_is_clipped_again():
    assert disturbed(coast, 200, action_noise=0.1).actions.std() == pytest.approx(0.1, rel=0.06)
    saturated = disturbed(lambda states: coast(states) + 50, 200, action_noise=0.1).actions
    assert saturated.max() == 1
    assert (saturated < 1).mean() == pytest.approx(0.5, abs=0.05)


def test_sensor_noise_reaches_the_controller_and_not_the_plant():
    seen = []
    episodes = disturbed(lambda states: seen.append(states) or coast(states), 200, sensor_noise=2)
    assert not episodes.states.any()
    np.testing.assert_allclose(np.std(seen, axis=(0, 1)), 2 * SYSTEM.step_change, rtol=0.06)


def test_a_delay_holds_the_first_action():
    clock = iter(range(1, 10))
    actions = disturbed(lambda states: coast(states) + next(clock) / 10, 5, delay=2).actions
    np.testing.assert_allclose(actions[0, :, 0], [0.1, 0.1, 0.1, 0.2, 0.3])


def test_a_scaled_parameter_changes_the_plant():
    states = disturbed(lambda states: coast(states) + 1, 5, scale={"gain": 0.5}).states
    np.testing.assert_allclose(states[:, -1, 1], 0.25, rtol=1e-6)


def test_each_block_has_its_own_noise_and_all_of_it_repeats(monkeypatch):
    monkeypatch.setattr(closed_loop, "_BLOCK_EPISODES", 1)
    bank = Bank(np.zeros((3, 2)), disturbance=Disturbance(action_noise=0.1))
    first, second = (evaluate(TASK, coast, bank).least_margins for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 3


def test_an_action_that_is_not_finite_is_a_violation():
    result = evaluate(
        TASK, lambda states: np.where(states[:, :1] > 0, np.nan, 0), [[0.1, 0], [-0.1, 0]]
    )
    assert (result.violating, result.not_finite) == (1, 1)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["not_finite"] == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_state_that_is_not_finite_violates_though_no_constraint_reads_it(bad):
    task = Task(cart.system(step=lambda state, _: state.at[1].set(bad)), steps=3)
    result = evaluate(task, coast, episodes=4)
    assert (result.violating, result.not_finite) == (4, 4)
    assert result.margins["left wall"].least is None


def test_a_constraint_that_is_nan_violates():
    task = Task(cart.system(constraints=lambda x: {"root": -jnp.sqrt(x[0])}), steps=3)
    assert evaluate(task, coast, [[0.5, 0], [-0.5, 0]]).violating == 1


def test_a_black_box_gives_the_same_result():
    def step(state, action):
        return state + cart.DT * np.array([state[1] + cart.DT * action[0] / 2, action[0]])

    box = evaluate(Task(cart.system(step=step, black_box=True), steps=30), gentle, episodes=8)
    expected = rollout(SYSTEM, gentle, draw_starts(SYSTEM, NOMINAL, 8), 30)
    np.testing.assert_allclose(box.typical.states, expected.states, atol=1e-5)


def test_an_expert_starts_each_block_afresh(monkeypatch):
    monkeypatch.setattr(closed_loop, "_BLOCK_EPISODES", 4)
    begun = []

    class Counting(Expert):
        def start(self, system, episodes):
            begun.append(episodes)
            return lambda states: Labels(gentle(states), np.ones(episodes, bool))

    assert evaluate(TASK, Counting(), episodes=10).violating == 0
    assert begun == [4, 4, 2]


def test_json_has_the_fixed_keys_and_no_metric_can_hide_one():
    ones = Metric(lambda episodes: np.ones(len(episodes)))
    unfinished = Metric(lambda episodes: np.full(len(episodes), np.nan))
    task = replace(TASK, metrics={"violating": ones, "banks": ones, "lap_time": unfinished})
    data = evaluate(task, gentle, episodes=50).to_json()
    assert (data["episodes"], data["violating"], data["lap_time"]) == (50, 0, None)
    assert data["violation_upper_95"] == upper_bound(0, 50)
    assert "banks" not in data
    assert data["measures"]["violating"]["value"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bank": "nosy"}, "Did you mean 'noisy'"),
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 2.5}, "episodes must be"),
        ({"steps": -1}, "steps must be"),
        ({"episodes": 10**6, "steps": 10**5}, "over the limit"),
        ({"bank": [[0, 0, 0]]}, "rows of"),
        ({"bank": [[0, 0], [0]]}, "rows of numbers"),
        ({"bank": [["a", "b"]]}, "rows of numbers"),
        ({"bank": np.zeros((0, 2))}, "one or more rows"),
        ({"bank": [[0, 0], [0, 1e300]]}, "Start 2 has 'speed' = inf"),
        ({"bank": Bank(disturbance=Disturbance(scale={"grain": 2}))}, "Did you mean 'gain'"),
        ({"controller": lambda states: np.zeros(1)}, "batch of actions"),
        ({"task": replace(TASK, metrics={"one": Metric(len)})}, "one value an episode"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"task": TASK, "controller": gentle, "episodes": 4} | changes)
