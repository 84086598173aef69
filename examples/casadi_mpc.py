"""A crane whose model and MPC are written in CasADi: safeclone train examples/casadi_mpc.py"""

import casadi as ca

import safeclone as sc
from safeclone.interop.casadi_model import casadi_step

DT, HORIZON, SWING = 0.1, 15, 0.2


def model():
    """A function, since CasADi's symbols cannot be copied to the processes that label."""
    x, u = ca.SX.sym("x", 4), ca.SX.sym("u")
    rate = ca.vertcat(x[1], u, x[3], -9.81 * ca.sin(x[2]) - u * ca.cos(x[2]))
    halfway = ca.substitute(rate, x, x + DT / 2 * rate)
    return ca.Function("step", [x, u], [x + DT * halfway])


class CraneMPC:
    def __init__(self):
        step, x, plan = model(), ca.SX.sym("x", 4), ca.SX.sym("plan", HORIZON)
        state, cost, swings = x, 0, []
        for action in ca.vertsplit(plan):
            state = step(state, action)
            cost += state[0] ** 2 + 0.2 * ca.sumsqr(state[1:]) + 0.02 * action**2
            swings.append(state[2])
        problem = {"x": plan, "p": x, "f": cost, "g": ca.vertcat(*swings)}
        quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
        self.solver = ca.nlpsol("mpc", "ipopt", problem, quiet)

    def reset(self):
        self.plan = 0

    def __call__(self, state):
        self.plan = self.solver(x0=self.plan, p=state, lbx=-3, ubx=3, lbg=-SWING, ubg=SWING)["x"]
        return self.plan[0], self.solver.stats()["success"]


def task():
    system = sc.System(
        step=casadi_step(model()),
        constraints=lambda x: {"swing": abs(x[2]) - SWING},
        action_limits=(-3, 3),
        starts=([-3, 0, -0.05, 0], [3, 0, 0.05, 0]),
        operating_range=([-3, -2, -SWING, -0.6], [3, 2, SWING, 0.6]),
        states=["position", "speed", "angle", "rate"],
        actions=["accel"],
        dt=DT,
    )
    return sc.Task(system, expert=sc.HostExpert(CraneMPC), name="crane", steps=60, horizon=10)
