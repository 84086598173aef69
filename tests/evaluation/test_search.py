import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluation import cart
from evaluation.cart import TASK, brake, can_stop, coast, gentle
from hypothesis import given
from hypothesis import strategies as st

from safeclone.evaluation import evaluate, search
from safeclone.evaluation.counterexamples import Finding
from safeclone.tables import read_table
from safeclone.task import Task


@pytest.fixture(scope="module")
def found():
    return search(TASK, gentle, can_stop, starts=512)


def test_the_policys_failures_come_first_and_are_told_from_doomed_starts(found):
    assert found.policy_failed
    assert 0 < found.policy_failures < found.violating
    verdicts = [each.verdict for each in found.counterexamples]
    assert verdicts == ["the policy failed"] * 3 + ["the backup could not recover either"]
    margins = [each.margin for each in found.counterexamples[:3]]
    assert margins == sorted(margins)
    starts = [list(each.start.values()) for each in found.counterexamples]
    assert [evaluate(TASK, brake, [start]).violating for start in starts] == [0, 0, 0, 1]


def test_each_saved_file_replays_exactly(found, tmp_path):
    for path, each in zip(found.save(tmp_path), found.counterexamples, strict=True):
        result = evaluate(TASK, gentle, read_table(path, TASK.system.states))
        assert result.violating == 1
        assert result.margins[each.constraint].least == each.margin
        np.testing.assert_array_equal(result.worst.states, each.episode.states)


def test_the_best_possible_controller_is_not_blamed(found, tmp_path):
    best = search(TASK, brake, can_stop, starts=512)
    assert not best.policy_failed
    assert best.violating > best.policy_failures == 0
    assert best.refined > 0
    assert best.closest.verdict == "no violation"
    found.save(tmp_path)
    assert best.save(tmp_path) == list(tmp_path.iterdir()) == [tmp_path / "start_1.csv"]


def test_without_a_backup_nothing_is_excused():
    result = search(TASK, brake, starts=128)
    assert result.policy_failed
    assert result.policy_failures is None
    assert "no backup was asked" in result.counterexamples[0].verdict


def pocket(radius):
    """A task that fails only from within `radius` of the state (0.3, 0.2)."""

    def step(state, _):
        return state.at[0].set(1 + radius - jnp.hypot(state[0] - 0.3, state[1] - 0.2))

    return Task(cart.system(step=step, operating_range=([0, 0], [0.5, 0.5])), steps=1)


def test_refining_finds_a_pocket_that_sampling_misses():
    result = search(pocket(0.002), coast, starts=1024)  # One start in 20,000 is in it.
    assert result.violating == 0
    assert result.counterexamples[0].origin == "refined"
    missed = search(pocket(-0.002), coast, starts=1024)
    assert not missed.counterexamples
    assert 0.002 <= missed.closest.margin < 0.005


def test_refining_keeps_to_a_range_that_is_no_box():
    def diagonal(key):
        along, across = jax.random.uniform(key, (2,), minval=-1)
        return jnp.array([0.8 * along, (-0.8 * along + 0.1 * across) / 3])

    result = search(Task(cart.system(operating_range=diagonal), steps=30), coast, starts=512)
    assert result.refined > 0
    assert not result.counterexamples


def test_starts_that_are_already_unsafe_are_no_counterexamples():
    task = Task(cart.system(operating_range=([2, 0], [3, 0])), steps=5)
    result = search(task, gentle, can_stop, starts=32)
    assert (result.sampled, result.unsafe_starts, result.counterexamples) == (0, 32, ())


def test_a_state_that_is_not_finite_is_a_counterexample():
    worst = search(TASK, lambda states: coast(states) + np.nan, starts=16).counterexamples[0]
    assert (worst.violates, worst.step, worst.constraint, worst.margin) == (True, 1, None, None)


def saved(path, start):
    Finding(start=start, origin="sampled", recoverable=None, step=0, constraint="c", margin=0).save(
        path
    )
    return path


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_a_start_file_keeps_every_bit(tmp_path_factory, values):
    start = {f"x{index}": value for index, value in enumerate(values)}
    read = read_table(saved(tmp_path_factory.mktemp("start") / "s.csv", start), list(start))
    np.testing.assert_array_equal(read.astype(np.float32), np.float32([values]))


@pytest.mark.parametrize(
    "name",
    ["=SUM(A1)", "+x", "-x", "@x", "#x", "% x", "//x", "1st", 'a,"b"', "a;=b", "a\nb", "<b>θ</b>"],
)
def test_a_hostile_name_is_no_formula_and_still_reads_back(tmp_path, name):
    path = saved(tmp_path / "start.csv", {name: 1.5, "other": -2.0})
    header, _ = csv.reader(path.read_text(encoding="utf-8").splitlines())
    assert len(header) == 2
    assert header[0][0] not in "=+-@"
    assert read_table(path, [name, "other"]).tolist() == [[1.5, -2.0]]
