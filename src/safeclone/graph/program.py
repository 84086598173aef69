"""All that a policy file holds: graphs with named signals, action limits and weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from safeclone.batching import batched
from safeclone.errors import InputError
from safeclone.graph.core import Graph, Tensors
from safeclone.graph.rows import on_rows
from safeclone.graph.tracing import trace
from safeclone.signals import Signal, as_signals

MAX_CONVERTERS = 16


@dataclass(frozen=True, eq=False)
class Function:
    """A graph with names for its signals.

    Every output is NaN if any input or output is not finite, so neither clipping nor a look-up
    can turn a broken measurement into a plausible result.
    """

    graph: Graph
    inputs: tuple[Signal, ...]
    outputs: tuple[Signal, ...]
    description: str = ""

    @classmethod
    def trace(
        cls,
        function: Callable[[Tensors, Array], Any],
        weights: Tensors,
        inputs: Sequence[str | Signal],
        outputs: Sequence[str | Signal],
        description: str = "",
        finish: Callable[[Array], Array] = lambda y: y,
    ) -> "Function":
        """Trace `finish(function(weights, x))`, where `function` gives one value an output."""
        if not (len(inputs) and len(outputs)):
            raise InputError("An exported function needs at least one input and one output.")

        def guarded(weights: Tensors, x: Array) -> Array:
            y = jnp.atleast_1d(jnp.asarray(function(weights, x), jnp.float32))
            if y.shape != (len(outputs),):
                raise InputError(f"Expected {len(outputs)} outputs, but got shape {y.shape}.")
            y = finish(y)
            # The sum is 0 if every term is finite, and NaN if not.
            return jnp.where(jnp.sum(jnp.concatenate([x, y]) * 0) == 0, y, jnp.nan)

        return cls(
            trace(guarded, weights, len(inputs)),
            as_signals(inputs, len(inputs), "input"),
            as_signals(outputs, len(outputs), "output"),
            description,
        )

    def __call__(self, x: ArrayLike, weights: Tensors | None = None) -> np.ndarray:
        """The outputs for one input vector or a batch of them."""
        return on_rows(lambda rows: self._compiled(weights or {}, rows), x, len(self.inputs))

    def one(self, weights: Tensors, x: Array) -> Array:
        """The outputs for one input vector, inside JAX."""
        if jnp.shape(x) != (len(self.inputs),):
            raise InputError(f"Expected shape ({len(self.inputs)},), not {jnp.shape(x)}.")
        return self.graph(weights, jnp.asarray(x, jnp.float32))

    def check(self, weights: Tensors) -> None:
        """Raise `InputError` unless the graph is sound and matches the signals."""
        self.graph.check(weights)
        for signals, index in ((self.inputs, 0), (self.outputs, self.graph.output)):
            if len(signals) != self.graph.nodes[index].size:
                raise InputError(f"{len(signals)} signals do not match the size of node {index}.")
        if self.graph.output not in self.graph.varying:
            raise InputError("The graph's output is not connected to its input.")

    @cached_property
    def _compiled(self) -> Callable[..., np.ndarray]:
        return batched(self.graph, shared=1)


@dataclass(frozen=True, eq=False)
class Program:
    """What is saved, loaded and exported."""

    name: str
    act: Function
    low: np.ndarray
    high: np.ndarray
    weights: Mapping[str, np.ndarray]
    converters: Mapping[str, Function]

    @property
    def functions(self) -> dict[str, Function]:
        """`act`, and then the converters."""
        return {"act": self.act, **self.converters}

    def check(self) -> None:
        """Raise `InputError` unless all parts are sound and fit together."""
        check_action_limits(self.low, self.high, len(self.act.outputs))
        self.act.check(self.weights)
        if len(self.converters) > MAX_CONVERTERS:
            raise InputError(f"A policy is limited to {MAX_CONVERTERS} converters.")
        for name, converter in self.converters.items():
            check_identifier(name, "A converter's name")
            if name in ("act", "self_test") or not name.islower():
                raise InputError(
                    f"A converter's name must be in lower case, and neither 'act' nor "
                    f"'self_test', but is {name!r}."
                )
            converter.check({})


def check_action_limits(low: np.ndarray, high: np.ndarray, count: int) -> None:
    """Raise `InputError` unless each of `count` actions has a finite range."""
    shaped = low.shape == high.shape == (count,)
    if not (shaped and np.isfinite([low, high]).all() and (low <= high).all()):
        raise InputError(f"Expected {count} finite limits with low <= high, not {low}, {high}.")


def check_identifier(name: str, role: str) -> None:
    """Raise `InputError` unless `name` can be part of a name in C."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise InputError(
            f"{role} must be a letter followed by at most 39 letters, digits or underscores, "
            f"not {name!r:.60}."
        )
