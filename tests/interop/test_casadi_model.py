import casadi as ca
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone.errors import InputError
from safeclone.interop.casadi_model import casadi_step, from_casadi
from safeclone.system import System

UNARY = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfinv"
BINARY = "atan2 fmod remainder fmin fmax hypot copysign power"


@pytest.fixture(scope="module")
def every_operation():
    z = ca.SX.sym("z", 2)
    x, y = z[0], z[1]
    values = ca.vertcat(
        *(getattr(ca, name)(x) for name in UNARY.split()),
        *(getattr(ca, name)(x, y) for name in BINARY.split()),
        *(ca.acosh(1 + x), ca.floor(y), ca.ceil(y), ca.sign(y), ca.fabs(y), 1 / y, 2 * x, -x),
        *(x + y, x - y, x * y, x / y, y**2, y**3, x**2.5, 2**y, x < y, x <= y, x == y, x != y),
        *(ca.logic_and(x < y, y < 1), ca.logic_or(x < y, y < -1), ca.if_else(y > 0, x, y), 3, 0),
    )
    translated = from_casadi(ca.Function("f", [z], [values]))
    reference = ca.Function("g", [z], [values, ca.jacobian(values, z)])
    return reference, jax.jit(lambda z: (translated(z), jax.jacrev(translated)(z)))


@given(seed=st.integers(0, 10_000))
def test_values_and_derivatives_match_casadi(every_operation, seed):
    reference, ours = every_operation
    rng = np.random.default_rng(seed)
    z = np.array([rng.uniform(0.1, 0.9), rng.choice([-1, 1]) * rng.uniform(1, 2)], np.float32)
    for got, expected in zip(ours(z), reference(z.astype(float)), strict=True):
        np.testing.assert_allclose(got, expected.full().squeeze(), rtol=1e-4, atol=1e-5)


def test_mx_with_matrices_sparsity_and_several_outputs():
    m, v = ca.MX.sym("m", 2, 3), ca.MX.sym("v", 3)
    function = ca.Function("f", [m, v], [m @ v, m.T, ca.diag(v), ca.sumsqr(v)])
    m, v = np.arange(6.0).reshape(2, 3), np.array([1.0, -2.0, 3.0])
    for got, expected in zip(
        from_casadi(function)(m, v), [m @ v, m.T, np.diag(v), 14], strict=True
    ):
        assert got.shape == np.shape(expected)
        np.testing.assert_allclose(got, expected)


def test_a_branch_not_taken_does_not_spoil_the_gradient():
    x = ca.SX.sym("x")
    guarded = from_casadi(ca.Function("f", [x], [ca.if_else(x > 0.1, 1 / ca.sqrt(x), 3 * x)]))
    slopes = jax.vmap(jax.grad(guarded))(jnp.array([-1.0, 0.0, 4.0]))
    np.testing.assert_allclose(slopes, [3, 3, -1 / 16])


def test_a_step_reads_parameters_by_name():
    x, u, mass = ca.SX.sym("x"), ca.SX.sym("u"), ca.SX.sym("mass")
    step = casadi_step(ca.Function("f", [x, u, mass], [x + u / mass], ["x", "u", "mass"], ["next"]))
    system = System(
        step=step, constraints=lambda x: x, action_limits=(-1, 1), starts=(0, 1), params={"mass": 4}
    )
    assert system.advance(system.params, np.ones((1, 1)), np.ones((1, 1))).tolist() == [[1.25]]
    with pytest.raises(InputError, match="parameter 'mass'"):
        step(np.ones(1), np.ones(1), {})
    with pytest.raises(InputError, match="shapes"):
        step(np.ones(2), np.ones(1), {"mass": 1})


def test_what_cannot_be_translated_is_named():
    x, symbol = ca.MX.sym("x"), ca.SX.sym("x")
    table = ca.interpolant("grip_table", "linear", [[0, 1]], [0, 1])
    with pytest.raises(InputError, match="grip_table"):
        from_casadi(ca.Function("f", [x], [table(x)]))
    with pytest.raises(InputError, match="operation printme"):
        from_casadi(ca.Function("f", [symbol], [symbol.printme(1)]))
    with pytest.raises(InputError, match=r"casadi\.Function, not SX"):
        from_casadi(symbol)
