"""What the three convex toys share: a fixed set of states, a small network and the optimum."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from safeclone.methods import Method, MethodState
from safeclone.safety.convex import project_polytope

Layers = list[tuple[Any, Any]]

# Minibatches drawn an iteration: the imitation step's, and one for each step of the longest block.
_DRAWS = 32


def iterate(
    method: Method,
    params: PyTree,
    data: PyTree,
    rates: Iterable[float],
    minibatch: tuple[np.random.Generator, int] | None = None,
) -> Iterator[MethodState]:
    """The state before training, and after an iteration at each of the `rates`.

    Every step sees all of `data`, or else its own `minibatch`: a generator and a number of rows.
    """
    state, data = jax.device_put((method.init(params), data))
    yield state
    for rate in rates:
        rows = None
        if minibatch is not None:
            rng, size = minibatch
            rows = rng.integers(len(jax.tree.leaves(data)[0]), size=(_DRAWS, size), dtype=np.int32)
        state = _step(method, state, data, rows, np.float32(rate))
        yield state


@jax.jit
def _step(method: Method, state: MethodState, data: PyTree, rows: Any, rate: Array) -> MethodState:
    def draw(index: Any) -> PyTree:
        return data if rows is None else jax.tree.map(lambda x: x[rows[index % _DRAWS]], data)

    return method.step(state, draw(-1), draw, rate)[0]


def random_layers(rng: np.random.Generator, sizes: Sequence[int]) -> Layers:
    """Weights and biases of a dense network, uniform within ±1/√inputs."""

    def uniform(inputs: int, *shape: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)

    return [(uniform(n, n, m), uniform(n, 1, m)) for n, m in pairwise(sizes)]


def network(layers: Layers, inputs: Any) -> Array:
    """A ReLU network, on a batch."""
    for weights, bias in layers[:-1]:
        inputs = jax.nn.relu(inputs @ weights + bias)
    return jnp.asarray(inputs @ layers[-1][0] + layers[-1][1])


def quadratic(hessian: Any, errors: Array) -> Array:
    """The mean of ½ eᵀ H e over the rows e."""
    return jnp.mean(jnp.sum(errors @ hessian * errors, axis=1)) / 2


def optimum(hessian: np.ndarray, free: np.ndarray, matrix: Any, upper: Any, lower: Any) -> Any:
    """v*: the cheapest point of each polytope, for a quadratic cost that is least at `free`."""
    root = np.linalg.cholesky(hessian)
    inverse = np.linalg.inv(root)
    return np.asarray(_project(free @ root, matrix @ inverse.T, upper, lower)) @ inverse


_project = jax.jit(project_polytope)


def spread(values: Any, form: str = ".3g") -> str:
    """The mean over seeds, with the least and the greatest."""
    return f"{np.mean(values):{form}} ({np.min(values):{form}} to {np.max(values):{form}})"
