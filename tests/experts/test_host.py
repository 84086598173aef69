import threading
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeclone.errors import InputError
from safeclone.executor import Processes
from safeclone.experts.host import HostExpert
from safeclone.rollout import rollout
from safeclone.system import System

SYSTEM = System(
    step=lambda x, u: x + u,
    constraints=lambda x: x - 5,
    action_limits=([-1.0], [1.0]),
    starts=([-2.0], [2.0]),
)
STATES = np.float32([[-2.0], [-0.5], [0.25], [0.6], [1.5]])


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as executor:
        yield executor


class Integral:
    """Its answer depends on every state of the episode so far."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, state):
        self.total += state[0]
        return [-0.1 * self.total]


class Resettable(Integral):
    def reset(self):
        self.total = 0.0


def closure():
    seen = []
    return lambda state: seen.append(state[0]) or -0.1 * sum(seen)


def assert_episodes_are_independent(expert, states=STATES):
    for _ in range(2):
        first, second = expert.start(SYSTEM, len(states)), expert.start(SYSTEM, len(states))
        for step in (1, 2, 3):
            np.testing.assert_allclose(first(states).actions, -0.1 * step * states, atol=1e-6)
            np.testing.assert_allclose(second(-states).actions, 0.1 * step * states, atol=1e-6)


@pytest.mark.parametrize("factory", [Integral, Resettable, closure])
def test_episodes_start_fresh_and_share_no_memory(factory, processes):
    assert_episodes_are_independent(HostExpert(factory, workers=1))
    assert_episodes_are_independent(HostExpert(factory, workers=processes))
    assert_episodes_are_independent(HostExpert(factory, workers=processes), STATES[:1])


@pytest.mark.parametrize("solver", [Integral(), Resettable(), Integral().__call__, closure()])
def test_a_plain_callable_is_copied_for_each_episode(solver):
    assert_episodes_are_independent(HostExpert.of(solver))


def test_a_jitted_function_is_traced_once_and_not_for_each_episode():
    traces = []
    gain = jax.jit(lambda total: traces.append(0) or -0.1 * total)
    seen = []
    assert_episodes_are_independent(HostExpert.of(lambda x: seen.append(x) or gain(sum(seen))))
    assert len(traces) == 1


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_solvers_with_reset_are_built_only_as_often_as_are_needed_at_once(sizes):
    built = []
    expert = HostExpert(lambda: built.append(0) or Resettable(), workers=1)
    for size in sizes:
        actions = expert.start(SYSTEM, size)(STATES[:size]).actions
        np.testing.assert_allclose(actions, -0.1 * STATES[:size], atol=1e-6)
    assert len(built) == max(sizes)


def test_a_callable_that_cannot_be_copied_runs_one_episode_at_a_time():
    solver = Resettable()
    solver.handle = threading.Lock()
    expert = HostExpert.of(solver)
    assert expert.batch == 1
    for _ in range(2):
        assert expert.start(SYSTEM, 1)(STATES[:1]).actions == pytest.approx(0.2)
    with pytest.raises(InputError, match="share its memory"):
        expert.start(SYSTEM, 2)


def test_a_factory_that_cannot_travel_runs_here(monkeypatch):
    monkeypatch.setenv("SAFECLONE_WORKERS", "2")
    handle = threading.Lock()
    with pytest.warns(UserWarning, match="runs in one process"):
        assert_episodes_are_independent(HostExpert(lambda: handle and Integral()))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "None"),
        (lambda: [np.inf], "not finite"),
        (lambda: (0.1, 0.2), "2 values"),
        (lambda: "left", "ValueError"),
        (lambda: ([0.3], False), "failed solve"),
    ],
)
def test_a_bad_answer_is_dropped_counted_and_explained(answer, cause):
    expert = HostExpert.of(lambda state: answer() if state[0] > 0.5 else (3 * state, np.True_))
    labels = expert.start(SYSTEM, 5)(STATES)
    assert labels.ok.tolist() == [True, True, True, False, False]
    assert labels.actions[:3, 0].tolist() == [-1, -1, 0.75]
    assert (expert.calls, expert.failures) == (5, 2)
    assert cause in expert.first_error


def test_a_solver_cannot_change_the_states_and_never_sees_nan():
    states = np.array([[1.0], [np.nan]])
    labels = HostExpert.of(lambda state: state.fill(0) or 0.0).start(SYSTEM, 2)(states)
    assert (states[0, 0], labels.ok.tolist()) == (1, [True, False])


@pytest.mark.parametrize(("factory", "cause"), [(lambda: {}["N"], "KeyError"), (int, "callable")])
def test_a_broken_factory_is_named(factory, cause):
    with pytest.raises(InputError, match=cause):
        HostExpert(factory, workers=1).start(SYSTEM, 5)(STATES)


class CasadiMPC:
    """Minimises x'² + u², so that u = -x / 2. From x > 1 the problem is infeasible."""

    def __init__(self):
        import casadi

        x, u = casadi.SX.sym("x"), casadi.SX.sym("u")
        problem = {"x": u, "p": x, "f": (x + u) ** 2 + u**2, "g": x}
        options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
        self.solver = casadi.nlpsol("mpc", "ipopt", problem, options)

    def reset(self):
        self.guess = 0.0

    def __call__(self, state):
        self.guess = self.solver(x0=self.guess, p=state, lbx=-1, ubx=1, ubg=1)["x"]
        return self.guess, self.solver.stats()["success"]


def test_a_casadi_solver_gives_the_same_labels_on_any_number_of_workers(processes):
    experts = [HostExpert(CasadiMPC, workers=workers) for workers in (1, processes)]
    here, there = (expert.start(SYSTEM, 5)(STATES) for expert in experts)
    assert here.ok.tolist() == there.ok.tolist() == [True] * 4 + [False]
    np.testing.assert_array_equal(here.actions, there.actions)
    np.testing.assert_allclose(here.actions[:4], -STATES[:4] / 2, atol=1e-3)


class DoMPC:
    def __init__(self):
        with warnings.catch_warnings(action="ignore"):  # It lists its own missing extras.
            import do_mpc

        model = do_mpc.model.Model("discrete")
        x, u = model.set_variable("_x", "x"), model.set_variable("_u", "u")
        model.set_rhs("x", x + u)
        model.setup()
        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon, mpc.settings.t_step = 4, 1.0
        mpc.settings.supress_ipopt_output()
        mpc.set_objective(lterm=x**2 + u**2, mterm=x**2)
        mpc.set_rterm(u=0.5)  # The last action is part of the controller's memory.
        mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = -1, 1
        mpc.setup()

    def reset(self):
        self.mpc.reset_history()
        self.mpc.x0, self.mpc.u0 = np.zeros(1), np.zeros(1)
        self.mpc.set_initial_guess()

    def __call__(self, state):
        return self.mpc.make_step(state.reshape(-1, 1)), self.mpc.solver_stats["success"]


@pytest.mark.filterwarnings(r"ignore:\s*casadi:FutureWarning")  # Raised inside do-mpc.
def test_a_do_mpc_controller_repeats_itself_after_reset_and_in_other_processes(processes):
    here, there = HostExpert(DoMPC, workers=1), HostExpert(DoMPC, workers=processes)
    first, again, elsewhere = (
        rollout(SYSTEM, expert.controller(SYSTEM, 3), STATES[:3], 8).states
        for expert in (here, here, there)
    )
    assert np.abs(first[:, -1]).max() < 0.01
    assert here.failures == there.failures == 0
    np.testing.assert_array_equal(first, elsewhere)
    np.testing.assert_allclose(first, again, atol=1e-6)
