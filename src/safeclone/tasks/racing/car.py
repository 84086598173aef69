"""The dynamic bicycle model, with Pacejka tyres, in a track's frame."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt

from safeclone.fastmath import arctan, cos, once, sin
from safeclone.integrate import discretize
from safeclone.signals import Signal
from safeclone.system import Action, Params, State
from safeclone.tasks.racing.track import Track

GRAVITY = 9.81
DT = 0.1
STATES = (
    Signal("vx", "m/s"),
    Signal("vy", "m/s"),
    Signal("yaw_rate", "rad/s"),
    Signal("s", "m"),
    Signal("e_y", "m"),
    Signal("e_psi", "rad"),
)


class Car(BaseModel):
    """A car in SI units. The defaults are the benchmark's (Cao et al., arXiv 2503.07737).

    Attributes:
        front, rear: distance from the centre of mass to each axle.
        tyre_stiffness, tyre_shape: Pacejka's B and C.
        half_width: taken off the track's width on each side.
        drive: the first action is an acceleration, or a speed that is tracked with time constant
            `speed_lag` by a motor that saturates smoothly.
        steer_lag: the servo's time constant. If positive, the wheel's angle is a state.
        substeps: of the plant's Runge-Kutta integration.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mass: PositiveFloat = 2.2187
    inertia: PositiveFloat = 0.02723
    front: PositiveFloat = 0.13
    rear: PositiveFloat = 0.13
    friction: PositiveFloat = 0.9
    tyre_stiffness: PositiveFloat = 5.0
    tyre_shape: PositiveFloat = 2.28
    max_accel: PositiveFloat = 2.0
    max_brake: PositiveFloat = 2.0
    max_steer: PositiveFloat = 0.45
    speed_limit: PositiveFloat = 4.0
    half_width: NonNegativeFloat = 0.0
    drive: Literal["accel", "speed"] = "accel"
    speed_lag: PositiveFloat = 0.25
    steer_lag: NonNegativeFloat = 0.0
    substeps: PositiveInt = 20

    @property
    def states(self) -> tuple[Signal, ...]:
        return STATES + ((Signal("wheel_angle", "rad"),) if self.steer_lag else ())

    @property
    def actions(self) -> tuple[Signal, Signal]:
        unit = {"accel": "m/s^2", "speed": "m/s"}[self.drive]
        return Signal(self.drive, unit), Signal("steer", "rad")

    @property
    def action_limits(self) -> tuple[list[float], list[float]]:
        if self.drive == "speed":
            return [0, -self.max_steer], [self.speed_limit, self.max_steer]
        return [-self.max_brake, -self.max_steer], [self.max_accel, self.max_steer]

    def demand(self, command: Array, vx: Array) -> Array:
        """The acceleration that the first action asks for."""
        return (command - vx) / self.speed_lag if self.drive == "speed" else command

    def plant(self, track: Track) -> Callable[[State, Action, Params], State]:
        """The accurate `step`, on which results are measured."""
        return self._step(track, self.substeps, order=4, stability=2.7, projections=3)

    def model(self, track: Track) -> Callable[[State, Action, Params], State]:
        """A `step` that costs a fifth of the plant's, for the expert and the filter."""
        return self._step(track, 3, order=3, stability=2.3, projections=2)

    def _step(
        self, track: Track, substeps: int, order: int, stability: float, projections: int
    ) -> Callable[[State, Action, Params], State]:
        """Integrate in the world's frame, where curvature's jumps do no harm, and project back.

        The tyres' modes decay at a rate proportional to 1 / vx. Below the speed at which that
        would make the integration unstable, slip is measured against that speed instead. This
        is continuous, tends to rolling without slip, and also holds at rest and in reverse.
        """
        wheelbase = self.front + self.rear
        front_peak = self.friction * self.mass * GRAVITY * self.rear / wheelbase
        rear_peak = self.friction * self.mass * GRAVITY * self.front / wheelbase
        decay = (self.tyre_stiffness * self.tyre_shape) * max(
            (front_peak + rear_peak) / self.mass,
            (front_peak * self.front**2 + rear_peak * self.rear**2) / self.inertia,
        )
        slowest = decay * DT / substeps / stability

        def tyre(slip: Array) -> Array:
            return sin(self.tyre_shape * arctan(self.tyre_stiffness * slip))

        def derivative(body: tuple[Array, ...], action: Action, grip: Array) -> tuple[Array, ...]:
            vx, vy, yaw_rate, _, _, psi, elapsed = body
            accel, command, wheel = action
            if self.drive == "speed":
                accel = self.demand(accel, vx)
                limit = jnp.where(accel > 0, self.max_accel, self.max_brake)
                accel /= jnp.sqrt(1 + (accel / limit) ** 2)
            steer = self._wheel_angle(wheel, command, elapsed)
            inverse = 1 / jnp.maximum(jnp.abs(vx), slowest)
            front_slip = steer * vx * inverse - arctan((vy + self.front * yaw_rate) * inverse)
            front = once(grip * front_peak * tyre(front_slip))
            rear = once(grip * rear_peak * tyre(arctan((self.rear * yaw_rate - vy) * inverse)))
            along, across = cos(steer), sin(steer)
            cos_psi, sin_psi = cos(psi), sin(psi)
            return (
                once(accel * (1 + along) / 2 - front * across / self.mass + yaw_rate * vy),
                once(accel * across / 2 + (front * along + rear) / self.mass - yaw_rate * vx),
                once((self.front * front * along - self.rear * rear) / self.inertia),
                vx * cos_psi - vy * sin_psi,
                vx * sin_psi + vy * cos_psi,
                yaw_rate,
                jnp.ones(()),
            )

        move = discretize(derivative, DT, substeps=substeps, order=order)

        def step(state: State, action: Action, params: Params) -> State:
            vx, vy, yaw_rate, s, e_y, e_psi = state[:6]
            wheel = state[6] if self.steer_lag else action[1]
            body = (vx, vy, yaw_rate, *track.to_world(s, e_y, e_psi), jnp.zeros(()))
            body = move(body, (action[0], action[1], wheel), params["grip"])
            x, y, psi = body[3:6]
            place = track.to_track(x, y, psi, s + vx * DT, projections)
            servo = [self._wheel_angle(wheel, action[1], DT)] if self.steer_lag else []
            return jnp.stack([*body[:3], *place, *servo])

        return jax.jit(step)

    def _wheel_angle(self, start: Array, command: Array, elapsed: Array | float) -> Array:
        if not self.steer_lag:
            return command
        return command + (start - command) * jnp.exp(-elapsed / self.steer_lag)


PRESETS = {
    "benchmark": Car(),
    # Mass, inertia, geometry, friction and steering range are the F1TENTH simulator's defaults.
    # The tyre curve, the lags and the speed and acceleration limits are our choices.
    "f1tenth": Car(
        mass=3.74, inertia=0.04712, front=0.15875, rear=0.17145, friction=1.0489,
        tyre_stiffness=3.6, tyre_shape=1.4, max_accel=5.0, max_brake=5.0, max_steer=0.4189,
        speed_limit=7.0, half_width=0.155, drive="speed", steer_lag=0.05,
    ),
    # A generic sports car: all of these are our choices.
    "full-size": Car(
        mass=1200.0, inertia=1900.0, front=1.3, rear=1.4, friction=1.2, tyre_stiffness=10.0,
        tyre_shape=1.4, max_accel=5.0, max_brake=10.0, max_steer=0.3, speed_limit=50.0,
        half_width=0.95, substeps=24,
    ),
}  # fmt: skip
