"""What is controlled: dynamics, constraints, action limits and where episodes start."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from safeclone import seeds
from safeclone.batching import batched
from safeclone.errors import InputError, unknown
from safeclone.fusion import fused
from safeclone.signals import Signal, as_signals

State = Float[Array, " n"]
Action = Float[Array, " m"]
Params = Mapping[str, Any]
Step = Callable[[State, Action, Params], State]
Constraints = Callable[[State], Any]
Box = tuple[ArrayLike, ArrayLike]
Sampler = Callable[[PRNGKeyArray], State]


class System:
    """A discrete-time system, written for one state with `jax.numpy`.

    Args:
        step: `step(state, action, params)` or `step(state, action)` gives the next state.
        constraints: maps a state to a dict of named values (or an array). The state is safe
            where every value is at most 0; an episode that leaves that set *violates*.
        action_limits: `(low, high)`. Every action is clipped to them before it is applied.
        starts: where episodes begin, as a box `(low, high)` or a function of a JAX key.
        states, actions: names of the signals, or `Signal`s with units.
        params: nominal values of the parameters that `step` receives.
        uncertainty: `(low, high)` for some of `params`. Safe sets hold across these ranges.
        operating_range: states that the policy should recover from, though the expert may
            never go there. A box or a function of a key; by default `starts`.
        preferences: like `constraints`, and enforced in training, but breaking one does not
            count as a violation. A speed limit, for example.
        margin_units: one unit of margin, in the limit's own terms, for some constraints or
            preferences by name. By default it is the limit's typical change in one step.
        features: maps a state to the network's input. It is exported with the policy.
        model: a cheaper or differentiable stand-in for `step`, used by the filter and the MPC.
            Results are always measured on `step`.
        black_box: `step` is ordinary Python on NumPy arrays, and cannot be traced by JAX.
        dt: seconds per step.
    """

    def __init__(
        self,
        *,
        step: Callable[..., Any],
        constraints: Constraints,
        action_limits: Box,
        starts: Box | Sampler,
        states: Sequence[str | Signal] = (),
        actions: Sequence[str | Signal] = (),
        params: Mapping[str, float] | None = None,
        uncertainty: Mapping[str, tuple[float, float]] | None = None,
        operating_range: Box | Sampler | None = None,
        preferences: Constraints | None = None,
        margin_units: Mapping[str, float] | None = None,
        features: Callable[[State], Array] | None = None,
        model: Callable[..., State] | None = None,
        black_box: bool = False,
        dt: float = 1.0,
    ) -> None:
        self.step: Step = _with_params(step)
        self.model: Step = self.step if model is None else _with_params(model)
        self.black_box = black_box
        self.has_model = model is not None or not black_box
        self.low, self.high = _box(action_limits, "action_limits")
        if np.any(self.low == self.high):
            raise InputError(f"action_limits leave an action no range: {self.low}, {self.high}.")
        self.starts = _sampler(starts, "starts")
        self.operating_range = (
            self.starts if operating_range is None else _sampler(operating_range, "operating_range")
        )
        self.features = features or (lambda state: state)
        self.dt = float(dt)
        self.params = {name: np.float32(value) for name, value in (params or {}).items()}
        self.uncertainty = dict(uncertainty or {})
        for name in self.uncertainty.keys() - self.params.keys():
            raise unknown("parameter in uncertainty", name, self.params)

        state = jax.eval_shape(self.starts, jax.random.key(0))
        if state.ndim != 1:
            raise InputError(f"starts must give one state vector, but gave shape {state.shape}.")
        self.states = as_signals(states, state.shape[0], "state")
        self.actions = as_signals(actions, len(self.low), "action")
        self.constraint_names, self.constraints = _named(constraints, state, "constraint")
        self.preference_names, self.preferences = _named(
            preferences or (lambda _: jnp.zeros(0)), state, "preference"
        )
        if not self.constraint_names:
            raise InputError("constraints returned no values.")
        self.limit_names = self.constraint_names + self.preference_names
        self.margin_units = dict(margin_units or {})
        for name, unit in self.margin_units.items():
            if name not in self.limit_names:
                raise unknown("limit in margin_units", name, self.limit_names)
            if not 0 < unit < np.inf:
                raise InputError(f"margin_units must be positive, but {name!r} has {unit}.")

    def limits(self, state: State) -> Float[Array, " constraints+preferences"]:
        """Everything that training keeps at or below 0: constraints, then preferences."""
        return jnp.concatenate([self.constraints(state), self.preferences(state)])

    def to_unit(self, action: Any) -> Any:
        """Physical actions as fractions of their range, with the limits at -1 and 1."""
        centre, half = self._centre_and_half(action.ndim)
        return (action - centre) / half

    def scale_action(self, unit: Any) -> Any:
        """The inverse of `to_unit`, with no clipping, so that it has a slope at the limits."""
        centre, half = self._centre_and_half(unit.ndim)
        return centre + half * unit

    def from_unit(self, unit: Any) -> Any:
        """The physical action, within its limits, for one on the scale of `to_unit`."""
        shape = (1,) * (unit.ndim - 1) + (-1,)
        return self.scale_action(unit).clip(self.low.reshape(shape), self.high.reshape(shape))

    def _centre_and_half(self, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (1,) * (ndim - 1) + (-1,)
        centre, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        return centre.reshape(shape), half.reshape(shape)

    def sample_starts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """`count` states from `starts`."""
        return self._draw(seeds.key_data(rng, count))[0]

    def sample_range(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """`count` states from `operating_range`."""
        return self._draw(seeds.key_data(rng, count))[1]

    @cached_property
    def _draw(self) -> Callable[..., Any]:
        def draw(data: Array) -> tuple[State, State]:
            key = jax.random.wrap_key_data(data, impl="threefry2x32")
            return self.starts(key), self.operating_range(key)

        return batched(draw)

    @cached_property
    def advance(self) -> Callable[[Params, np.ndarray, np.ndarray], np.ndarray]:
        """`advance(params, states, actions)`: the plant's next states for a batch."""
        if not self.black_box:
            step = fused(self.step)
            return batched(lambda params, x, u: step(x, u, params), shared=1, chunk=256)
        return lambda params, states, actions: np.array(
            [self.step(x.copy(), u.copy(), params) for x, u in zip(states, actions, strict=True)],
            np.float32,
        ).reshape(states.shape)

    def constraint_values(self, states: np.ndarray) -> np.ndarray:
        """`constraints` for a batch of states."""
        return self.limit_values(states)[:, : len(self.constraint_names)]

    @cached_property
    def limit_values(self) -> Callable[[np.ndarray], np.ndarray]:
        """`limits` for a batch of states."""
        return batched(self.limits, chunk=4096)

    @cached_property
    def transitions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """States of the operating range, random actions and the next states: for setting scales."""
        rng = seeds.stream("transitions")
        states = self.sample_range(rng, 512)
        actions = self.from_unit(rng.uniform(-1, 1, (512, len(self.actions))).astype(np.float32))
        return states, actions, self.advance(self.params, states, actions)

    @cached_property
    def step_change(self) -> np.ndarray:
        """The SD of each signal's change in one step: the unit of sensor noise.

        It is zero for context, such as a goal, that never changes within an episode.
        """
        before, _, after = self.transitions
        return _spread(before, after)

    @cached_property
    def limit_change(self) -> np.ndarray:
        """Each limit's unit of margin: the SD of its change in one step, unless it is given."""
        before, _, after = self.transitions
        spread = _spread(self.limit_values(before), self.limit_values(after))
        pairs = zip(self.limit_names, spread, strict=True)
        return np.array([self.margin_units.get(name, sd or 1) for name, sd in pairs], np.float32)


def _spread(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The SD of each column's finite changes; 0 if it has none."""
    with np.errstate(all="ignore"):
        spread = np.ma.masked_invalid(after.astype(float) - before).std(axis=0)
        return np.nan_to_num(spread.filled(0).astype(np.float32), posinf=0)


def _with_params(step: Callable[..., Any]) -> Step:
    try:
        inspect.signature(step).bind(0, 0, 0)
    except TypeError:
        return lambda state, action, _: step(state, action)
    return step


def _box(box: Box, name: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.atleast_1d(np.asarray(side, np.float32)) for side in box)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a pair (low, high) of numbers: {error}") from error
    if low.ndim != 1 or low.shape != high.shape:
        raise InputError(f"{name} needs two vectors of one length, not {low.shape}, {high.shape}.")
    if not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise InputError(f"{name} must be finite, with low <= high, but is {low}, {high}.")
    return low, high


def _sampler(source: Box | Sampler, name: str) -> Sampler:
    if callable(source):
        return lambda key: jnp.asarray(source(key), jnp.float32)
    low, high = _box(source, name)
    return lambda key: jax.random.uniform(key, low.shape, jnp.float32, low, high)


def _named(
    function: Constraints, state: jax.ShapeDtypeStruct, kind: str
) -> tuple[tuple[str, ...], Callable[[State], Array]]:
    """Names for the values of `function`, and a version of it that returns them as one vector."""
    names: list[str] = []

    def parts(state: State) -> dict[str, Array]:
        values = function(state)
        values = values if isinstance(values, Mapping) else {kind: values}
        return {name: jnp.asarray(value, state.dtype).ravel() for name, value in values.items()}

    def record(state: State) -> None:
        for name, value in parts(state).items():
            names.extend([name] if value.size == 1 else (f"{name}_{i}" for i in range(value.size)))

    try:
        jax.eval_shape(record, state)
    except Exception as error:
        raise InputError(
            f"The {kind}s failed on a state of shape {state.shape}. They must be written with "
            f"jax.numpy. {type(error).__name__}: {str(error).splitlines()[0]}"
        ) from error
    return tuple(names), lambda state: jnp.concatenate(list(parts(state).values()))
