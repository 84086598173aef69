from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeclone as sc
from safeclone.tasks.racing.benchmark import flying_lap
from safeclone.tasks.racing.track import l_shaped

HERE = Path(__file__).parent
TRACK = l_shaped()


def table(name):
    return np.loadtxt(HERE / name, delimiter=",", skiprows=1, dtype=np.float32)


def wrapped(values, period):
    return (values + period / 2) % period - period / 2


@pytest.fixture(scope="module")
def task():
    return sc.tasks.load("racing")


def test_the_plant_reproduces_every_reference_step(task):
    rows, system = table("steps.csv"), task.system
    errors = system.advance(system.params, rows[:, :6], rows[:, 6:8]) - rows[:, 8:]
    errors[:, 3] = wrapped(errors[:, 3], TRACK.length)
    assert len(rows) == 400
    assert np.abs(errors).max() < 3e-3


def test_the_track_reproduces_every_reference_frame():
    rows = table("frames.csv")
    errors = np.transpose(jax.jit(jax.vmap(TRACK.to_world))(*rows[:, :3].T)) - rows[:, 3:]
    errors[:, 2] = wrapped(errors[:, 2], 2 * np.pi)
    assert np.abs(errors).max() < 1e-4


@jax.jit
def there_and_back(s, e_y, e_psi, guess):
    return TRACK.to_track(*TRACK.to_world(s, e_y, e_psi), s + guess)


@given(st.floats(-20, 60), st.floats(-0.55, 0.55), st.floats(-1.5, 1.5), st.floats(-0.2, 0.2))
def test_frames_invert_on_any_lap(s, e_y, e_psi, guess):
    np.testing.assert_allclose(there_and_back(s, e_y, e_psi, guess), (s, e_y, e_psi), atol=2e-4)


def test_the_plant_is_finite_at_rest_and_in_reverse(task):
    states = np.zeros((3, 6), np.float32)
    states[:, 0] = 0, -1, 1e-9
    assert np.isfinite(task.system.advance(task.system.params, states, np.ones((3, 2)) / 3)).all()


def test_a_flying_lap_is_the_second_one_and_needs_finishing():
    time = np.arange(161) / 10
    states = np.zeros((2, 161, 6))
    states[0, :, 3] = 5 + np.where(time < 5, time, 5 + 4 * (time - 5))
    states[1, :, 3] = time
    laps = flying_lap(sc.Trajectories(states, states[:, 1:], states), 17.0)
    assert laps[0] == pytest.approx(17 / 4)
    assert np.isnan(laps[1])


def test_the_banks_are_the_benchmarks(task):
    assert (task.banks["hard"].starts.shape, task.banks["hard"].steps) == ((2000, 6), 40)
    assert task.banks["slippery"].disturbance.params(task.system)["grip"] == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("car", "message"),
    [
        ("f1thent", "f1tenth"),
        ({"mas": 2}, "mass"),
        ({"mass": -1}, "mass is -1"),
        ("full-size", "does not fit"),
        (3, "preset or a table"),
    ],
)
def test_a_wrong_car_is_named(car, message):
    with pytest.raises(sc.InputError, match=message):
        sc.tasks.load("racing", {"car": car})


@pytest.mark.parametrize("pieces", [1, 3, np.arange(1, 10)])
def test_a_track_is_the_same_however_its_arcs_are_cut(pieces):
    whole = replace(l_shaped(), left=np.linspace(0.4, 0.6, 9))
    places = np.linspace(-20, 40, 301, dtype=np.float32)
    found = [
        jax.vmap(lambda s, track=track: jnp.stack([*track.frame(s)[:2], *track.widths(s)]))(places)
        for track in (whole, whole.divided(pieces))
    ]
    np.testing.assert_allclose(*found, atol=2e-5)
