import control
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from safeclone.errors import InputError
from safeclone.interop.linear import control_step, linear_step, sampled_linear_step
from safeclone.system import System

A, B = [[0, 1], [0, 0]], [[0], [1]]


@given(st.integers(0, 10_000))
def test_sampling_is_exact(seed):
    rng = np.random.default_rng(seed)
    a, b, x, u = (rng.normal(size=shape) for shape in [(3, 3), (3, 2), 3, 2])
    exact = solve_ivp(lambda _, x: a @ x + b @ u, (0, 0.5), x, rtol=1e-9, atol=1e-9).y[:, -1]
    np.testing.assert_allclose(sampled_linear_step(a, b, 0.5)(x, u), exact, atol=1e-5)


def test_python_control_models_drive_a_system():
    model = control.ss(A, B, np.eye(2), 0)
    for step in (control_step(model, 0.1), control_step(model.sample(0.1))):
        system = System(
            step=step, constraints=lambda x: x, action_limits=(-1, 1), starts=([0, 0], [1, 1])
        )
        following = system.advance({}, np.array([[1.0, 2.0]]), np.array([[1.0]]))
        np.testing.assert_allclose(following, [[1.205, 2.1]], rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear_step(A, [[0, 1]]), r"\(2, 2\) and \(1, 2\)"),
        (lambda: linear_step(A, [np.nan, 1]), "finite"),
        (lambda: sampled_linear_step(A, B, 0), "positive"),
        (lambda: control_step(control.ss(A, B, np.eye(2), 0)), "Give dt"),
        (lambda: control_step(control.ss(A, B, np.eye(2), 0, 0.1), 0.2), "every 0.1 s"),
        (lambda: control_step(control.tf([1], [1, 0]), 0.1), "control.ss"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
