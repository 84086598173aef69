"""What a user would build without safeclone: the racing MPC in CasADi and fatrop, and PyTorch."""

import contextlib
import tempfile
from itertools import pairwise

import casadi as ca
import numpy as np
import torch

from safeclone.tasks.racing.car import DT, GRAVITY, Car
from safeclone.tasks.racing.track import l_shaped

HORIZON, SUBSTEPS, EDGE = 20, 3, 0.5
CAR, TRACK = Car(), l_shaped()


def bicycle() -> ca.Function:
    """One step in the track's frame, at a given curvature, and as fine as our MPC's model."""
    x, u, curvature = ca.SX.sym("x", 6), ca.SX.sym("u", 2), ca.SX.sym("curvature")
    (vx, vy, spin, _, e_y, e_psi), (accel, steer) = ca.vertsplit(x), ca.vertsplit(u)

    def force(slip: ca.SX) -> ca.SX:
        grip = ca.sin(CAR.tyre_shape * ca.atan(CAR.tyre_stiffness * slip))
        return CAR.friction * CAR.mass * GRAVITY / 2 * grip

    speed = (vx**8 + 2.0**8) ** (1 / 8)  # keeps the integration stable when slow
    front = force(steer * vx / speed - ca.atan((vy + CAR.front * spin) / speed))
    rear = force(ca.atan((CAR.rear * spin - vy) / speed))
    progress = (vx * ca.cos(e_psi) - vy * ca.sin(e_psi)) / (1 - curvature * e_y)
    rate = ca.vertcat(
        accel * (1 + ca.cos(steer)) / 2 - front * ca.sin(steer) / CAR.mass + spin * vy,
        accel * ca.sin(steer) / 2 + (front * ca.cos(steer) + rear) / CAR.mass - spin * vx,
        (CAR.front * front * ca.cos(steer) - CAR.rear * rear) / CAR.inertia,
        progress,
        vx * ca.sin(e_psi) + vy * ca.cos(e_psi),
        spin - curvature * progress,
    )
    h, after = DT / SUBSTEPS, x
    for _ in range(SUBSTEPS):
        first = ca.substitute(rate, x, after)
        third = ca.substitute(
            rate, x, after + h * 2 / 3 * ca.substitute(rate, x, after + h / 3 * first)
        )
        after = after + h * (first + 3 * third) / 4
    return ca.Function("bicycle", [x, u, curvature], [after], {"cse": True})


class Fatrop:
    """Our racing cost, by multiple shooting: compiled to C, and warm-started from the last plan."""

    def __init__(self) -> None:
        step, given = bicycle(), ca.MX.sym("given", 6 + HORIZON)
        xs = [ca.MX.sym("x", 6) for _ in range(HORIZON + 1)]
        us = [ca.MX.sym("u", 3) for _ in range(HORIZON)]  # accel, steer, slack at the edges
        x, u = ca.SX.sym("x", 6), ca.SX.sym("u", 3)
        slips = ca.vertcat(u[1], 0) - (x[1] + ca.DM([CAR.front, -CAR.rear]) * x[2]) / ca.fmax(
            x[0], 1
        )
        price = 0.004 * u[0] ** 2 + 0.02 * u[1] ** 2 + 2 * ca.sumsqr(slips) + 0.01 * x[4] ** 2
        stage = ca.Function("stage", [x, u], [price + 30 * u[2] ** 2 + u[2]])
        cost, rows, equal = 0.3 * ca.sumsqr(xs[-1][4:]) - xs[-1][3], [], []
        for t, (x, u) in enumerate(zip(xs, us, strict=False)):
            cost += stage(x, u)
            rows += [xs[t + 1] - step(x, u[:2], given[6 + t]), *[x - given[:6]] * (t == 0)]
            rows += [ca.vertcat(x[4] - EDGE - u[2], -x[4] - EDGE - u[2])]
            equal += [True] * (12 if t == 0 else 6) + [False] * 2
        variables = ca.vertcat(
            *(part for pair in zip(xs, us, strict=False) for part in pair), xs[-1]
        )
        options = {
            "structure_detection": "auto",
            "equality": equal,
            "print_time": False,
            "fatrop": {"print_level": 0, "tol": 1e-3, "mu_init": 1e-2, "max_iter": 50},
            "jit": True,
            "jit_options": {"flags": ["-O2", "-march=native"]},
        }
        problem = {"x": variables, "p": given, "f": cost, "g": ca.vertcat(*rows)}
        # CasADi writes its C files into the current folder.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            self.solver = ca.nlpsol("racing", "fatrop", problem, options | {"jit_cleanup": False})
        high = np.tile([CAR.speed_limit, *[np.inf] * 5, 2, 0.45, np.inf], HORIZON + 1)[:-3]
        low = np.tile([0.3, *[-np.inf] * 5, -2, -0.45, 0], HORIZON + 1)[:-3]
        high[0] = np.inf
        self.bounds = {"lbx": low, "ubx": high, "lbg": np.where(equal, 0, -np.inf), "ubg": 0}
        self.bounds = {name: ca.DM(value) for name, value in self.bounds.items()}

    def reset(self, state: np.ndarray) -> None:
        self.plan = np.zeros((HORIZON + 1, 9))
        self.plan[:, 0] = np.minimum(state[0] + np.arange(HORIZON + 1) * DT, 3)
        self.plan[:, 3] = state[3] + DT * np.cumsum(self.plan[:, 0]) - DT * state[0]

    def __call__(self, state: np.ndarray) -> np.ndarray:
        self.plan[0, :6] = state
        s = self.plan[:, 3]
        laps, along = np.divmod(s, TRACK.length)
        heading = np.interp(along, *TRACK.knots.T[[0, 3]]) + 2 * np.pi * laps
        given = np.concatenate([state, np.diff(heading) / np.maximum(np.diff(s), 1e-3)])
        found = self.solver(x0=self.plan.ravel()[:-3], p=given, **self.bounds)["x"].full()
        plan = np.append(found, found[-9:-6]).reshape(-1, 9)
        self.plan = np.vstack([plan[1:], plan[-1]])
        self.plan[-1, 3] += DT * plan[-1, 0]
        return plan[0, 6:8]


class Torch:
    """The same network, loss and optimiser in eager PyTorch, with its fused Adam."""

    def __init__(self, features: int, hidden: tuple[int, ...]) -> None:
        torch.set_num_threads(1)  # Layers this small are no faster on more.
        sizes, layers = [features, *hidden, 2], []
        for pair in pairwise(sizes):
            layers += [torch.nn.Linear(*pair), torch.nn.Tanh()]
        self.network = torch.nn.Sequential(*layers[:-1])
        self.adam = torch.optim.Adam(self.network.parameters(), 3e-3, fused=True)

    def fit(self, inputs: np.ndarray, labels: np.ndarray, steps: int, batch: int) -> None:
        inputs, labels = torch.tensor(inputs), torch.tensor(labels)
        for rows in torch.randint(len(inputs), (steps, batch)):
            self.adam.zero_grad()
            loss = torch.nn.functional.huber_loss(
                self.network(inputs[rows]), labels[rows], delta=0.1
            )
            loss.backward()
            self.adam.step()
