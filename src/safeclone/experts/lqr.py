"""The linear-quadratic regulator."""

import numpy as np
import scipy
from numpy.typing import ArrayLike


def lqr(a: ArrayLike, b: ArrayLike, q: ArrayLike, r: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The gain K and cost-to-go P of u = -Kx, for x' = Ax + Bu and the cost Σ xᵀQx + uᵀRu."""
    a, b, q, r = (np.atleast_2d(np.asarray(matrix, float)) for matrix in (a, b, q, r))
    p = scipy.linalg.solve_discrete_are(a, b, q, r)
    return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a), p
