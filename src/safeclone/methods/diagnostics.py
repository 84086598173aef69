"""The quantities of the interleaving paper's analysis, measured on any run.

A gradient step that is meant to move the outputs along -g moves them along -Hg, where H is the
network's tangent kernel. The *distortion* of the step is the tangent of the angle between the
two: what it moves sideways for each unit that it moves as meant. H is never formed.
"""

import math
from typing import Any

import jax
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.methods.base import Problem


def diagnose(
    problem: Problem,
    params: PyTree,
    batch: Any,
    safety_batch: Any,
    *,
    safety_weight: float = 1.0,
    block: int = 8,
    loss_gradient: ArrayLike | None = None,
) -> dict[str, Any]:
    """Check the conditions of Theorem 1 (arXiv 2610.07167) at `params`, for plain gradient steps.

    Args:
        safety_weight: the λ at which the bias of fused training is predicted.
        block: safety steps to try, on a copy of the weights. Each has refreshed targets and the
            length that is best for the linearised network.
        loss_gradient: ∇ℓ with respect to the outputs at each safety state: output minus label,
            for cloning. By default it is inferred, as the gradient there that best explains the
            loss's gradient in the weights. That tends to understate κ and the bias.

    Returns:
        JSON values, with None for what is undefined:
        `corrected` and `no_target`, shares of the safety states;
        `residuals`, the RMS distance to the targets before the block and after each step;
        `kappa` and `kappa_safety`, the distortions of the imitation step and of the worst safety
        step; `fused_bias`, ‖∇ℓ‖/λ as an RMS over states;
        `feasibility_condition` (κ_S < 1), `conditions_hold` (κ + κ_S < 1), and a `verdict` in
        words.
    """
    if not safety_weight >= 0 or block < 1:
        raise InputError(f"Need safety_weight >= 0 and block >= 1, not {safety_weight}, {block}.")
    network = _Network(problem, params, safety_batch)
    errors, usable = network.errors(network.weights)
    if loss_gradient is None:
        gradient = network.implied(jax.jit(jax.grad(problem.loss))(params, batch))
    else:
        gradient = np.asarray(loss_gradient, float)
    if gradient.shape != errors.shape:
        raise InputError(f"loss_gradient must have shape {errors.shape}, not {gradient.shape}.")

    kappa = distortion(gradient, network.step(network.weights, gradient)[1])
    residuals, tilts = _try_block(network, errors, block)
    kappa_safety = float(np.max(tilts)) if tilts else math.nan
    corrected = float(errors.any(axis=1).mean())
    return {
        "corrected": corrected,
        "no_target": float(1 - usable.mean()),
        "residuals": [_number(residual) for residual in residuals],
        "kappa": _number(kappa),
        "kappa_safety": _number(kappa_safety),
        "fused_bias": _number(rms(gradient) / safety_weight) if safety_weight else None,
        "feasibility_condition": kappa_safety < 1 if tilts else None,
        "conditions_hold": kappa + kappa_safety < 1 if tilts else None,
        "verdict": _verdict(kappa, kappa_safety, corrected, bool(usable.any())),
    }


def distortion(meant: np.ndarray, made: np.ndarray) -> float:
    """The tangent of the angle between two moves; infinite if `made` makes no progress."""
    if not meant.any():
        return 0.0
    direction = meant / np.linalg.norm(meant)
    along = np.vdot(made, direction)
    return math.inf if along <= 0 else float(np.linalg.norm(made - along * direction) / along)


def rms(rows: np.ndarray) -> float:
    """The root mean square length of the rows: the distance that the analysis uses."""
    return float(np.linalg.norm(rows) / math.sqrt(len(rows)))


class _Network:
    """Outputs, targets and Jacobian products at the safety states, each compiled once."""

    def __init__(self, problem: Problem, params: PyTree, safety_batch: Any) -> None:
        flat, unravel = ravel_pytree(params)
        self.weights, self._states = np.asarray(flat), safety_batch

        def outputs(weights: Any, states: Any) -> Any:
            return problem.outputs(unravel(weights), states)

        self._outputs, self._project = jax.jit(outputs), jax.jit(problem.project)
        self._push = jax.jit(lambda w, x, dw: jax.jvp(lambda w: outputs(w, x), (w,), (dw,))[1])
        self._pull = jax.jit(lambda w, x, dv: jax.vjp(lambda w: outputs(w, x), w)[1](dv)[0])
        self._like = self._outputs(self.weights, safety_batch)
        if not len(self._like):
            raise InputError("The safety batch holds no states.")

    def errors(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Outputs minus targets, zero where there is no target, and which states have one."""
        outputs = self._outputs(weights, self._states)
        targets = np.asarray(self._project(outputs, self._states), float)
        usable = np.isfinite(targets).all(axis=1) & np.isfinite(np.asarray(outputs)).all(axis=1)
        errors = np.zeros_like(targets)
        errors[usable] = np.asarray(outputs)[usable] - targets[usable]
        return errors, usable

    def push(self, weights: np.ndarray, move: np.ndarray) -> np.ndarray:
        return np.asarray(self._push(weights, self._states, move.astype(weights.dtype)), float)

    def pull(self, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient = gradient.astype(self._like.dtype).reshape(self._like.shape)
        return np.asarray(self._pull(weights, self._states, gradient), float)

    def step(self, weights: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How a gradient in the outputs moves the weights, and how that moves the outputs."""
        move = self.pull(weights, gradient)
        return move, self.push(weights, move)

    def implied(self, weight_gradient: PyTree) -> np.ndarray:
        """The g for which the mean of Jᵀg over the states is nearest to `weight_gradient`."""
        flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(weight_gradient)])
        if not np.isfinite(flat).all():
            return np.full(self._like.shape, np.nan)
        operator = scipy.sparse.linalg.LinearOperator(
            (flat.size, self._like.size),
            matvec=lambda gradient: self.pull(self.weights, gradient),
            rmatvec=lambda move: self.push(self.weights, move).ravel(),
            dtype=float,
        )
        total = len(self._like) * flat.astype(float)
        solved = scipy.sparse.linalg.lsqr(operator, total, atol=1e-5, btol=1e-5, iter_lim=50)
        return solved[0].reshape(self._like.shape)


def _try_block(network: _Network, errors: np.ndarray, steps: int) -> tuple[list, list]:
    """The residuals along a safety block and the distortion of each step, until it is done."""
    weights, residuals, tilts = network.weights, [rms(errors)], []
    for _ in range(steps):
        # Further down, the direction of the residual is rounding error.
        if residuals[-1] <= 1e-4 * residuals[0]:
            break
        move, change = network.step(weights, errors)
        tilts.append(distortion(errors, change))
        if not math.isfinite(tilts[-1]):
            break
        length = np.vdot(errors, change) / np.vdot(change, change)
        weights = (weights - length * move).astype(weights.dtype)
        errors, _ = network.errors(weights)
        residuals.append(rms(errors))
    return residuals, tilts


def _verdict(kappa: float, kappa_safety: float, corrected: float, any_target: bool) -> str:
    if not any_target:
        return "No state has a finite output and a safe target, so the theorem does not apply."
    if not corrected:
        return "No state needs correction, so the theorem's conditions cannot be measured."
    measured = (
        f"With {corrected:.1%} of states corrected, κ = {kappa:.2g}, κ_S = {kappa_safety:.2g}"
    )
    if kappa + kappa_safety < 1:
        return (
            f"{measured}: the theorem's condition κ + κ_S < 1 holds at these weights. The theorem "
            "also needs convex safe sets, and speaks only of the training states."
        )
    if kappa_safety < 1:
        return (
            f"{measured}: the condition for feasibility (κ_S < 1) holds at these weights, but the "
            "condition for nearing the constrained optimum (κ + κ_S < 1) does not."
        )
    return (
        f"{measured}: the theorem's conditions do not hold, since a safety step moves the outputs "
        "more sideways than toward safety. The evidence of safety is the measured rate alone."
    )


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
