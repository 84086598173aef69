"""What users write gives the same values in plain JAX, the graph, ONNX and C."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_helpers import TABLE, needs, runners, traced
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from safeclone import InputError, fastmath
from safeclone.tasks.racing.track import l_shaped

pytestmark = [needs("cc"), pytest.mark.usefixtures("exact_products")]

GRID = np.arange(12, dtype=np.float32).reshape(4, 3) ** 1.5
CUBE = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 3, 4)
TRACK = l_shaped()


def whole(x):
    return (3 * x).astype(jnp.int32)


def each(*functions):
    return lambda x: [function(x) for function in functions]


def long_vectors(x):
    """In C these are not stored, but computed anew in each loop that reads them."""
    near = jnp.tanh(x[0] - np.linspace(-3, 3, 200))
    mixed = near * near + near * x[1]
    joined = jnp.concatenate([x, mixed / (2 + near)])
    return [(mixed - mixed.mean()).max(), (near * mixed).mean(), joined[::50], mixed[whole(x)]]


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

CASES = {
    "arithmetic": lambda x: [(x - 1) * x[0] / (2 + x**2), -(x**3), (1 + x * x) ** -2, 2.0**x],
    "comparisons": lambda x: [x < 1, x <= 1, x > x[1], x >= 1, x == 1, x != 1, jnp.isfinite(x)],
    "logic": lambda x: [(x > 0) & ~(x > 1) | (x < -1) ^ (x < 0), (x > 0).all(), (x > 1).any()],
    "casts": lambda x: [x.astype(bool), whole(x), (x > 0).sum(), (x > 0).astype(int) * 3],
    "selection": lambda x: [jnp.where(x > 0, x, 7), x.clip(-1, x[0]), lax.clamp(0.0, x, 1.0)],
    "rounding": each(jnp.floor, jnp.ceil, jnp.round, jnp.trunc, jnp.sign, jnp.abs, lax.round),
    "remainders": lambda x: [x % 0.75, jnp.fmod(x, -0.75), x // 0.75],
    "integers": lambda x: [whole(x) % 4, whole(x) // 3, whole(x) // -2, lax.div(whole(x) * 41, 41)],
    "exponentials": each(jnp.exp, jnp.expm1, jnp.exp2, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.cbrt),
    "roots": lambda x: each(jnp.sqrt, lax.rsqrt, jnp.log, jnp.log1p, jnp.log2)(x * x + 0.1),
    "activations": each(jnp.tanh, *(getattr(jax.nn, name) for name in (
        "sigmoid", "relu", "gelu", "softplus", "elu", "silu", "leaky_relu", "softmax"))),
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "angles": each(jnp.sin, jnp.cos, jnp.arctan, jnp.sinc, lambda x: jnp.tan(x / 8)),
    "inverses": lambda x: each(jnp.arcsin, jnp.arccos, jnp.arctanh)(x / 10),
    "atan2": lambda x: [jnp.arctan2(x, x[::-1]), jnp.arctan2(x[0], -1.0), jnp.hypot(x[0], x[1])],
    "moves": lambda x: [x[1:], x[::2], x[::-1], x[np.array([2, 0, 2])], x[:0], jnp.roll(x, 1)],
    "shapes": lambda x: [x.reshape(2, 2).T, jnp.tile(x, 2), jnp.pad(x, 1), *jnp.split(x, 2)],
    "stacks": lambda x: [jnp.stack([x, -x], 1), x[:, None] * x[None, :2], jnp.diag(x)],
    "writes": lambda x: [x.at[1].set(5), x.at[:2].add(x[2:]), jnp.zeros(3).at[2].set(x[0])],
    "updates": lambda x: [x.at[1].multiply(x[0]), x.at[:2].min(0.0), x.at[3].subtract(2),
                          x.at[np.array([0, 9, 0, 2])].add(x), x.at[np.array([1, 1])].max(x[2:])],
    "sorts": lambda x: [jnp.sort(x), jnp.argsort(x), jnp.sort(x.reshape(2, 2), 0),
                        lax.top_k(x + 5, 2)],
    "small arguments": lambda x: [1e6 * y for y in each(
        jnp.log1p, jnp.expm1, jnp.sinh, jnp.arcsinh, jnp.arctanh)(1e-6 * x)],
    "geometry": lambda x: [jnp.cross(x[:3], x[1:]), jnp.arccosh(2 + x * x), jnp.deg2rad(x)],
    "reductions": each(jnp.sum, jnp.min, jnp.max, jnp.argmin, jnp.argmax, jnp.linalg.norm,
                       jnp.mean, jnp.std, jnp.prod, jnp.cumsum),
    "long vectors": long_vectors,
    "axes": lambda x: [(x[:, None] * GRID).sum(0), (x[:, None] - GRID).max(1)],
    "products": lambda x: [x @ GRID, GRID.T @ x, x @ x, jnp.outer(x, x) @ GRID, CUBE @ x],
    "varying matrix": lambda x: [TABLE[:2] @ x.reshape(2, 2), x.reshape(2, 2) @ x.reshape(2, 2)],
    "wide product": lambda x: (x @ np.cos(np.arange(280.0)).reshape(4, 70))[60:],
    "batched product": lambda x: jnp.einsum("bij,bi->jb", CUBE, jnp.stack([x[:3], x[1:]])),
    "look-ups": lambda x: [jnp.asarray(TABLE)[whole(x)], jnp.asarray(TABLE)[whole(x[0])]],
    "filled": lambda x: [jnp.take(TABLE, whole(x), fill_value=9), x.at[np.array([1, 8])].get(
        mode="fill", fill_value=3)],
    "rows": lambda x: [jnp.asarray(GRID)[whole(x)], jnp.asarray(GRID)[whole(x[0])]],
    "cells": lambda x: [jnp.asarray(GRID)[whole(x), whole(-x)], jnp.asarray(CUBE)[:, whole(x)]],
    "own elements": lambda x: [x[whole(x)], lax.dynamic_slice(x, [whole(x[0])], [2])],
    "along an axis": lambda x: jnp.take_along_axis(GRID, whole(x)[:, None] % 3, 1),
    "interp": lambda x: jnp.interp(x, np.float32([-2, -1, 0.5, 1, 3]), TABLE),
    "loop": lambda x: lax.scan(lambda a, b: (a / 2 + b, a), x[0], x, reverse=True),
    "branch": lambda x: lax.switch(whole(x[0]), [jnp.sin, jnp.abs, jnp.ones_like], x),
    "calls": lambda x: [doubled(x), jax.checkpoint(jnp.sin)(x), lax.stop_gradient(x),
                        lax.optimization_barrier(x)],
    "gradient": jax.grad(lambda x: jnp.sum(x[1:] * jnp.sin(x[0]))),
    "folded": lambda x: x * jnp.sort(jnp.asarray(TABLE))[:4] + jnp.arange(4),
    "dead code": lambda x: (jnp.fft.fft(x), x)[1],
    "fastmath": each(fastmath.sin, fastmath.cos, fastmath.arctan, fastmath.wrap),
    "track": lambda x: [TRACK.to_world(4 * x[0] + 0.1, x[1], x[2]), TRACK.widths(x[0])],
}  # fmt: skip


def flat(results):
    return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(results)])


def compare(functions, states, folder):
    """For each function, its values in plain JAX and in each back end."""

    def everything(_, x):
        return flat([function(x) for function in functions])

    ends = np.cumsum([jax.eval_shape(lambda x, f=f: flat(f(x)), states[0]).size for f in functions])
    policy = traced(everything, inputs=states.shape[1], outputs=ends[-1])
    values = {name: run(states) for name, run in runners(policy, folder).items()}
    values["plain"] = jax.jit(jax.vmap(everything, (None, 0)))(None, states)
    return [
        {name: np.asarray(array)[:, start:end] for name, array in values.items()}
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def assert_agree(values):
    assert np.isfinite(values["plain"]).all()
    for name in ("jax", "onnx", "c"):
        np.testing.assert_allclose(values[name], values["plain"], 3e-5, 3e-5, err_msg=name)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    rng = np.random.default_rng(0)
    # Halves meet the ties of rounding, comparison and argmin, and the axes of atan2.
    states = np.vstack([rng.normal(0, 1.5, (100, 4)), rng.integers(-4, 5, (100, 4)) / 2])
    values = compare(CASES.values(), states.astype("f"), tmp_path_factory.mktemp("operations"))
    return dict(zip(CASES, values, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_all_back_ends_agree_with_plain_jax(results, case):
    assert_agree(results[case])


STEPS = [
    lambda a, b: a + b,
    lambda a, b: jnp.tanh(a) * b,
    lambda a, b: jnp.maximum(a, b[::-1]),
    lambda a, b: jnp.concatenate([a[1:], b[:1]]),
    lambda a, b: a - b.mean(),
    lambda a, b: jnp.sin(a[2]) * b,
    lambda a, b: a.at[1:3].set(b[2:]),
    lambda a, b: (jnp.tanh(a).reshape(2, 2) @ b.reshape(2, 2).T).ravel() / 2,
    lambda a, b: jnp.full(4, a.min()) / (1 + b * b),
    lambda a, b: jnp.stack([a, b], 1).ravel()[2:6],
]
INSTRUCTIONS = st.tuples(st.sampled_from(STEPS), st.integers(1, 6), st.integers(1, 6))


@settings(max_examples=6)
@given(st.lists(INSTRUCTIONS, min_size=15, max_size=25))
def test_random_programs_agree(tmp_path_factory, program):
    """Values are read zero, one or many times, which tests fusing and the sharing of arrays."""

    def run(x):
        values = [x, TABLE[:4] * jnp.ones(4), -x] * 2
        for step, first, second in program:
            values.append(step(values[-first], values[-second]))
        return values[-4:]

    states = np.random.default_rng(1).normal(size=(50, 4)).astype("f")
    assert_agree(*compare([run], states, tmp_path_factory.mktemp("random")))


class FlaxNetwork(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.LayerNorm()(linen.gelu(linen.Dense(8)(x))))


def equinox_network():
    return lambda model, x: model(x), eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(0))


def flax_network():
    return FlaxNetwork().apply, jax.jit(FlaxNetwork().init)(jax.random.key(0), jnp.zeros(3))


@pytest.mark.parametrize("make", [equinox_network, flax_network])
def test_networks_of_other_libraries(make, tmp_path):
    act, weights = make()
    states = np.random.default_rng(0).normal(0, 3, (50, 3)).astype("f")
    expected = jax.jit(jax.vmap(lambda x: act(weights, x)))(states)
    for run in runners(traced(act, weights, inputs=3, outputs=2), tmp_path).values():
        np.testing.assert_allclose(run(states), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.convolve(x, x, "same"), r"'conv_general_dilated'.*test_operations\.py:\d+"),
        (lambda x: whole(x) & 1, "'and' on int32"),
        (lambda x: lax.while_loop(lambda y: y[0] < 1, lambda y: y + 1, x), "'while'"),
        (lambda x: x.at[whole(x[0])].set(0), "computed position"),
        (lambda x: x.at[whole(x[0])].add(1), "computed position"),
        (lambda x: jnp.lexsort([x, -x]), "several keys"),
        (lambda x: x.astype(jnp.float16), "float16"),
        (lambda x: whole(x) + 2**24 + 1 + (2**24 + 1), "whole numbers above"),
        (lambda x: x + jax.random.normal(jax.random.key(0), (4,)), "random"),
        (lambda x: np.sin(x), "jax.numpy"),
        (lambda x: x[:3], r"4 outputs, but got shape \(3,\)"),
        (lambda x: x + jnp.sum(x[0] * jnp.ones((10**5, 10**5))), "limited to"),
        (lambda x: lax.fori_loop(0, 10**6, lambda _, y: y / 2, x), "loop of more than"),
    ],
)
def test_what_cannot_be_exported_is_named(function, cause):
    with pytest.raises(InputError, match=cause):
        traced(lambda _, x: function(x), inputs=4, outputs=4)
