"""A batched, warm-started nonlinear MPC for any system and cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from safeclone.batching import batched, chunk_size, compiled, in_chunks
from safeclone.errors import InputError
from safeclone.experts import riccati
from safeclone.experts.base import Expert, Labeller, Labels
from safeclone.fastmath import once
from safeclone.fusion import fused
from safeclone.system import Action, State, System
from safeclone.traces import remembered

STEP_SIZES = (1.0, 0.4, 0.1)
SOFTNESS = 0.1
"""The width over which a limit's penalty sets in, in units of `System.limit_change`."""
FIRST_REACH = 4
"""A cold start solves for this many steps, and for one more in each later iteration."""


class Plan(NamedTuple):
    """A solution and its warm start. Inside the solver the batch is the last axis."""

    states: Float[Array, "batch steps+1 n"]
    actions: Float[Array, "batch steps m"]
    """On the scale of `System.to_unit`."""
    gains: Float[Array, "batch steps m 1+n"]
    damping: Float[Array, " batch"]
    cost: Float[Array, " batch"]


@dataclass(frozen=True, eq=False)
class MPC(Expert):
    """Minimises Σ cost(x, u) + terminal_cost(x_N) + penalties on the limits, by iLQR.

    Action limits are hard. Each of `System.limits`, g, costs `penalty(g)`: about
    stiffness · max(0, g + margin)² typical step costs, with g in units of `limit_change`.
    A solve fails if it is not finite or if its plan passes a constraint by more than `tolerance`.

    Attributes:
        iterations: for each warm-started solve. A cold start takes `horizon` + 10 more.
    """

    cost: Callable[[State, Action], Array]
    terminal_cost: Callable[[State], Array] | None = None
    horizon: int = 20
    margin: float = 1.0
    stiffness: float = 1.0
    tolerance: float = 0.0
    iterations: int = 3
    _solvers: dict[System, "Solver"] = field(default_factory=dict, init=False, repr=False)

    def solver(self, system: System) -> "Solver":
        """The compiled solver for `system`."""
        if system not in self._solvers:
            self._solvers[system] = Solver(self, system)
        return self._solvers[system]

    def start(self, system: System, episodes: int) -> Labeller:
        solver, plan = self.solver(system), None

        def label(states: np.ndarray) -> Labels:
            nonlocal plan
            plan, ok = solver.solve(states, plan)
            return Labels(system.from_unit(np.nan_to_num(plan.actions[:, 0])), ok)

        return label


class Solver:
    """An `MPC` bound to a system."""

    def __init__(self, mpc: MPC, system: System) -> None:
        if mpc.horizon < 1 or not system.has_model:
            raise InputError("The MPC needs a horizon of at least 1 and a JAX model.")
        self.mpc, self.system = mpc, system
        self.terminal_cost = mpc.terminal_cost or (lambda _: jnp.zeros(()))
        self.limit_scale = 1 / system.limit_change
        step_costs = batched(
            lambda x, u, after: mpc.cost(x, u) + self.terminal_cost(after) - self.terminal_cost(x)
        )(*system.transitions)
        self.cost_scale = float(np.nanmean(np.abs(step_costs))) or 1.0
        self._run = compiled(remembered(self._solve, self._essence))

    def solve(
        self, states: np.ndarray, previous: Plan | None = None, iterations: int | None = None
    ) -> tuple[Plan, np.ndarray]:
        """Plans from `states`, and which succeeded. `previous` is the plan of one step earlier."""
        horizon, n, m = self.mpc.horizon, len(self.system.states), len(self.system.actions)
        reach, count = horizon, iterations or self.mpc.iterations
        if previous is None:
            shapes = ((horizon + 1, n), (horizon, m), (horizon, m, 1 + n), (), ())
            previous = Plan._make(np.zeros((len(states), *shape), np.float32) for shape in shapes)
            reach, count = FIRST_REACH, count + horizon + 10
        rows = (np.asarray(states, np.float32), previous)
        # A few long episodes repay a second compilation: padding would be most of their work.
        chunk = 4 if len(states) <= 4 else chunk_size(32)
        *plan, ok = in_chunks(lambda rows: self._run(*rows, reach, count), rows, chunk)
        return Plan._make(plan), ok

    def residuals(self, state: State) -> Array:
        """The penalty on `state` is half the sum of their squares."""
        excess = self.system.limits(state) * self.limit_scale + self.mpc.margin
        smooth = (excess + jnp.sqrt(excess**2 + SOFTNESS**2)) / 2
        return float(np.sqrt(2 * self.mpc.stiffness)) * smooth

    def _stage(self, point: Array) -> Array:
        state, unit = jnp.split(point, [len(self.system.states)])
        return self.mpc.cost(state, self.system.scale_action(unit)) / self.cost_scale

    def _final(self, state: State) -> Array:
        return self.terminal_cost(state) / self.cost_scale

    def _next(self, point: Array) -> State:
        state, unit = jnp.split(point, [len(self.system.states)])
        return self.system.model(state, self.system.scale_action(unit), self.system.params)

    def _within(self, state: State) -> Array:
        values = self.system.constraints(state)
        return (values <= self.mpc.tolerance / self.limit_scale[: len(values)]).all()

    def _essence(self, states: Array, plan: Plan, *_: Array) -> Any:
        """All that `_solve` takes from the system and the `MPC`, except the shapes."""
        state, point = states[0], jnp.concatenate([states[0], plan.actions[0, 0]])
        at_state = self.residuals(state), self._final(state), self._within(state)
        return at_state, self._stage(point), self._next(point), self.cost_scale

    def _solve(self, states: Array, plan: Plan, reach: Array, count: Array) -> tuple[Array, ...]:
        """The fields of the new plan, and then whether it succeeded."""

        def shifted(rows: Array) -> Array:
            rows = jnp.nan_to_num(jnp.moveaxis(rows, 0, -1), posinf=0, neginf=0)
            return jnp.concatenate([rows[1:], rows[-1:]])

        # The first pass only rolls the shifted plan out from the new states, under its feedback.
        plan = Plan(
            shifted(plan.states),
            shifted(plan.actions),
            shifted(plan.gains).at[:, :, 0].set(0),
            plan.damping.clip(1e-3, 0.1),
            jnp.full(len(states), jnp.inf, states.dtype),
        )

        def iterate(index: Array, plan: Plan) -> Plan:
            plan = jax.lax.cond(
                index > 0, self._backward, lambda plan, _: plan, plan, reach + index - 1
            )
            grown = (index == 0) | (reach + index <= self.mpc.horizon)
            plan = plan._replace(cost=jnp.where(grown, jnp.inf, plan.cost))
            return self._forward(states.T, plan, reach + index, index == 0)

        plan = jax.lax.fori_loop(0, count + 1, iterate, plan)
        ok = jnp.isfinite(plan.cost) & _over(self._within, plan.states[1:]).all(axis=0)
        plan = plan._replace(cost=plan.cost * self.cost_scale)
        return *(jnp.moveaxis(rows, -1, 0) for rows in plan), ok

    def _backward(self, plan: Plan, reach: Array) -> Plan:
        rows = plan.states, plan.actions
        parts = fused(self._slopes)(*rows, reach), *fused(self._quadratics)(*rows, reach)
        return plan._replace(gains=fused(riccati.gains)(*parts, plan.actions, plan.damping))

    def _slopes(self, states: Array, actions: Array, reach: Array) -> Array:
        """The Jacobian of each step. From `reach` on, the state stands still."""
        jacobians = _jacobian(self._next, jnp.concatenate([states[:-1], actions], axis=1))
        still = jnp.eye(jacobians.shape[1], jacobians.shape[2])[None, :, :, None]
        return jnp.where(self._active(reach)[:, None, None], jacobians, still)

    def _quadratics(self, states: Array, actions: Array, reach: Array) -> tuple[Array, Array]:
        """[gradient Hessian] of each step's cost, and of the last state's."""
        m, sides = actions.shape[1], _linearised(self.residuals, states)
        penalties = jax.vmap(riccati.product)(sides[:, :, 1:], sides)
        costs = _linearised(jax.grad(self._stage), jnp.concatenate([states[:-1], actions], axis=1))
        costs += jnp.pad(penalties[:-1], ((0, 0), (0, m), (0, m), (0, 0)))
        terminal = _linearised(jax.grad(self._final), states[-1:])[0] + penalties[-1]
        return jnp.where(self._active(reach)[:, None, None], costs, 0), terminal

    def _active(self, reach: Array) -> Array:
        return (jnp.arange(self.mpc.horizon) < reach)[:, None]

    def _roll_out(self, start: Array, rows: Any, reach: Array, first: Array) -> tuple[Array, Array]:
        """The states and actions that follow the plan's `rows`, for every step size."""
        tries = len(STEP_SIZES)
        sizes = jnp.repeat(jnp.array(STEP_SIZES, start.dtype), start.shape[1] // tries)[None]
        feedback = jnp.where(first, sizes, 1)

        def advance(state: Array, inputs: Any) -> tuple[Array, tuple[Array, Array]]:
            index, *rows = inputs
            reference, action, gain = (jnp.tile(row, tries) for row in rows)
            offset = (state - reference)[:, None]
            correction = riccati.product(gain[:, 1:].swapaxes(0, 1), offset)[:, 0]
            action = (action + sizes * gain[:, 0] + feedback * correction).clip(-1, 1)
            after = jax.vmap(self._next, -1, -1)(jnp.concatenate([state, action]))
            after = jnp.where(index < reach, after, state)
            return after, (after, action)

        return jax.lax.scan(advance, start, (jnp.arange(self.mpc.horizon), *rows))[1]

    def _forward(self, start: Array, plan: Plan, reach: Array, first: Array) -> Plan:
        """Try every step size, side by side along the batch axis, and keep the best."""
        tries, batch = len(STEP_SIZES), start.shape[1]
        start = jnp.tile(start, tries)
        rows = plan.states[:-1], plan.actions, plan.gains
        reached, actions = fused(self._roll_out)(start, rows, reach, first)
        states = jnp.concatenate([start[None], reached])
        stages = _over(self._stage, jnp.concatenate([states[:-1], actions], axis=1))
        stages += riccati.total(_over(self.residuals, reached).swapaxes(0, 1) ** 2) / 2
        costs = jnp.where(self._active(reach), stages, 0).sum(axis=0)
        costs += (_over(self._final, reached[-1:]) - _over(self._final, start[None]))[0]

        best, factor = (plan.states, plan.actions, plan.cost), jnp.full(batch, 8.0)
        for index, change in enumerate((0.4, 1.5, 3.0)):
            tried = [rows[..., index * batch :][..., :batch] for rows in (states, actions, costs)]
            better = tried[2] < best[2]
            best = jax.tree.map(
                lambda new, old, better=better: jnp.where(
                    jnp.broadcast_to(better, old.shape), new, old
                ),
                tuple(tried),
                best,
            )
            factor = jnp.where(better, change, factor)
        damping = (plan.damping * jnp.where(first, 1, factor)).clip(1e-4, 1e4)
        return Plan(best[0], best[1], plan.gains, damping, best[2])


def _flat(points: Float[Array, "steps size batch"]) -> Float[Array, "size steps*batch"]:
    return points.swapaxes(0, 1).reshape(points.shape[1], -1)


def _unflat(values: Array, steps: int) -> Array:
    return jnp.moveaxis(values.reshape(*values.shape[:-1], steps, -1), -2, 0)


def _over(function: Callable[[Array], Array], points: Float[Array, "steps size batch"]) -> Array:
    """`function` of every point, with the steps first and the batch last."""
    return _unflat(jax.vmap(function, -1, -1)(_flat(points)), len(points))


def _jacobian(
    function: Callable[[Array], Array], points: Float[Array, "steps size batch"]
) -> Array:
    """Like `_over(jacfwd(function), points)`, but the batch stays innermost throughout."""
    flat = _flat(points)

    def column(direction: Array) -> Array:
        tangent = jnp.broadcast_to(direction[:, None], flat.shape)
        return jax.jvp(jax.vmap(function, -1, -1), (flat,), (tangent,))[1]

    return _unflat(jax.vmap(column, 0, 1)(jnp.eye(len(flat), dtype=flat.dtype)), len(points))


def _linearised(
    function: Callable[[Array], Array], points: Float[Array, "steps size batch"]
) -> Array:
    """[value Jacobian] at every point. For a gradient, that is [gradient Hessian]."""
    parts = _over(function, points)[:, :, None], _jacobian(function, points)
    return jnp.concatenate([once(part) for part in parts], axis=2)
