"""A racing export: from world poses to actions, on a small processor."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_helpers import STRICT, layers, needs, network, runners, traced

from safeclone import InputError, Signal
from safeclone.export.runtime import c_controller
from safeclone.tasks.racing import pose, preview
from safeclone.tasks.racing.car import Car
from safeclone.tasks.racing.track import Track, l_shaped

pytestmark = needs("cc")

SIGNALS = [Signal(name) for name in ("speed", "s", "e_y", "e_psi")]


def figure_of_eight(radius, pieces):
    """Two loops joined by straights that cross at right angles, at the origin and at s = 0."""
    lengths = radius * np.array([1, 1.5 * np.pi, 2, 1.5 * np.pi, 1])
    curvatures = np.array([0, 1, 0, -1, 0]) / radius
    widths = np.full(5 * pieces, 0.5)
    return Track(np.repeat(lengths / pieces, pieces), np.repeat(curvatures, pieces), widths, widths)


def difference(a, b, period):
    return (a - b + period / 2) % period - period / 2


def test_closed_loop_from_world_poses_through_a_crossing(tmp_path):
    track = figure_of_eight(3.0, 1)

    def follow(_, state):
        """The curvature to drive, which holds the car 0.2 m to the left of the centre line."""
        _, s, e_y, e_psi = state
        return track.frame(s)[3] - 4 * (e_y - 0.2) - 4 * e_psi

    converters = pose.converters(track, SIGNALS)
    policy = traced(follow, inputs=4, outputs=1, limit=2, states=SIGNALS, converters=converters)
    policy.export_c(tmp_path)
    act, locate, to_state = (
        c_controller(tmp_path, function=name, flags=STRICT)
        for name in ("act", "locate", "pose_to_state")
    )
    # The car starts exactly on the centre line of the stretch that crosses its own.
    x, y, psi, step = 0.0, 0.3, 0.2, 0.05
    [s] = locate([x, y, psi])
    states = []
    for _ in range(round(3.2 * track.length / step)):
        states.append(to_state([1.5, x, y, psi, s]))
        s = states[-1][1]
        psi += step * float(act(states[-1])[0])
        x, y = x + step * np.cos(psi), y + step * np.sin(psi)
    speed, s, e_y, _ = np.transpose(states)
    advance = difference(s[1:], s[:-1], track.length)
    assert np.abs(advance - step).max() < 0.2 * step
    assert advance.sum() > 3 * track.length
    assert s.min() >= 0
    assert s.max() <= track.length
    assert np.abs(e_y[100:] - 0.2).max() < 0.05
    assert (speed == 1.5).all()


def long_loop():
    """6,000 equal arcs and 3 km, like a track from a file."""
    curvatures = 2 * np.pi / 3000 + 0.02 * np.sin(np.arange(6000) * 2 * np.pi / 500)
    widths = np.full(6000, 0.5)
    return Track(np.full(6000, 0.5), curvatures, widths, widths)


@pytest.mark.parametrize("track", [l_shaped(), figure_of_eight(3.0, 1), long_loop()])
def test_poses_round_trip(track, tmp_path):
    rng = np.random.default_rng(0)
    s = np.concatenate([rng.uniform(0, track.length, 300), rng.uniform(-0.5, 0.5, 100)])
    e_y, e_psi = rng.uniform(-0.45, 0.45, (2, 400))
    poses = np.transpose(jax.jit(jax.vmap(track.to_world))(s, e_y, e_psi))
    converters = pose.converters(track, SIGNALS)
    policy = traced(lambda _, x: x[:1], inputs=4, outputs=1, converters=converters)
    policy.export_c(tmp_path)
    # The large track's work must not need a large stack either.
    flags = (*STRICT, "-Wstack-usage=2048")
    in_c = {name: c_controller(tmp_path, function=name, flags=flags) for name in converters}
    for functions in (policy.converters, in_c):
        found = functions["locate"](poses)[:, 0]
        assert np.abs(difference(found, s, track.length)).max() < 2e-3
        states = functions["pose_to_state"](np.column_stack([e_y, poses, s - 0.4]))
        assert np.abs(difference(states[:, 1], s, track.length)).max() < 2e-3
        np.testing.assert_allclose(states[:, 2:], np.column_stack([e_y, e_psi]), atol=1e-3)


def test_the_track_frame_must_be_in_the_state():
    with pytest.raises(InputError, match="e_psi"):
        pose.converters(l_shaped(), SIGNALS[:3])


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    """The racing features and a 3 x 64 network: its folder, and each back end."""
    car, track, folder = Car(), l_shaped(), tmp_path_factory.mktemp("racer")
    features = preview.features(track, car, 5.0)
    weights = layers(jax.eval_shape(features, jnp.zeros(6)).size, 64, 64, 64, 2)
    policy = traced(
        lambda weights, state: network(weights, features(state)),
        weights,
        inputs=6,
        outputs=2,
        limit=1,
        converters=pose.converters(track, car.states),
    )
    return folder, runners(policy, folder, "-O3")


def test_back_ends_agree_within_1e_4_of_the_range(racer):
    scales = np.repeat([[1, 1, 1, 20, 1, 1], [30] * 6], 1000, axis=0)
    states = np.random.default_rng(0).normal(size=(2000, 6)) * scales
    actions = {name: run(states) for name, run in racer[1].items()}
    assert 0.05 < np.mean(np.abs(actions["jax"]) == 1) < 0.95
    for name in ("onnx", "c"):
        assert np.abs(actions[name] - actions["jax"]).max() < 2e-4


MAIN = """
#include <math.h>
#include "policy.h"
int main(void) {
    static const float odd[] = {NAN, INFINITY, 3e38f, -3e38f, 3e9f, -3e9f, -1e-9f, 1e-44f, 0.0f};
    for (int n = 0; n < 9 * 9 * 9 * 9; ++n) {
        float in[7], out[6];
        for (int i = 0, rest = n; i < 7; ++i, rest = i == 4 ? n : rest / 9) in[i] = odd[rest % 9];
        if (!policy_act(in, out) && !(fabsf(out[0]) <= 1.0f && fabsf(out[1]) <= 1.0f)) return 1;
        policy_locate(in, out);
        policy_pose_to_state(in, out);
    }
    return policy_self_test();
}
"""


def build(compiler, folder, output, *flags):
    (output / "main.c").write_text(MAIN)
    sources = [output / "main.c", folder / "policy.c", folder / "policy_test.c"]
    command = [compiler, *STRICT, *flags, "-I", folder, *sources, "-lm", "-o", "program"]
    subprocess.run(command, check=True, cwd=output)
    return output / "program"


def test_extreme_inputs_under_the_sanitisers(racer, tmp_path):
    checks = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
    done = subprocess.run(build("cc", racer[0], tmp_path, *checks), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@needs("arm-none-eabi-gcc")
def test_it_fits_a_cortex_m4(racer, tmp_path):
    """The whole program, with converters, test vectors, libm and start-up code."""
    target = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2")
    flags = ("-fstack-usage", "--specs=nano.specs", "--specs=nosys.specs", "-Wl,--gc-sections")
    program = build("arm-none-eabi-gcc", racer[0], tmp_path, *target, *flags)
    text, data = subprocess.check_output(["arm-none-eabi-size", program]).split()[6:8]
    assert int(text) + int(data) <= 64 * 1024
    lines = [line for path in tmp_path.glob("*.su") for line in path.read_text().splitlines()]
    frames = [int(line.split("\t")[1]) for line in lines]
    # Nothing recurses, so all frames together bound the stack. The rest is left to libm.
    assert 0 < sum(frames) <= 3 * 1024
