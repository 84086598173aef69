"""Calling, reweighting, saving and loading."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from export_helpers import layers, small_act, small_policy, traced
from hypothesis import given, settings
from hypothesis import strategies as st

from safeclone import InputError, Signal
from safeclone.graph import core, storage
from safeclone.policy import Policy
from safeclone.task import Converter

STATES = np.random.default_rng(0).normal(0, 2, (40, 3)).astype(np.float32)
DOUBLE = Converter(lambda x: 2 * x, [Signal("a", "m")], [Signal("b", "m")], "Twice a.")


@pytest.fixture(scope="module")
def policy():
    return small_policy(name="small", converters={"double": DOUBLE})


@pytest.fixture(scope="module")
def saved(policy, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "policy.safetensors"
    policy.save(path)
    return path


def reference(weights, state):
    return small_act(weights, state).clip(-1, 1)


def test_one_state_or_any_batch(policy):
    actions = policy(STATES)
    assert (np.abs(actions) == 1).any()
    np.testing.assert_array_equal(policy(STATES[0].tolist()), actions[0])
    np.testing.assert_array_equal(policy(STATES.reshape(4, 10, 3)), actions.reshape(4, 10, 2))
    assert policy(STATES[:0]).shape == (0, 2)
    with pytest.raises(InputError, match=r"\(batch, 3\), not \(3, 40\)"):
        policy(STATES.T)


def test_new_weights_need_no_new_trace(policy, monkeypatch):
    policy(STATES)
    monkeypatch.setattr(core.Graph, "__call__", None)
    weights = layers(4, 8, 2, seed=1)
    expected = jax.jit(jax.vmap(reference, (None, 0)))(weights, STATES)
    changed = policy.with_weights(weights)
    np.testing.assert_allclose(changed(STATES[:7]), expected[:7], atol=1e-6)
    np.testing.assert_array_equal(changed.with_weights(policy.weights)(STATES), policy(STATES))


def test_tracing_in_64_bit_mode_gives_the_same_float32_actions(policy):
    with jax.enable_x64():
        actions = small_policy()(STATES)
    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, policy(STATES), atol=1e-6)


def test_wrong_weights_are_named(policy):
    with pytest.raises(InputError, match=r"'0.0' is \(4, 8\) in the policy, but \(4, 9\)"):
        policy.with_weights(layers(4, 9, 2))
    with pytest.raises(InputError, match="'extra' is absent"):
        policy.with_weights(policy.weights | {"extra": np.ones(1)})


def test_a_loaded_policy_has_the_gradient_of_the_original(saved):
    def gradient(act, weights):
        batch = jax.vmap(act, (None, 0))
        return jax.jit(jax.grad(lambda w: jnp.sum(batch(w, STATES) ** 2)))(weights)

    loaded = Policy.load(saved)
    ours, expected = gradient(loaded.apply, loaded.weights), gradient(reference, layers(4, 8, 2))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_loading_restores_everything(policy, saved, tmp_path):
    loaded = Policy.load(saved)
    assert (loaded.name, loaded.states, loaded.actions) == ("small", policy.states, policy.actions)
    assert loaded.converters["double"]([1.5]) == 3
    for again in (loaded, small_policy(name="small", converters={"double": DOUBLE})):
        again.save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_a_fresh_process_gives_identical_actions(policy, saved):
    code = (
        "import sys, safeclone.policy as p; print(p.Policy.load(sys.argv[1])([1, 2, 3]).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, saved])
    assert json.loads(output) == policy([1, 2, 3]).tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"low": [0]}, "2 finite limits"),
        ({"low": [0, 2], "high": [1, 1]}, "low <= high"),
        ({"high": [1, np.inf]}, "finite"),
        ({"states": ["a", "a"]}, "must differ"),
        ({"converters": {"act": DOUBLE}}, "neither 'act'"),
        ({"converters": {"a b": DOUBLE}}, "converter's name"),
        ({"converters": {"odd": Converter(jnp.i0, "ab", "cd")}}, "converter 'odd'.*'bessel_i0e'"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(InputError, match=cause):
        traced(lambda _, x: x, inputs=2, outputs=2, **options)


def test_files_that_are_not_policies(policy, tmp_path):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "foreign")
    (tmp_path / "empty").touch()
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    causes = {"missing": "no such", "foreign": "no safeclone", "empty": "truncated", "huge": "MiB"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            Policy.load(tmp_path / name)
    with pytest.raises(InputError, match="Cannot write"):
        policy.save(tmp_path / "empty" / "policy")


@settings(max_examples=200)
@given(st.data())
def test_any_cut_or_flipped_bit_is_noticed(saved, data):
    content = bytearray(saved.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= 1 << data.draw(st.integers(0, 7))
    saved.with_name("damaged").write_bytes(content)
    with pytest.raises(InputError, match="Cannot load"):
        Policy.load(saved.with_name("damaged"))


def forged(saved, path, value):
    """The saved file with one entry of its description changed, and a checksum that matches."""
    tensors = safetensors.numpy.load_file(saved)
    with safetensors.safe_open(saved, "numpy") as file:
        entry = content = json.loads(file.metadata()["safeclone"])
    for key in path[:-1]:
        entry = entry[key]
    entry[path[-1]] = value
    content["sha256"] = storage.checksum(content["policy"], tensors)
    target = saved.with_name("forged")
    safetensors.numpy.save_file(tensors, target, {"safeclone": json.dumps(content)})
    return target


LAST = ("policy", "act", "nodes", -1)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("version",), 2, "format version 2"),
        ((*LAST, 0), "puts", "not a valid 'puts'"),
        ((*LAST, 1), 3, "not a valid 'select'"),
        ((*LAST, 1), "2]", "damaged at 'policy.act.nodes"),
        ((*LAST, 1), 10**30, "limited to"),
        ((*LAST, 2), [0, 0, 999], "not before it"),
        ((*LAST, 2), [-1, 0, 0], "not before it"),
        (LAST, ["weight", 2, [], "nowhere"], "not a valid 'weight'"),
        (("policy", "act", "output"), -1, "does not exist"),
        (("policy", "act", "inputs"), [], "0 signals"),
        (("policy", "low"), [2.0, 2.0], "low <= high"),
        (("policy", "high"), [1e300, 1.0], "damaged at 'policy.high"),
    ],
)
def test_an_unsound_description_is_refused_despite_its_checksum(saved, path, value, cause):
    with pytest.raises(InputError, match=cause):
        Policy.load(forged(saved, path, value))


def test_a_sound_change_with_its_checksum_loads(saved):
    assert Policy.load(forged(saved, ("policy", "name"), "other")).name == "other"
