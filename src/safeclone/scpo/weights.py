"""Any pytree of weights as one float64 vector, and back in its own types."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from safeclone.errors import InputError

Vector = Float[np.ndarray, " weights"]


class Layout:
    """Where each weight of `params` lies in the vector.

    Weights are the floating-point arrays, and the Python floats outside Equinox modules. Every
    other leaf is kept as it is. NumPy leaves stay NumPy's, so float64 ones keep their precision.
    """

    def __init__(self, params: Any) -> None:
        params = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if type(leaf) is float else leaf,
            params,
            is_leaf=lambda node: isinstance(node, eqx.Module),
        )
        weights, self._fixed = eqx.partition(params, _is_weight)
        self._leaves = jax.tree.leaves(weights)
        self._tree: Any = jax.tree.structure(weights)
        self._ends = np.cumsum([0, *(leaf.size for leaf in self._leaves)])
        self.size = int(self._ends[-1])
        if not self.size:
            raise InputError("params holds no floating-point weights.")
        self.start = self.flatten(weights)
        if not np.isfinite(self.start).all():
            raise InputError("params holds weights that are not finite.")
        dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in self._leaves)
        self.epsilon = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    def flatten(self, weights: Any) -> Vector:
        """A pytree shaped like `weights(...)`, as a vector."""
        leaves = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(weights)]
        return np.concatenate(leaves, dtype=np.float64, casting="unsafe")

    def weights(self, vector: Any) -> Any:
        """The pytree of weights alone, with NumPy leaves or, under a trace, JAX's."""
        traced = isinstance(vector, jax.Array)
        return self._tree.unflatten(
            vector[begin:end]
            .reshape(leaf.shape)
            .astype(jax.dtypes.canonicalize_dtype(leaf.dtype) if traced else leaf.dtype)
            for leaf, begin, end in zip(self._leaves, self._ends, self._ends[1:], strict=False)
        )

    def params(self, vector: Any) -> Any:
        """The user's pytree, holding the weights in `vector`."""
        leaves = [
            jax.device_put(new) if isinstance(old, jax.Array) else new
            for old, new in zip(self._leaves, jax.tree.leaves(self.weights(vector)), strict=True)
        ]
        return eqx.combine(self._tree.unflatten(leaves), self._fixed)

    def rounded(self, vector: Vector) -> Vector:
        """The nearest vector that the weights' own types can hold."""
        with np.errstate(over="ignore"):
            return self.flatten(self.weights(vector))


def _is_weight(leaf: Any) -> bool:
    if eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise InputError("params holds complex weights. Give real and imaginary parts instead.")
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
