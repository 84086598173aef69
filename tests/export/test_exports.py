"""The ONNX file and the C folder, as their users meet them."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from export_helpers import STRICT, needs, runners, small_policy, traced

from safeclone import InputError, Signal
from safeclone.errors import RunError
from safeclone.export.runtime import c_controller, onnx_controller
from safeclone.task import Converter

pytestmark = needs("cc")


@pytest.fixture(scope="module")
def policy():
    return small_policy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def back_ends(policy, folder):
    return runners(policy, folder, "-O3")


def build_and_run(folder, *arguments):
    sources = sorted(folder.glob("*.c"))
    subprocess.run(["cc", *STRICT, *arguments, *sources, "-lm", "-o", folder / "run"], check=True)
    return subprocess.run([folder / "run"], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["jax", "onnx", "c"])
def test_saturating_and_broken_states(policy, back_ends, name):
    scales = np.repeat([0.1, 1, 10, 1e3, 1e6], 100)[:, None]
    states = np.random.default_rng(0).normal(size=(500, 3)) * scales
    actions = back_ends[name](states)
    np.testing.assert_allclose(actions, policy(states), atol=1e-5)
    assert np.abs(actions).max() == 1
    broken = back_ends[name]([[np.nan, 0, 0], [0, np.inf, 0], [0, 0, -1e300], [0, 0, 0]])
    assert np.isnan(broken[:3]).all()
    assert np.isfinite(broken[3]).all()
    assert back_ends[name](states[:0]).shape == (0, 2)


def test_a_nan_from_a_finite_state_is_never_hidden(tmp_path):
    """Row k makes a NaN that reaches the action only through step k."""
    steps = [
        jnp.tanh,
        jnp.floor,
        lambda x: x.astype(float).clip(0, 1),
        lambda x: 1 / (1 + jnp.exp(x)),
        lambda x: jnp.stack([1.0, x, -1.0]).min(),
        lambda x: jnp.stack([1.0, 2.0, x]).max(),
        lambda x: jnp.stack([1.0, x, -1.0]).argmin(),
        lambda x: jnp.sort(jnp.stack([1.0, x, -1.0]))[0],
    ]
    count = len(steps)
    policy = traced(
        lambda _, x: jnp.stack([step(jnp.sqrt(x[k])) for k, step in enumerate(steps)]),
        inputs=count,
        outputs=count,
    )
    for name, run in runners(policy, tmp_path).items():
        assert np.isnan(run(1 - 2 * np.eye(count))).all(), name
        assert np.isfinite(run(np.ones(count))).all(), name


def test_tanh_in_c_is_exact_to_rounding(tmp_path):
    traced(lambda _, x: jnp.tanh(x), inputs=1, outputs=1).export_c(tmp_path)
    x = np.float32([*np.linspace(-12, 12, 200_001), 1e-30, 1e9, -3e38])[:, None]
    y = c_controller(tmp_path)(x)
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=4e-7)
    assert np.abs(y).max() == 1


@pytest.mark.usefixtures("back_ends")
def test_onnx_interface(folder):
    model = onnx.load(folder / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (8, [17])
    ports = [onnx.helper.printable_value_info(x) for x in (*model.graph.input, *model.graph.output)]
    assert ports == ["%state[FLOAT, batchx3]", "%action[FLOAT, batchx2]"]


@pytest.mark.usefixtures("back_ends")
def test_inference_needs_no_jax(folder):
    code = (
        "import sys; from safeclone.export.runtime import onnx_controller;"
        "assert onnx_controller(sys.argv[1])([0, 0, 0]).shape == (2,);"
        "assert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code, folder / "policy.onnx"]).returncode == 0


def test_two_policies_link_and_report_failures(policy, tmp_path):
    policy.export_c(tmp_path, "first")
    traced(lambda _, x: jnp.sqrt(x), inputs=1, outputs=1).export_c(tmp_path, "root")
    (tmp_path / "main.c").write_text("""
        #include <assert.h>
        #include <math.h>
        #include "first.h"
        #include "root.h"
        int main(void) {
            float x[ROOT_NUM_STATES] = {NAN}, u[ROOT_NUM_ACTIONS] = {7.0f};
            assert(root_act(x, u) == 1 && u[0] == 7.0f);
            x[ROOT_STATE_X0] = -1.0f;
            assert(root_act(x, u) == 2 && u[0] == 7.0f);
            x[0] = 4.0f;
            assert(root_act(x, x) == 0 && x[0] == 2.0f);
            return first_self_test() + root_self_test();
        }
    """)
    assert build_and_run(tmp_path).returncode == 0
    with pytest.raises(InputError, match="several policies"):
        c_controller(tmp_path)
    assert c_controller(tmp_path, "root")([9]) == 3


def test_the_self_test_notices_other_weights(policy, tmp_path):
    tests = policy.export_c(tmp_path)[2]
    original = tests.read_bytes()
    assert build_and_run(tmp_path, "-DPOLICY_TEST_MAIN").stdout == "0 of 16 cases failed\n"
    policy.with_weights({name: 1.01 * w for name, w in policy.weights.items()}).export_c(tmp_path)
    tests.write_bytes(original)
    assert build_and_run(tmp_path, "-DPOLICY_TEST_MAIN").returncode == 1


def test_names_stay_text(tmp_path):
    names = ["*/ oops /*", "/*/", "a\n#error\\", "??/", '"<b>{{ 1 }}', "ψ\u202e\0", "a-b", "a b"]
    signals = [Signal(name, name) for name in names]
    echo = Converter(lambda x: x, signals, signals, " ".join(names))
    policy = traced(
        lambda _, x: x[:1],
        inputs=8,
        outputs=1,
        states=signals,
        actions=[Signal("torque", "N m")],
        limit=2.5,
        name=names[0],
        converters={"echo": echo},
    )
    header = policy.export_c(tmp_path)[0]
    assert build_and_run(tmp_path, "-DPOLICY_TEST_MAIN").returncode == 0
    for text in ("torque [N m], from -2.5 to 2.5", '"<b>{{ 1 }}', "ψ<U+202E>", "* / oops / *"):
        assert text in header.read_text("utf-8")


def test_only_unchanged_exports_are_replaced(policy, tmp_path):
    header, source, _ = policy.export_c(tmp_path)
    assert policy.export_c(tmp_path)[1] == source
    header.unlink()
    for content in (source.read_text() + "/* An edit. */", "int mine;"):
        source.write_text(content)
        with pytest.raises(InputError, match=r"policy\.c exists"):
            policy.export_c(tmp_path)
        assert source.read_text() == content
        assert not header.exists()


@pytest.mark.parametrize("prefix", ["", "2fast", "my-policy", "../up", "a\n", "é", "a" * 41])
def test_a_prefix_is_a_c_name(policy, prefix, tmp_path):
    with pytest.raises(InputError, match="prefix"):
        policy.export_c(tmp_path, prefix)


@pytest.mark.usefixtures("back_ends")
def test_runtimes_name_what_is_wrong(policy, folder, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Unknown function 'locate'"):
        policy.export_onnx(tmp_path / "locate.onnx", "locate")
    for path in (tmp_path / "missing.onnx", folder / "policy.h"):
        with pytest.raises(InputError, match="Cannot load the ONNX model"):
            onnx_controller(path)
    with pytest.raises(InputError, match="holds no C"):
        c_controller(tmp_path)
    with pytest.raises(InputError, match="no function 'locate'"):
        c_controller(folder, function="locate")
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    with pytest.raises(RunError, match="C compiler"):
        c_controller(folder)
