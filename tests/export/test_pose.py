"""From world poses to actions, on tracks that cross themselves."""

import jax
import numpy as np
import pytest
from export_helpers import STRICT, needs, traced

from safeclone import InputError, Signal
from safeclone.export.runtime import c_controller, onnx_controller
from safeclone.tasks.racing import pose
from safeclone.tasks.racing.track import Track, l_shaped
from safeclone.tasks.racing.track_file import load_track

pytestmark = needs("cc")

SIGNALS = [Signal(name) for name in ("speed", "s", "e_y", "e_psi")]


def figure_of_eight(_):
    """Two loops joined by straights that cross at right angles, at the origin and at s = 0."""
    lengths, widths = 3 * np.array([1, 1.5 * np.pi, 2, 1.5 * np.pi, 1]), np.full(5, 0.5)
    return Track(lengths, np.array([0, 1, 0, -1, 0]) / 3, widths, widths)


def difference(a, b, period):
    return (a - b + period / 2) % period - period / 2


def file_track(folder):
    """A figure of eight of 1.2 km from a centre-line file, which crosses itself at the origin."""
    angle = np.linspace(0, 2 * np.pi, 3000, endpoint=False)
    rows = [200 * np.sin(angle), 100 * np.sin(2 * angle), *np.full((2, 3000), 0.8)]
    header = "x_m, y_m, w_tr_right_m, w_tr_left_m"
    np.savetxt(folder / "eight.csv", np.transpose(rows), "%.5f", ",", header=header)
    track = load_track(folder / "eight.csv")
    assert len(track.lengths) > 3000
    return track


TRACKS = {"benchmark": lambda _: l_shaped(), "eight": figure_of_eight, "file": file_track}


@pytest.fixture(scope="module", params=TRACKS)
def follower(request, tmp_path_factory):
    """A track, and in each back end the functions of a policy that follows it."""
    folder = tmp_path_factory.mktemp("follower")
    track = TRACKS[request.param](folder)

    def follow(_, state):
        """The curvature to drive, which holds the car 0.1 m to the left of the centre line."""
        _, s, e_y, e_psi = state
        return track.frame(s)[3] - 4 * (e_y - 0.1) - 4 * e_psi

    converters = pose.converters(track, SIGNALS)
    policy = traced(follow, inputs=4, outputs=1, limit=2, states=SIGNALS, converters=converters)
    policy.export_c(folder)
    # A long track must not need a large stack.
    flags = (*STRICT, "-Wstack-usage=2048")
    functions = {"jax": {"act": policy, **policy.converters}, "onnx": {}, "c": {}}
    for name in functions["jax"]:
        policy.export_onnx(folder / f"{name}.onnx", name)
        functions["onnx"][name] = onnx_controller(folder / f"{name}.onnx")
        functions["c"][name] = c_controller(folder, function=name, flags=flags)
    return track, functions


@pytest.mark.parametrize("back_end", ["jax", "onnx", "c"])
def test_closed_loop_from_world_poses(follower, back_end):
    """A relay of cars covers every part of the track, the start line and any crossing."""
    track, functions = follower
    act, locate, to_state = functions[back_end].values()
    step, steps = 0.05, 400
    starts = np.arange(-2, track.length, 0.5 * step * steps)
    # The last car starts exactly on the centre line of the stretch that crosses its own.
    starts, offsets = np.append(starts, 0), np.append(0 * starts, 0.3)
    x, y, psi = np.float64(jax.jit(jax.vmap(track.to_world))(starts, offsets, 0 * starts))
    s, states = locate(np.column_stack([x, y, psi]))[:, 0], []
    assert np.abs(difference(s, starts, track.length)).max() < 2e-3
    for _ in range(steps):
        heading = difference(psi, 0, 2 * np.pi)
        states.append(to_state(np.column_stack([np.full_like(x, 1.5), x, y, heading, s])))
        s = states[-1][:, 1]
        psi = psi + step * act(states[-1])[:, 0]
        x, y = x + step * np.cos(psi), y + step * np.sin(psi)
    speed, s, e_y, _ = np.moveaxis(states, -1, 0)
    assert np.abs(difference(s[1:], s[:-1], track.length) - step).max() < 0.3 * step
    assert 0 <= s.min() <= s.max() <= np.float32(track.length)
    assert np.abs(e_y[100:] - 0.1).max() < 0.07
    assert (speed == 1.5).all()


def test_poses_round_trip(follower):
    (track, back_ends), rng = follower, np.random.default_rng(0)
    s = np.concatenate([rng.uniform(0, track.length, 300), rng.uniform(-0.5, 0.5, 100)])
    e_y, e_psi = rng.uniform(-0.45, 0.45, (2, 400))
    poses = np.transpose(jax.jit(jax.vmap(track.to_world))(s, e_y, e_psi))
    for functions in back_ends.values():
        found = functions["locate"](poses)[:, 0]
        assert np.abs(difference(found, s, track.length)).max() < 2e-3
        states = functions["pose_to_state"](np.column_stack([e_y, poses, s - 0.4]))
        assert np.abs(difference(states[:, 1], s, track.length)).max() < 2e-3
        np.testing.assert_allclose(states[:, 2:], np.column_stack([e_y, e_psi]), atol=1e-3)


def test_the_track_frame_must_be_in_the_state():
    with pytest.raises(InputError, match="e_psi"):
        pose.converters(l_shaped(), SIGNALS[:3])
