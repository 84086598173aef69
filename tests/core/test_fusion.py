"""Fusing changes no result, and leaves alone what one kernel cannot hold."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone import fastmath, fusion
from safeclone.batching import compiled
from safeclone.fusion import fused, fused_both_ways

TABLE = np.linspace(-1, 1, 9, dtype=np.float32) ** 3


def arithmetic(x):
    a, b, c = x
    functions = (
        *(jnp.abs, jnp.ceil, jnp.floor, jnp.round, jnp.sign, jnp.square, jnp.sin, jnp.cos),
        *(jnp.exp, jnp.expm1, jnp.tanh, jax.nn.sigmoid, fastmath.sin, fastmath.arctan),
    )
    positive = (jnp.sqrt, jnp.log, jnp.log1p, jax.lax.rsqrt)
    return jnp.stack([
        *(function(a) for function in functions), *(function(1 + b**2) for function in positive),
        jnp.tan(c / 4), jnp.arctan2(a, 3 + b), (3 + a) ** c, jnp.fmod(a, 0.7), jnp.clip(a, b, 3),
        jnp.where((a < b) & ~(c >= a) | (b == c) | ~jnp.isfinite(a), -a, b / (3 + c)),
    ])  # fmt: skip


def movement(x):
    index = (2 * x[0] + 4).astype(jnp.int32)
    looped = jax.lax.scan(lambda y, _: (y[::-1] / 2, y), x, length=3)[1]
    chosen = jax.lax.cond(x[1] > 0, lambda: jnp.pad(x, 1), lambda: jnp.arange(5.0))
    return jnp.concatenate([looped.T.ravel(), chosen, jnp.tile(x, 2) * jnp.asarray(TABLE)[index]])


PLAIN = [arithmetic, movement]
DEGENERATE = {
    "identity": lambda x, u: x,
    "no-op": lambda x, u: x * 1 + 0,
    "constant": lambda x, u: jnp.ones(3),
    "an argument that XLA drops": lambda x, u: jnp.sin(jnp.concatenate([x, u])[:3]),
    "a table that JAX hoists": lambda x, u: x * jnp.asarray(TABLE)[x[0].astype(int).clip(0, 8)] + u,
}
OTHERS = {
    "product": lambda x: jnp.outer(x, x) @ x,
    "reduction": lambda x: x * x.sum(),
    "scatter": lambda x: x.at[(x[0] > 0).astype(jnp.int32)].set(1.0),
    "sort": jnp.sort,
    "callback": lambda x: jax.pure_callback(np.negative, x, x, vmap_method="expand_dims"),
}
BATCHED = {
    function: [compiled(jax.vmap(form)) for form in (function, fused(function))]
    for function in (*PLAIN, *OTHERS.values())
}


def draw(seed):
    return np.random.default_rng(seed).uniform(-2, 2, (64, 3)).astype(np.float32)


@pytest.mark.parametrize("function", BATCHED)
@given(seed=st.integers(0, 2**32))
def test_results_are_the_same(function, seed):
    plain, joined = (form(draw(seed)) for form in BATCHED[function])
    np.testing.assert_allclose(joined, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("function", [*PLAIN, OTHERS["reduction"]])
def test_gradients_are_the_same(function):
    plain, joined = (
        compiled(jax.grad(lambda x, form=form: jnp.sum(jnp.sin(jax.vmap(form)(x)))))(draw(0))
        for form in (function, fused_both_ways(function))
    )
    np.testing.assert_allclose(joined, plain, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("function", BATCHED)
def test_only_plain_arithmetic_on_a_cpu_becomes_one_kernel(function):
    program = BATCHED[function][1].lower(draw(0)).compile().as_text()
    assert ("inlineable" in program) == (function in PLAIN and jax.default_backend() == "cpu")


def test_a_large_function_is_compiled_as_usual(monkeypatch):
    monkeypatch.setattr(fusion, "MOST_OPERATIONS", 10)
    assert "inlineable" not in compiled(jax.vmap(fused(arithmetic))).lower(draw(0)).as_text()


@pytest.mark.parametrize("name", DEGENERATE)
def test_no_argument_is_left_unused(name):
    """That would abort the process. The constant `u` and the loop both invite it."""

    def rolled(step):
        def total(x):
            return jax.lax.scan(lambda x, _: (step(x, jnp.ones(3)), x), x, length=3)[1].sum()

        return compiled(jax.vmap(jax.value_and_grad(total)))(draw(0))

    plain, joined = rolled(DEGENERATE[name]), rolled(fused_both_ways(DEGENERATE[name]))
    for expected, found in zip(plain, joined, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU has these kernels.")
def test_differentiating_a_loop_gives_no_kernel_a_second_argument():
    def step(x):
        return x + jnp.sqrt(jnp.arange(3.0))

    def total(x):
        return jax.lax.scan(lambda x, _: (fused_both_ways(step)(x), x**2), x, length=3)[1].sum()

    program = compiled(jax.vmap(jax.grad(total))).lower(draw(0)).as_text()
    calls = re.findall(r"call @\S+?\((.*?)\).*inlineable", program)
    assert [call.count("%") for call in calls] == [1, 1]
