"""All that changes in training, as arrays of fixed shapes. Resuming is loading it."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from safeclone.methods import MethodState
from safeclone.network import Weights


class Buffer(NamedTuple):
    """A pytree of rows with spare room, so that adding to it causes no new trace."""

    rows: Any
    size: np.ndarray

    @classmethod
    def empty(cls, like: Any, capacity: int) -> Self:
        """Room for `capacity` rows like those in `like`."""
        rows = jax.tree.map(lambda x: np.zeros((max(capacity, 1), *x.shape[1:]), x.dtype), like)
        return cls(rows, np.zeros((), np.int32))

    def added(self, rows: Any) -> Self:
        """A copy with `rows` at its end."""
        end = int(self.size) + len(jax.tree.leaves(rows)[0])

        def joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            old = np.array(old)
            old[int(self.size) : end] = new
            return old

        if end == self.size:
            return self
        return type(self)(jax.tree.map(joined, self.rows, rows), np.asarray(end, np.int32))

    @property
    def filled(self) -> Any:
        """The rows that are in use."""
        return take(self.rows, slice(int(self.size)))


def take(rows: Any, index: Any) -> Any:
    """The same rows of every array in a pytree."""
    return jax.tree.map(lambda array: array[index], rows)


class Record(NamedTuple):
    """One round's figures."""

    loss: float = 0.0
    corrected: float = 0.0
    """The share of stored safety states at which the policy's action is not safe."""
    validation_violating: int = 0
    validation_episodes: int = 0
    mining_violating: int = 0
    labels: int = 0
    failed_labels: int = 0
    corrected_labels: int = 0


class TrainState(NamedTuple):
    """Attributes:
    labelled: rows of (network input, label).
    guarded: rows of (network input, safe set): the safety states.
    backup: the learned backup's weights, for which those sets hold; empty if it is the user's.
    best, best_round: the weights that validation prefers.
    history: a `Record` for each round.
    """

    round: np.ndarray
    method: MethodState
    labelled: Buffer
    guarded: Buffer
    backup: Weights
    best: Weights
    best_round: np.ndarray
    history: np.ndarray

    @property
    def records(self) -> list[Record]:
        """The finished rounds."""
        rows = np.asarray(self.history)[: int(self.round)].tolist()
        return [Record(row[0], row[1], *map(int, row[2:])) for row in rows]
