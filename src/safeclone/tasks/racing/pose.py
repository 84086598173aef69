"""From the pose that a real car knows to the state that a racing policy takes."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from safeclone import fastmath
from safeclone.errors import unknown
from safeclone.signals import Signal
from safeclone.task import Converter
from safeclone.tasks.racing.track import Track

_POSE = {"s": Signal("x", "m"), "e_y": Signal("y", "m"), "e_psi": Signal("psi", "rad")}
_FEWEST_MARKS = 256


def converters(track: Track, states: Sequence[Signal]) -> dict[str, Converter]:
    """`locate`, to be called once, and `pose_to_state`, to be called at every step.

    `pose_to_state` takes the state with x, y and psi in place of s, e_y and e_psi, followed by
    the previous s. Both give an s between 0 and the track's length, so that float32 is as exact
    on the thousandth lap as on the first.
    """
    names = [signal.name for signal in states]
    for name in _POSE.keys() - names:
        raise unknown("state", name, names)
    slots = [names.index(name) for name in _POSE]

    def wrapped(s: Array) -> Array:
        return (s - track.length * jnp.floor(s / track.length)).clip(0, track.length)

    def pose_to_state(measured: Array) -> Array:
        values = list(measured[:-1])
        x, y, psi = (values[slot] for slot in slots)
        s, e_y, e_psi = track.to_track(x, y, psi, wrapped(measured[-1]))
        for slot, value in zip(slots, (wrapped(s), e_y, e_psi), strict=True):
            values[slot] = value
        return jnp.stack(values)

    def locate(pose: Array) -> Array:
        x, y, psi = pose
        places, marks_x, marks_y, headings = _marks(track)
        # Facing across a stretch costs as much as being one full width away from it.
        width = float(np.mean(track.left + track.right))
        turned = width**2 * (1 - fastmath.cos(psi - headings))
        nearest = jnp.argmin((x - marks_x) ** 2 + (y - marks_y) ** 2 + turned)
        near = places.at[nearest].get(mode="clip", wrap_negative_indices=False)
        return wrapped(track.to_track(x, y, psi, near)[0])[None]

    progress = states[slots[0]]
    return {
        "locate": Converter(
            locate,
            list(_POSE.values()),
            [progress],
            "Progress along the track for a pose, from a search of the whole track. "
            "Where stretches cross or touch, it prefers the one that the car faces along.",
        ),
        "pose_to_state": Converter(
            pose_to_state,
            [*(_POSE.get(s.name, s) for s in states), Signal("previous_s", progress.unit)],
            states,
            "The state for a pose. Take previous_s from the last state, or at first from locate.",
        ),
    }


def _marks(track: Track) -> tuple[Array, ...]:
    """s, x, y and heading of points along the whole centre line."""
    # A track of short arcs gives its own tables, which an export then holds only once. The first
    # lacks the end of the last arc, and the start of that arc is near enough.
    knots = track.divided(np.ceil(_FEWEST_MARKS * track.lengths / track.length).astype(int)).knots
    return tuple(jnp.asarray(column, jnp.float32) for column in (knots[:-1, 0], *knots.T[1:]))
