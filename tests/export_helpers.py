"""Small policies, and all the ways to run one."""

import shutil
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest

from safeclone.export.runtime import c_controller, onnx_controller
from safeclone.network import Network, mlp
from safeclone.policy import Policy

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wdouble-promotion", "-Wshadow")
TABLE = np.float32([0.3, -1.0, 2.0, 0.5, 1.5])


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"needs {program}")


def traced(act, weights=None, *, inputs, outputs, limit=1e6, **options):
    """A policy with numbered signals and symmetric limits."""
    options = {
        "states": [f"x{i}" for i in range(inputs)],
        "actions": [f"u{i}" for i in range(outputs)],
        "low": [-limit] * outputs,
        "high": [limit] * outputs,
    } | options
    return Policy.trace(act, weights, **options)


def layers(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(0, 1.5 * n**-0.5, (n, m)).astype("f"), rng.normal(0, 0.1, m).astype("f"))
        for n, m in pairwise(sizes)
    ]


def small_act(weights, state):
    looked_up = jnp.asarray(TABLE)[(3 * state[:1]).astype(int) % len(TABLE)]
    return mlp(weights, jnp.concatenate([state, looked_up]))


def small_policy(seed=0, **options):
    """Three states, a table look-up, a tanh network, and two actions that often saturate."""
    return traced(small_act, layers(4, 8, 2, seed=seed), inputs=3, outputs=2, limit=1, **options)


def task_policy(task):
    """A task's features and converters with a random 3 x 64 network, and the untraced original."""
    system, net = task.system, Network(task.system)
    weights = layers(len(net.mean), 64, 64, 64, len(system.actions))
    policy = Policy.trace(
        net.act,
        weights,
        states=system.states,
        actions=system.actions,
        low=system.low,
        high=system.high,
        converters=task.converters,
    )
    return policy, lambda states: net.actions(weights, states)


def runners(policy, folder, optimise="-O1"):
    """The policy in each back end, by name, each read back from its file."""
    policy.save(folder / "policy.safetensors")
    loaded = Policy.load(folder / "policy.safetensors")
    loaded.export_onnx(folder / "policy.onnx")
    loaded.export_c(folder)
    return {
        "jax": loaded,
        "onnx": onnx_controller(folder / "policy.onnx"),
        "c": c_controller(folder, flags=(*STRICT, optimise)),
    }
