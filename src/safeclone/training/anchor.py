"""Where a log has no data, a stand-in for the expert that steers back to where it has."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from safeclone import seeds
from safeclone.batching import batched
from safeclone.experts.base import Expert, Labeller, Labels
from safeclone.network import Network, Weights, mlp, network_of
from safeclone.safety.backup import Preference, as_backup, lesson
from safeclone.system import System
from safeclone.task import Task

PROTOTYPES = 256
"""Rows of the log that the anchor is drawn toward."""
MAPPED = 20_000
"""Rows of the log by which coverage is judged."""
PULL, IMITATION = 3.0, 3.0


class Coverage:
    """Which states are as close to the log as its rows are to each other, in network inputs."""

    def __init__(self, system: System, states: np.ndarray) -> None:
        self.system, self.states, self.network = system, states, network_of(system)
        sample = seeds.stream("coverage").permutation(len(states))[:MAPPED]
        self.tree = scipy.spatial.KDTree(np.unique(self.network.inputs(states[sample]), axis=0))
        gaps = self.tree.query(self.tree.data[:2000], k=2, eps=0.5)[0][:, 1]
        self.radius = float(np.median(gaps)) if self.tree.n > 1 else 0.0

    def __call__(self, states: np.ndarray) -> np.ndarray:
        inputs = self.network.inputs(states)
        return self.tree.query(inputs, eps=0.5, distance_upper_bound=self.radius)[0] <= self.radius

    def describe(self) -> str:
        """How much of the starts the log covers, and the signals in which it falls short."""
        starts = self.system.sample_starts(seeds.stream("coverage", "starts"), 2048)
        low, high = self.states.min(axis=0), self.states.max(axis=0)
        outside = ((starts < low[None]) | (starts > high[None])).mean(axis=0)
        gaps = [
            f"{signal.name} only from {low[i]:.3g} to {high[i]:.3g} {signal.unit}".rstrip()
            + f" ({outside[i]:.0%} of the starts are outside)"
            for i, signal in enumerate(self.system.states)
            if outside[i] >= 0.1
        ]
        text = f"The log's {len(self.states):,} rows cover {self(starts).mean():.0%} of the starts."
        return f"{text} It has {'; '.join(gaps)}." if gaps else text


class Anchor(Expert):
    """A backup that is learned to act like the log, and to return to its states.

    Without a model to learn from, it is the task's own backup.
    """

    def __init__(
        self, task: Task, states: np.ndarray, labels: np.ndarray, seed: int, steps: int
    ) -> None:
        self._backup = task.backup
        if task.system.has_model:
            network = network_of(task.system)
            rows = np.resize(seeds.stream(seed, "anchor").permutation(len(states)), PROTOTYPES)
            data = network.inputs(states[rows]), labels[rows]
            self._backup = as_backup(task, lesson(task, seed, steps, _like_log(network), data)())
        assert self._backup is not None
        self._act = batched(self._backup)

    def start(self, system: System, episodes: int) -> Labeller:
        def label(states: np.ndarray) -> Labels:
            actions = np.clip(self._act(states), system.low, system.high)
            return Labels(actions, np.isfinite(actions).all(axis=1))

        return label


@lru_cache(maxsize=8)
def _like_log(network: Network) -> Preference:
    def preference(weights: Weights, states: Array, data: tuple[Array, Array]) -> Array:
        prototypes, labels = data
        inputs = jax.vmap(network.encode)(states)
        closeness = 2 * jax.lax.stop_gradient(inputs) @ prototypes.T
        closeness -= jnp.sum(prototypes**2, axis=1)[None]
        nearest = prototypes[jnp.argmax(closeness, axis=1)]
        distance = jnp.mean(jnp.sqrt(jnp.sum((inputs - nearest) ** 2, axis=1) + 0.01))
        error = jnp.mean(jnp.sum((jnp.tanh(mlp(weights, prototypes)) - labels) ** 2, axis=1))
        return PULL * distance + IMITATION * error

    return preference
