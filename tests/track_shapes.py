"""Synthetic centre-line files with the features of real ones."""

import numpy as np

HEADER = "# x_m, y_m, w_tr_right_m, w_tr_left_m"


def write_track(path, points, right=1.0, left=1.0):
    rows = np.column_stack(np.broadcast_arrays(points.real, points.imag, right, left))
    np.savetxt(path, rows, delimiter=", ", header=HEADER, comments="", fmt="%.9f")
    return path


def angles(count):
    return np.linspace(0, 2 * np.pi, count, endpoint=False)


def oval(count=200):
    return 15 * np.cos(angles(count)) + 9j * np.sin(angles(count))


def figure_of_eight(count=300):
    return 30 * np.cos(angles(count)) + 14j * np.sin(2 * angles(count))


def polygon(corners, spacing=0.4):
    """Straights that meet at sharp corners, where normals cross."""
    sides = zip(corners, np.roll(corners, -1), strict=True)
    return np.concatenate(
        [np.linspace(a, b, round(abs(b - a) / spacing), endpoint=False) for a, b in sides]
    )


def hairpins(radius, straight=10.0):
    """Two straights, `2 * radius` apart, joined by half circles."""
    bend = straight + radius * np.exp(1j * np.linspace(-np.pi / 2, np.pi / 2, 10, endpoint=False))
    half = np.append(np.linspace(-straight, straight, 50, endpoint=False) - 1j * radius, bend)
    return np.append(half, -half)
