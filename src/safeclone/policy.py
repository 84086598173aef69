"""A trained controller that carries its own features, scaling and clipping."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from safeclone.errors import InputError
from safeclone.export import files
from safeclone.graph import storage
from safeclone.graph.program import Function, Program, check_action_limits
from safeclone.signals import Signal


class _Converter(Protocol):
    """What a policy needs of a `safeclone.task.Converter`."""

    @property
    def function(self) -> Callable[[Array], Array]: ...
    @property
    def inputs(self) -> Sequence[Signal]: ...
    @property
    def outputs(self) -> Sequence[Signal]: ...
    @property
    def description(self) -> str: ...


class Policy:
    """A map from raw states to physical actions within limits. Make one with `trace` or `load`.

    A state that is not finite gives an action of NaNs, never a plausible one.

    Attributes:
        states, actions: the signals, in order.
        low, high: the limits of the actions.
        weights: float32 arrays, named by their paths in the pytree that was traced.
        converters: further functions by name, each callable on one vector or a batch.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.name, self.low, self.high = program.name, program.low, program.high
        self.states, self.actions = program.act.inputs, program.act.outputs
        self.converters = program.converters
        for array in (self.low, self.high, *program.weights.values()):
            array.setflags(write=False)

    @classmethod
    def trace(
        cls,
        act: Callable[[Any, Float[Array, " n"]], Float[Array, " m"]],
        weights: PyTree,
        *,
        states: Sequence[str | Signal],
        actions: Sequence[str | Signal],
        low: ArrayLike,
        high: ArrayLike,
        name: str = "policy",
        converters: Mapping[str, _Converter] | None = None,
    ) -> "Policy":
        """Record `act(weights, state)`, followed by clipping to `low` and `high`.

        The floating-point arrays in `weights` stay adjustable. Its other leaves, and whatever
        `act` closes over, are fixed. An operation that cannot be exported raises `InputError`.
        """
        bottom, top = (np.array(side, np.float32, ndmin=1) for side in (low, high))
        check_action_limits(bottom, top, len(actions))

        def rebuilt(flat: Mapping[str, Array], state: Array) -> Array:
            tree = jax.tree.map_with_path(
                lambda path, leaf: flat[_name(path)] if _is_weight(leaf) else leaf, weights
            )
            return act(tree, state)

        flat = _stored(_flatten(weights))
        function = Function.trace(
            rebuilt, flat, states, actions, finish=lambda action: jnp.clip(action, bottom, top)
        )
        traced = {key: _trace_converter(key, item) for key, item in (converters or {}).items()}
        program = Program(name, function, bottom, top, flat, traced)
        program.check()
        return cls(program)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Policy":
        """Read a saved policy. It runs no code from the file; a bad file raises `InputError`."""
        return cls(storage.read(Path(path)))

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return dict(self._program.weights)

    def __call__(self, states: ArrayLike) -> np.ndarray:
        """The action for one state, or the actions for a batch."""
        return self._program.act(states, self._device_weights)

    @property
    def pure(self) -> Callable[[Float[Array, " n"]], Float[Array, " m"]]:
        """The policy for one state, as a pytree that can be passed to a compiled function."""
        return Partial(self._program.act.one, self._device_weights)

    def apply(self, weights: Mapping[str, Any], state: Float[Array, " n"]) -> Float[Array, " m"]:
        """The action for one state under other weights, for use in `jit`, `vmap` and `grad`."""
        return self._program.act.one(self._matching(weights), state)

    def with_weights(self, weights: PyTree) -> "Policy":
        """A copy with other weights, given like `.weights` or as the pytree that was traced.

        The copy shares this policy's compiled code.
        """
        return Policy(replace(self._program, weights=_stored(self._matching(weights))))

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, which is all that `load` needs."""
        files.write(Path(path), storage.to_bytes(self._program))

    def export_onnx(self, path: str | PathLike[str], function: str = "act") -> None:
        """Write an ONNX model with the input `state` and the output `action`, for any batch.

        If `function` names a converter, write that instead, from `input` to `output`.
        """
        from safeclone.export import onnx_model

        files.write(Path(path), onnx_model.build(self._program, function).SerializeToString())

    def export_c(self, folder: str | PathLike[str], prefix: str = "policy") -> list[Path]:
        """Write `<prefix>.h`, `<prefix>.c` and `<prefix>_test.c`, and return their paths.

        It replaces an earlier export, and raises `InputError` rather than replace another file.
        """
        from safeclone.export import c_files

        return c_files.export(self._program, Path(folder), prefix)

    def __repr__(self) -> str:
        count = sum(array.size for array in self.weights.values())
        sizes = f"{len(self.states)} states, {len(self.actions)} actions, {count:,} weights"
        return f"<Policy {self.name!r}: {sizes}>"

    @cached_property
    def _device_weights(self) -> dict[str, Array]:
        return jax.device_put(self.weights)

    def _matching(self, weights: PyTree) -> dict[str, Any]:
        flat = _flatten(weights)
        given, expected = ({k: x.shape for k, x in tree.items()} for tree in (flat, self.weights))
        for name in sorted(given.keys() | expected.keys()):
            if given.get(name) != expected.get(name):
                raise InputError(
                    f"The weight {name!r} is {expected.get(name, 'absent')} in the policy, "
                    f"but {given.get(name, 'absent')} in the weights given."
                )
        return flat


def _trace_converter(name: str, item: _Converter) -> Function:
    try:
        return Function.trace(
            lambda _, x: item.function(x), {}, item.inputs, item.outputs, item.description
        )
    except InputError as error:
        raise InputError(f"In the converter {name!r}: {error}") from error


def _is_weight(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "weights"


def _flatten(weights: PyTree) -> dict[str, Any]:
    named = [(_name(path), x) for path, x in jax.tree.leaves_with_path(weights) if _is_weight(x)]
    if len(dict(named)) < len(named):
        raise InputError(f"Two weights have the same path: {[name for name, _ in named]}.")
    return dict(named)


def _stored(flat: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(array, np.float32, order="C") for name, array in flat.items()}
