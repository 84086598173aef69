"""What SCPO is asked to do: the user's functions, checked and compiled, and the settings."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from safeclone.batching import precise
from safeclone.errors import InputError, unknown
from safeclone.scpo.weights import Layout, Vector

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
ALGORITHMS = ("sliding", "paper")
MAX_BANK_SIZE = 256


@dataclass(frozen=True, eq=False)
class Settings:
    """How steps are proposed and certified.

    Attributes:
        algorithm: `"paper"` banks the raw step and the latest updates, evaluates them at full
            length, and projects in the Euclidean norm. `"sliding"` is ours: see `bank`.
        proposal: an Optax optimiser that proposes the raw step. By default `"sliding"` minimises
            a quadratic model of the loss, which needs no learning rate but suits only losses
            with little noise, and `"paper"` takes gradient steps at a rate of 0.1.
        bank_size: the most candidates in a step. Each costs one evaluation of the constraints.
            `"sliding"` uses as many as the active constraints call for. `"paper"` defaults to 8.
        curvature: bounds on the norm of the constraints' Hessians, one for all or one each. By
            default they are estimated from the evaluations. Either kind is tightened when a
            re-check fails and relaxes afterwards, given ones never below what was given.
        trust_radius: the longest update, in the Euclidean norm of all the weights.
        retries: how often one step tightens and re-solves before its update is zero.
        seed: of the random directions that fill a bank.
    """

    algorithm: str = "sliding"
    proposal: optax.GradientTransformation | None = None
    bank_size: int = 64
    curvature: ArrayLike | None = None
    trust_radius: float = np.inf
    retries: int = 6
    seed: int = 0

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise unknown("algorithm", self.algorithm, ALGORITHMS)
        if not isinstance(self.proposal, optax.GradientTransformation | None):
            raise InputError(f"proposal must be an Optax optimiser, not {self.proposal!r}.")
        require_count("bank_size", self.bank_size, 1, MAX_BANK_SIZE)
        require_count("retries", self.retries, 0)
        require_count("seed", self.seed, 0)
        if not self.trust_radius > 0:
            raise InputError(f"trust_radius must be positive, not {self.trust_radius}.")
        bounds = np.asarray(0 if self.curvature is None else self.curvature, float)
        if not (np.isfinite(bounds) & (bounds >= 0)).all():
            raise InputError(f"curvature must be finite and not negative, but is {bounds}.")


def require_count(name: str, value: Any, least: int, most: float = np.inf) -> None:
    """Refuse anything but a whole number from `least` to `most`."""
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        span = f"of at least {least}" if most == np.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


class Problem:
    """Minimise `loss(params)` while every value of `constraints(params)` stays at most 0.

    Args:
        loss: a JAX function `loss(params)`, or `loss(params, batch)` for minibatches.
        constraints: any Python callable that gives an array, or a dict of named arrays. It is
            never differentiated. Weights are accepted only after a plain call on them, so
            compile it yourself (`jax.jit`) if that call is slow.
        params: the feasible weights to start from, as any pytree.
        map: evaluates a bank, as in `map(constraints, candidates)`; an executor's `map` spreads
            it over workers. By default a bank is one batched call if JAX can trace the
            constraints, and a loop if not. Pass the builtin `map` to rule tracing out.
        settings: the fields of `Settings`.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        constraints: Callable[[Any], Any],
        params: Any,
        *,
        map: Map | None = None,
        **settings: Any,
    ) -> None:
        for name in settings.keys() - Settings.__dataclass_fields__.keys():
            raise unknown("setting", name, Settings.__dataclass_fields__)
        if settings.get("algorithm") == "paper":
            settings = {"bank_size": 8} | settings
        self.settings = Settings(**settings)
        self.layout = layout = Layout(params)
        self.proposal = self.settings.proposal
        if self.proposal is None and self.settings.algorithm == "paper":
            self.proposal = optax.sgd(0.1)
        self._constraints, self._map = constraints, map

        def value(vector: jax.Array, batch: Any) -> jax.Array:
            try:
                result = loss(layout.params(vector), *(() if batch is None else (batch,)))
            except jax.errors.JAXTypeError as error:
                cause = str(error).splitlines()[0]
                raise InputError(f"The loss must be written with jax.numpy. {cause}") from error
            if jnp.shape(result) != ():
                raise InputError(f"The loss must be one number, but has shape {jnp.shape(result)}.")
            return result

        def propose(gradient: jax.Array, state: Any, vector: jax.Array) -> Any:
            assert self.proposal is not None
            return self.proposal.update(layout.weights(gradient), state, layout.weights(vector))

        def values(vector: jax.Array) -> jax.Array:
            parts = _parts(constraints(layout.params(vector))).values()
            return jnp.concatenate([jnp.asarray(part).ravel() for part in parts])

        self._value, self._gradient = jax.jit(value), jax.jit(jax.value_and_grad(value))
        self._propose, self._batched = jax.jit(propose), jax.jit(precise(jax.vmap(values)))

        first = _parts(constraints(layout.params(layout.start)))
        self.start_values = _vector(first)
        self.names = [
            name if np.size(part) == 1 else f"{name}[{index}]"
            for name, part in first.items()
            for index in range(np.size(part))
        ]
        if not self.names:
            raise InputError("constraints returned no values.")
        if map is None and not self._traceable():
            self._map = builtins.map

    def params(self, weights: Vector) -> Any:
        """The pytree for a vector such as `state.weights`."""
        return self.layout.params(np.asarray(weights))

    def loss(self, weights: Vector, batch: Any) -> float:
        """The loss alone."""
        return float(self._value(weights, batch))

    def gradient(self, weights: Vector, batch: Any) -> tuple[float, Vector]:
        """The loss and its gradient."""
        value, gradient = self._gradient(weights, batch)
        return float(value), np.asarray(gradient).astype(np.float64)

    def propose(self, gradient: Vector, state: Any, weights: Vector) -> tuple[Vector, Any]:
        """The Optax optimiser's step, and its next state."""
        update, state = self._propose(gradient, state, weights)
        return self.layout.flatten(update), state

    def check(self, weights: Vector) -> np.ndarray:
        """The constraints by a plain call, with infinity for any value that is not finite."""
        return self._checked(self._constraints(self.params(weights)))

    def sample(self, weights: Vector, updates: np.ndarray) -> np.ndarray:
        """The constraints after each of the `updates`, one row each."""
        if self._map is not None:
            results = self._map(self._constraints, (self.params(weights + row) for row in updates))
            return np.array([self._checked(result) for result in results])
        # Padding to one of a few sizes keeps a bank of changing width from recompiling.
        most = self.settings.bank_size
        rows = next((size for size in (8, 24) if len(updates) <= size < most), most)
        points = np.empty((rows, len(weights)), jax.dtypes.canonicalize_dtype(float))
        np.add(weights, updates, out=points[: len(updates)])
        points[len(updates) :] = weights
        return _finite(np.asarray(self._batched(points))[: len(updates)])

    def _checked(self, result: Any) -> np.ndarray:
        values = _vector(_parts(result))
        if len(values) != len(self.names):
            raise InputError(f"constraints gave {len(self.names)} values, then {len(values)}.")
        return values

    def _traceable(self) -> bool:
        """Whether the batched constraints run, and agree with the plain call at the start."""
        try:
            traced = self.sample(self.layout.start, np.zeros((1, self.layout.size)))[0]
        except Exception:
            return False
        size = np.abs(self.start_values[np.isfinite(self.start_values)]).max(initial=0)
        return np.allclose(traced, self.start_values, rtol=1e-3, atol=1e-3 * size)


def _parts(result: Any) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else {"constraint": result}


def _vector(parts: Mapping[str, Any]) -> np.ndarray:
    arrays = [np.asarray(part).ravel() for part in parts.values()]
    for name, array in zip(parts, arrays, strict=True):
        if not jnp.issubdtype(array.dtype, jnp.number):
            raise InputError(
                f"{name} must be numbers that are at most 0 where feasible, not {array.dtype}."
            )
    return _finite(np.concatenate([np.zeros(0), *arrays], dtype=np.float64, casting="unsafe"))


def _finite(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    return np.where(np.isfinite(values), values, np.inf)
