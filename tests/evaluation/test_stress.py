import numpy as np
import pytest
from evaluation import cart
from evaluation.cart import TASK, brake, coast, gentle

from safeclone.evaluation import evaluate, stress
from safeclone.evaluation.tolerance import MAX_PARAMETERS
from safeclone.rollout import Disturbance
from safeclone.task import Bank, Task


def test_limits_match_the_stopping_distance():
    # From 1 m/s the cart stops in 0.5 / gain metres, and the wall is 0.75 m away.
    task = Task(cart.system(starts=([0.25, 1], [0.25, 1])), steps=40)
    limits = {each.name: each for each in stress(task, brake, episodes=4).tolerances}
    assert (limits["gain, lower"].holds.level, limits["gain, lower"].breaks.level) == (0.7, 0.6)
    assert (limits["gain, higher"].holds.level, limits["gain, higher"].breaks) == (4, None)


def test_each_trial_is_what_evaluate_counts():
    result = stress(TASK, brake, episodes=200, steps=60)
    assert (result.baseline, result.threshold) == (0, 1)
    delay = next(each for each in result.tolerances if each.kind == "delay")
    assert delay.holds.violating < result.threshold <= delay.breaks.violating
    for trial in (delay.holds, delay.breaks):
        bank = Bank(steps=60, episodes=200, disturbance=Disturbance(delay=int(trial.level)))
        assert evaluate(TASK, brake, bank).violating == trial.violating


def test_violations_that_were_there_already_do_not_break_a_policy():
    result = stress(TASK, coast, episodes=200)
    assert 0 < result.baseline < result.threshold <= result.baseline + 1 + 2 * result.baseline**0.5
    gains = [each for each in result.tolerances if each.parameter == "gain"]
    assert [(each.holds.violating, each.breaks) for each in gains] == [(result.baseline, None)] * 2


def test_a_policy_that_always_fails_is_given_no_tolerance():
    result = stress(TASK, lambda states: np.ones((len(states), 1)), episodes=20)
    assert (result.baseline, result.tolerances) == (20, ())


def test_uncertain_parameters_come_first_and_the_rest_are_named():
    params = {"zero": 0.0} | {f"p{i}": 1.0 for i in range(MAX_PARAMETERS)} | {"gain": 1.0}
    task = Task(cart.system(params=params, uncertainty={"gain": (0.9, 1)}), steps=2)
    result = stress(task, gentle, episodes=2)
    assert result.tolerances[3].parameter == "gain"
    assert result.untested == ("zero", f"p{MAX_PARAMETERS - 1}")
    assert result.tolerances[0].holds.level == pytest.approx(1)
