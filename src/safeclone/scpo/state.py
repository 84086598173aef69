"""What one step hands to the next."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from safeclone.scpo.weights import Vector


class State(NamedTuple):
    """A pytree of arrays whose shapes never change, so saving it is a checkpoint.

    Attributes:
        weights: the feasible iterate. `problem.params(state.weights)` is its pytree.
        values: the constraints there.
        loss: the loss there, on the latest batch.
        memory: directions for the next bank, in order. Rows that are not in use are zero.
        width: how many candidates the next bank holds.
        curvature: the current bound for each constraint.
        slopes: the steepest that each constraint has been lately, which sizes its rounding error.
        damping: added to the loss's Hessian in its quadratic model.
        reach: the length that the next update is expected to have.
        proposal: the state of the Optax optimiser.
        steps, evaluations: steps taken, and weights at which the constraints were evaluated.
        rejections: re-checks that failed.
        stalls: how many of the latest updates in a row were zero.
    """

    weights: Vector
    values: Float[np.ndarray, " constraints"]
    loss: Float[np.ndarray, ""]
    memory: Float[np.ndarray, "directions weights"]
    width: Int[np.ndarray, ""]
    curvature: Float[np.ndarray, " constraints"]
    slopes: Float[np.ndarray, " constraints"]
    damping: Float[np.ndarray, ""]
    reach: Float[np.ndarray, ""]
    proposal: Any
    steps: Int[np.ndarray, ""]
    evaluations: Int[np.ndarray, ""]
    rejections: Int[np.ndarray, ""]
    stalls: Int[np.ndarray, ""]
