"""Linear dynamics, from matrices or from python-control."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.system import Action, State


@dataclass(frozen=True, eq=False)
class LinearStep:
    """The step x⁺ = A x + B u, for `System(step=...)`."""

    A: np.ndarray
    B: np.ndarray

    def __call__(self, state: State, action: Action) -> State:
        both = np.hstack([self.A, self.B])
        return jnp.matmul(both, jnp.concatenate([state, action]), precision="highest")


def linear_step(A: ArrayLike, B: ArrayLike) -> LinearStep:
    """The step of the discrete-time system x⁺ = A x + B u."""
    try:
        A, B = np.atleast_2d(np.asarray(A, float)), np.asarray(B, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"A and B must be matrices of numbers: {error}") from error
    B = B.reshape(-1, 1) if B.ndim < 2 else B
    if B.ndim != 2 or A.shape != (len(B), len(B)):
        raise InputError(f"A must be (n, n) and B (n, m), but they are {A.shape} and {B.shape}.")
    if not (np.isfinite(A).all() and np.isfinite(B).all()):
        raise InputError("A and B must be finite.")
    return LinearStep(A, B)


def sampled_linear_step(A: ArrayLike, B: ArrayLike, dt: float) -> LinearStep:
    """The exact step of dx/dt = A x + B u, with u held for `dt` seconds."""
    if not 0 < dt < np.inf:
        raise InputError(f"dt must be a positive number of seconds, not {dt}.")
    rates = linear_step(A, B)
    n, m = rates.B.shape
    flow = scipy.linalg.expm(dt * np.block([[rates.A, rates.B], [np.zeros((m, n + m))]]))
    return linear_step(flow[:n, :n], flow[:n, n:])


def control_step(model: Any, dt: float | None = None) -> LinearStep:
    """The step of a python-control `StateSpace`. A continuous one needs `dt`.

    The policy reads the model's state, so its outputs C and D play no part.
    """
    if not all(hasattr(model, name) for name in ("A", "B", "dt")):
        raise InputError(
            f"Expected a state-space model, not {type(model).__name__}. Convert a transfer "
            "function with control.ss, and linearise a nonlinear model or write it in JAX."
        )
    if model.dt is None:
        raise InputError("The model has dt=None. Give it dt=0 if continuous, or its sample time.")
    if model.dt == 0:
        if dt is None:
            raise InputError("The model is continuous. Give dt, the seconds between actions.")
        return sampled_linear_step(model.A, model.B, dt)
    if dt is not None and model.dt is not True and not np.isclose(dt, model.dt, atol=0):
        raise InputError(f"The model is sampled every {model.dt} s, but dt is {dt}.")
    return linear_step(model.A, model.B)
