"""A safe start for control: a frozen backup, a residual that begins at zero, and constraints."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from safeclone import seeds
from safeclone.batching import precise
from safeclone.errors import InputError
from safeclone.network import Weights, mlp, network_of
from safeclone.policy import Policy
from safeclone.scpo.problem import require_count
from safeclone.system import Action, State, System

Backup = Callable[[State], Action]
Lyapunov = Callable[[State], Float[Array, ""]]
States = Float[Array, "starts n"]


def cost_to_go(
    system: System, backup: Backup, target: ArrayLike, weight: ArrayLike | None = None
) -> Lyapunov:
    """V(x) = eᵀPe, with e = x − target: the sum of eᵀ weight e as the linearised backup drives.

    It is a Lyapunov function of the backup near `target`. `weight` is the identity by default.
    """
    centre, size = np.asarray(target, np.float32), len(system.states)
    stage = np.eye(size) if weight is None else np.asarray(weight, float)
    if centre.shape != (size,) or stage.shape != (size, size):
        raise InputError(
            f"target and weight need the shapes {(size,)} and {(size, size)}, not "
            f"{centre.shape} and {stage.shape}."
        )
    if not system.has_model:
        raise InputError(
            "A black box cannot be linearised. Give it a `model`, or write V yourself."
        )
    closed = jax.jit(jax.jacfwd(lambda x: system.model(x, backup(x), system.params)))(centre)
    closed = np.asarray(closed, float)
    growth = np.abs(np.linalg.eigvals(closed)).max() if np.isfinite(closed).all() else np.inf
    if growth >= 1:
        raise InputError(
            f"The backup does not stabilise the target: an error grows {growth:.4g} times a step."
        )
    matrix = scipy.linalg.solve_discrete_lyapunov(closed.T, stage).astype(np.float32)
    return lambda state: jnp.sum((state - centre)[:, None] * matrix * (state - centre)[None])


class Residual:
    """The policy backup(x) + gate(x) · network(x), which is exactly the backup at first.

    Args:
        backup: a JAX function that stabilises the target. It is clipped, and never trained.
        lyapunov: V, which is zero at the target and falls at every step of the backup.
        inner: the backup acts alone where V ≤ inner. The gate is fully open from V = 4 inner.

    Attributes:
        weights: the network's weights to start from, with a last layer of zeros.
    """

    def __init__(
        self,
        system: System,
        backup: Backup,
        lyapunov: Lyapunov,
        inner: float,
        *,
        hidden: Sequence[int] = (16, 16),
        seed: int = 0,
    ) -> None:
        if not 0 < inner < np.inf:
            raise InputError(f"inner must be positive and finite, not {inner}.")
        state = jax.ShapeDtypeStruct((len(system.states),), np.float32)
        for name, function, shape in ("backup", backup, system.low.shape), ("V", lyapunov, ()):
            if (given := jax.eval_shape(function, state).shape) != shape:
                raise InputError(f"{name} must give shape {shape} for one state, not {given}.")
        self.system, self.lyapunov, self.inner = system, lyapunov, inner
        self.backup: Backup = lambda state: jnp.clip(backup(state), system.low, system.high)
        self._network, self._half = network_of(system), (system.high - system.low) / 2
        *layers, (matrix, bias) = self._network.init(seeds.stream(seed, "residual"), hidden)
        self.weights: Weights = [*layers, (jnp.zeros_like(matrix), bias)]

    def act(self, weights: Weights, state: State) -> Action:
        """The action for one state, before clipping."""
        gate = jnp.sqrt(jnp.clip(self.lyapunov(state) / self.inner, 1, 4)) - 1
        return self.backup(state) + gate * self._half * mlp(weights, self._network.encode(state))

    def policy(self, weights: Weights, name: str = "residual") -> Policy:
        """Backup, gate and network as one `Policy`, to save, evaluate and export."""
        system = self.system
        signals: dict[str, Any] = {"states": system.states, "actions": system.actions}
        return Policy.trace(
            self.act, weights, **signals, low=system.low, high=system.high, name=name
        )

    def constraints(
        self, starts: ArrayLike, steps: int = 5, fraction: float = 0.5
    ) -> Callable[[Weights], dict[str, Array]]:
        """The `margins` of this policy, as constraints for `minimize`.

        Those that no weights can change are left out if they hold: all of a rollout that starts
        in the backup's own region, and limits of the first step that the action does not reach.
        """
        points = np.asarray(starts, np.float32)
        if points.ndim != 2 or points.shape[1] != len(self.system.states):
            raise InputError(
                f"starts must have shape (count, {len(self.system.states)}), not {points.shape}."
            )
        if not np.isfinite(points).all():
            raise InputError("starts holds values that are not finite.")
        points = points[np.asarray(jax.jit(jax.vmap(self.lyapunov))(points)) > self.inner]
        if not len(points):
            raise InputError(f"The backup acts alone at every start: V is at most {self.inner}.")

        def after(actions: Any) -> np.ndarray:
            return self.system.limit_values(
                self.system.advance(self.system.params, points, actions)
            )

        backup = np.asarray(jax.jit(jax.vmap(self.backup))(points))
        limits, shape = after(backup), backup.shape
        drawn = seeds.stream("reach").uniform(-1, 1, (4, *shape)).astype(np.float32)
        others = self.system.from_unit(np.concatenate([drawn, np.sign(drawn), -np.sign(drawn)]))
        fixed = np.all([after(actions) == limits for actions in others], axis=(0, 1))
        fixed &= (limits <= 0).all(axis=0)
        names = (*self.system.constraint_names, *self.system.preference_names)
        late = {f"invariance {name}" for name, skip in zip(names, fixed, strict=True) if skip}

        @jax.jit
        @precise
        def values(weights: Weights) -> dict[str, Array]:
            found = self.margins(lambda state: self.act(weights, state), points, steps, fraction)
            return {name: part[name in late :] for name, part in found.items()}

        return values

    def margins(
        self, act: Backup, starts: Any, steps: int, fraction: float
    ) -> dict[str, Float[Array, "steps starts"]]:
        """Three conditions along the plant's rollouts under any `act`, each met if at most 0.

        - input: the action is within its limits with no clipping, in halves of its range.
        - invariance: the next state meets the system's constraints and preferences.
        - lyapunov: V falls by at least `fraction` of what the backup's action would take off it,
          in units of that decrease. It is infinite where the backup does not lower V, and is not
          asked where the backup acts alone.
        """
        require_count("steps", steps, 1)
        if not 0 < fraction < 1:
            raise InputError(f"fraction must lie strictly between 0 and 1, not {fraction}.")
        system, value = self.system, jax.vmap(self.lyapunov)
        low, high, half = system.low[None], system.high[None], self._half[None]
        limit_names = (*system.constraint_names, *system.preference_names)

        def advance(states: States, _: None) -> tuple[States, dict[str, Array]]:
            actions = jax.vmap(act)(states)
            after = self._plant(states, jnp.clip(actions, low, high))
            before = value(states)
            offered = before - value(self._plant(states, jax.vmap(self.backup)(states)))
            share = jnp.where(offered > 0, (before - value(after)) / offered, -jnp.inf)
            found = {"lyapunov": fraction - jnp.where(before <= self.inner, 1, share)}
            for side, excess in ("above", actions - high), ("below", low - actions):
                for signal, column in zip(system.actions, (excess / half).T, strict=True):
                    found[f"input {signal.name} {side}"] = column
            for name, column in zip(limit_names, jax.vmap(system.limits)(after).T, strict=True):
                found[f"invariance {name}"] = column
            return after, found

        return jax.lax.scan(advance, jnp.asarray(starts, jnp.float32), length=steps)[1]

    def _plant(self, states: States, actions: Array) -> States:
        system = self.system
        if not system.black_box:
            return jax.vmap(lambda x, u: system.step(x, u, system.params))(states, actions)
        return jax.pure_callback(
            lambda x, u: system.advance(system.params, np.array(x), np.array(u)),
            jax.ShapeDtypeStruct(states.shape, states.dtype),
            states,
            actions,
            vmap_method="sequential",
        )
