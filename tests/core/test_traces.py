from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeclone as sc
from safeclone import fastmath
from safeclone.experts import MPC
from safeclone.experts.mpc import Plan
from safeclone.safety.backup import lesson
from safeclone.traces import remembered

X, STATES = np.float32([0.5, 2.0]), np.float32([[0.2], [0.9], [1.1]])


def use_cache(folder):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    return before


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jax.jit(lambda x: x + 1)(1.0)  # Compiled programs stay in the folder that was first used.
    before = use_cache(folder := tmp_path_factory.mktemp("traces"))
    yield folder
    use_cache(before)


def slope(small):
    """What a new process would compute from `small`, and whether it had to trace."""
    traced = []

    def large(x):
        traced.append(True)
        return jax.jvp(small, (x,), (jnp.ones_like(x),))[1]

    return np.asarray(jax.jit(remembered(large, lambda x: small(x)))(X)), bool(traced)


def test_a_program_is_traced_once_and_a_damaged_entry_again(folder):
    for expected in (True, False):
        found, traced = slope(lambda x: 7 * fastmath.sin(x))
        assert traced == expected
        np.testing.assert_allclose(found, 7 * np.cos(X), atol=1e-5)
    for path in folder.glob("trace-*"):
        path.write_bytes(path.read_bytes()[:-1])
    again, traced = slope(lambda x: 7 * fastmath.sin(x))
    assert traced
    assert np.array_equal(again, found)


@given(st.integers(0, 2999), st.sampled_from([2.0, 2.0000002, 3.0]))
def test_a_change_to_one_number_deep_inside_is_seen(folder, place, value):
    table = np.ones(3000, np.float32)
    table[place] = value

    @jax.jit
    def small(x):
        return jax.lax.scan(lambda x, entry: (x * entry, None), x, table, length=3000)[0]

    @jax.jit
    def literal(x):
        return x * value

    assert (slope(small)[0] == np.float32(value)).all()
    assert (slope(literal)[0] == np.float32(value)).all()


def test_python_that_a_trace_does_not_show_is_never_remembered(folder):
    for gain in (1.0, 2.0):
        rounded = jax.custom_jvp(jnp.floor)
        rounded.defjvps(lambda tangent, *_, gain=gain: gain * tangent)
        assert (slope(rounded)[0] == gain).all()

        def called(x, gain=gain):
            return x * jax.pure_callback(lambda: np.float32(gain), jax.typeof(x[0]))

        assert (slope(called)[0] == gain).all()


def test_an_entry_that_cannot_be_written_is_no_error(folder):
    before = set(folder.glob("trace-*"))
    slope(lambda x: 5 * x)
    [entry] = set(folder.glob("trace-*")) - before
    entry.unlink()
    entry.mkdir()
    assert (slope(lambda x: 5 * x)[0] == 5).all()
    entry.rmdir()


def cart(gain=1.0, wall=1.0, push=1.0, unit=0.1, feature=1.0, cost=1.0, end=1.0, **rest):
    system = sc.System(
        step=lambda x, u, p: x + 0.1 * gain * u + 0.05 * p["size"],
        constraints=lambda x: x[0] - wall,
        action_limits=(-push, 1),
        starts=(0, 0.9),
        params={"size": rest.pop("size", 1.0)},
        margin_units={"constraint": unit},
        features=lambda x: jnp.tanh(feature * x),
    )
    task = sc.Task(system, horizon=rest.pop("horizon", 3), terminal=lambda x: x[0] - end)
    mpc = MPC(lambda x, u: jnp.sum(cost * (x - 2) ** 2 + u**2), lambda x: end * x[0], 3)
    return task, replace(mpc, **rest)


def new_entries(folder, work):
    before = set(folder.glob("trace-*"))
    work()
    return len(set(folder.glob("trace-*")) - before)


def outcome(task, mpc):
    return mpc.solver(task.system).solve(STATES), lesson(task, 0, 3)()


def test_a_remembered_expert_and_backup_give_what_they_would_with_no_cache(folder):
    assert new_entries(folder, lambda: outcome(*cart(gain=3))) == 2
    cached = outcome(*cart(gain=3))
    use_cache(None)
    try:
        jax.tree.map(np.testing.assert_array_equal, cached, outcome(*cart(gain=3)))
    finally:
        use_cache(folder)


def test_every_change_to_a_task_is_traced_anew_by_the_programs_that_it_affects(folder):
    def traced(**change):
        task, mpc = cart(**change)
        plan = Plan(*(np.zeros((3, *s), "f") for s in [(4, 1), (3, 1), (3, 1, 2), (), ()]))
        solve = partial(mpc.solver(task.system)._run.trace, STATES, plan, 3, 3)
        return new_entries(folder, solve), new_entries(folder, lambda: lesson(task, 0, 3))

    assert (traced(), traced()) == ((1, 1), (0, 0))
    for names, expected in (
        ("gain wall push unit end", (1, 1)),
        ("cost size margin stiffness tolerance", (1, 0)),
        ("feature horizon", (0, 1)),
    ):
        for name in names.split():
            assert traced(**{name: 2}) == expected, name
