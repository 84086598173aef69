"""The small tanh networks that serve as policies and backups."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from safeclone import seeds
from safeclone.batching import batched
from safeclone.errors import InputError
from safeclone.system import Action, State, System

Weights = list[tuple[Array, Array]]


def mlp(weights: Weights, inputs: Float[Array, "*batch features"]) -> Float[Array, "*batch m"]:
    """Actions on the scale of `System.to_unit`, before clipping."""
    for index, (matrix, bias) in enumerate(weights):
        inputs = jnp.matmul(jnp.tanh(inputs) if index else inputs, matrix, precision="highest")
        inputs = inputs + jnp.broadcast_to(bias, inputs.shape)
    return inputs


class Network:
    """A system's features, scaled over its operating range, and then an `mlp`."""

    def __init__(self, system: System) -> None:
        self.system = system
        self._features = batched(lambda state: jnp.ravel(system.features(state)), chunk=2048)
        rng = seeds.stream("feature scale")
        sample = self._features(
            np.concatenate([system.sample_starts(rng, 512), system.sample_range(rng, 1536)])
        )
        if not np.isfinite(sample).all():
            raise InputError("The features are not finite on some states of the operating range.")
        self.mean, spread = sample.mean(axis=0), sample.std(axis=0)
        # A signal that starts at one value, such as a velocity at rest, is scaled by its change.
        before, _, after = system.transitions
        spread = np.fmax(spread, np.nanstd(self._features(after) - self._features(before), axis=0))
        self.gain = 1 / np.where(spread > 1e-6 * np.abs(self.mean), spread, np.float32(1))
        self.actions = batched(self.act, shared=1)

    def init(self, rng: np.random.Generator, hidden: Sequence[int]) -> Weights:
        """Random weights whose output is close to the middle of the action range."""
        sizes = list(pairwise([len(self.mean), *hidden, len(self.system.actions)]))
        gains = [1.0] * len(hidden) + [0.1]
        return [
            (
                jax.device_put((rng.normal(size=size) * gain / size[0] ** 0.5).astype(np.float32)),
                jax.device_put(np.zeros(size[1], np.float32)),
            )
            for size, gain in zip(sizes, gains, strict=True)
        ]

    def encode(self, state: State) -> Array:
        """The network's input for one state."""
        return (jnp.ravel(self.system.features(state)) - self.mean) * self.gain

    def inputs(self, states: np.ndarray) -> np.ndarray:
        """`encode` for a batch."""
        return (self._features(states) - self.mean[None]) * self.gain[None]

    def act(self, weights: Weights, state: State) -> Action:
        """The physical action for one state."""
        return self.system.from_unit(mlp(weights, self.encode(state)))


@lru_cache(maxsize=8)
def network_of(system: System) -> Network:
    """The system's `Network`, compiled once."""
    return Network(system)
