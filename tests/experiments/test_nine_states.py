"""The race line, its linear model and the polygons of safe first actions."""

import json

import jax
import numpy as np
import pytest

from safeclone.experiments import nine_states_problem as nine
from safeclone.experiments import reproduce


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nine-states")
    reproduce("nine-states", folder, quick=True)
    return folder


@pytest.fixture(scope="module")
def states(folder):
    with np.load(folder / "parts" / "race%20line.npz") as part:
        return nine.nine_states(nine.RaceLine(part["array_0"], part["array_1"], 0.0))


def excess(states, index, action):
    return abs(states.follow(index, action)[:, nine.OFFSET]).max() - nine.BAND


def test_the_linear_model_follows_the_car_round_a_lap(states):
    plant, tracker = jax.jit(nine.CAR.plant(nine.TRACK)), states.tracker
    line, deviation = tracker.line.points, np.array([0.02, 0, 0, 0, 0.02, -0.02])
    driven = [line[0, :6] + deviation]
    for at in range(nine.LAP_STEPS):
        action = tracker.action(at, driven[-1] - line[at, :6]) * nine.LIMITS
        driven.append(np.asarray(plant(driven[-1], action, {"grip": 1.0})))
    predicted = tracker.follow(0, deviation, tracker.action(0, deviation))
    np.testing.assert_allclose(np.array(driven)[:21, 4], predicted[:, 4], atol=2e-3)
    lap = np.eye(6)[nine.PROGRESS] * nine.TRACK.length
    np.testing.assert_allclose(driven[-1] - lap, line[0, :6], atol=5e-3)
    assert abs(line[:, nine.OFFSET]).max() < nine.BAND
    assert abs(line[:, 6:]).max() < 1


@pytest.mark.parametrize("index", range(9))
def test_the_polygon_is_the_safe_set_and_the_optimum_is_its_cheapest_point(states, index):
    corners = nine.polygon(states.lessons, index)
    centre = corners.mean(axis=0)
    for corner in corners:
        assert excess(states, index, corner) < 1e-8
        beyond = centre + 1.01 * (corner - centre)
        assert excess(states, index, beyond) > 0 or abs(beyond).max() > 1
    best = states.best[index]
    assert excess(states, index, best) == pytest.approx(0, abs=1e-5)
    gradient = states.lessons.hessian[index] @ (best - states.lessons.label[index])
    assert ((corners - best) @ gradient > -1e-5).all()


def test_the_quick_report(folder):
    written = json.loads((folder / "results.json").read_text())
    assert [claim["held"] for claim in written["claims"][:2]] == [True, True]
    runs = written["results"]["runs"]
    assert runs["interleaved"]["outside"][-1] < runs["fused, λ = 1"]["outside"][-1]
    assert len({json.dumps(run["actions"][0]) for run in runs.values()}) == 1
    assert written["results"]["race_line_defect"] < 1e-4
    assert (folder / "nine-states-track.png").exists()
