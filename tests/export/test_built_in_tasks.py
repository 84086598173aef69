"""The built-in tasks' exports agree, and the racing one suits a small processor."""

import subprocess
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from export_helpers import STRICT, needs, runners, task_policy

from safeclone import tasks

pytestmark = needs("cc")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name):
        task, folder = tasks.load(name), tmp_path_factory.mktemp(name)
        policy, original = task_policy(task)
        back_ends = runners(policy, folder, "-O3")
        return SimpleNamespace(task=task, folder=folder, original=original, back_ends=back_ends)

    return export


@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_back_ends_agree_within_1e_4_of_the_range(exported, name):
    export = exported(name)
    system = export.task.system
    usual = system.sample_range(np.random.default_rng(0), 1000)
    states = np.vstack([usual, 10 * usual])
    expected = export.original(states)
    assert 0.02 < np.mean((expected == system.low) | (expected == system.high)) < 0.98
    for back_end, run in export.back_ends.items():
        actions = run(states)
        assert (np.abs(actions - expected) / (system.high - system.low)).max() < 1e-4, back_end
        assert ((system.low <= actions) & (actions <= system.high)).all()


MAIN = """
#include <math.h>
#include "policy.h"
int main(void) {
    static const float odd[] = {NAN, INFINITY, 3e38f, -3e38f, 3e9f, -3e9f, -1e-9f, 1e-44f, 0.0f};
    for (int n = 0; n < 9 * 9 * 9 * 9; ++n) {
        float in[7], out[6];
        for (int i = 0, rest = n; i < 7; ++i, rest = i == 4 ? n : rest / 9) in[i] = odd[rest % 9];
        if (!policy_act(in, out) && !(isfinite(out[0]) && isfinite(out[1]))) return 1;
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


def test_extreme_inputs_under_the_sanitisers(exported, tmp_path):
    checks = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
    done = subprocess.run(
        build("cc", exported("racing").folder, tmp_path, *checks), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@needs("arm-none-eabi-gcc")
def test_it_fits_a_cortex_m4(exported, tmp_path):
    """The whole program, with converters, test vectors, libm and start-up code."""
    target = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2")
    flags = ("-fstack-usage", "--specs=nano.specs", "--specs=nosys.specs", "-Wl,--gc-sections")
    program = build("arm-none-eabi-gcc", exported("racing").folder, tmp_path, *target, *flags)
    text, data = subprocess.check_output(["arm-none-eabi-size", program]).split()[6:8]
    assert int(text) + int(data) <= 64 * 1024
    lines = [line for path in tmp_path.glob("*.su") for line in path.read_text().splitlines()]
    frames = [int(line.split("\t")[1]) for line in lines]
    # Nothing recurses, so all frames together bound the stack. The rest is left to libm.
    assert 0 < sum(frames) <= 3 * 1024
