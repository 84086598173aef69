"""Translate a CasADi function to JAX, so that it compiles, batches and differentiates."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jaxtyping import Array

from safeclone.errors import InputError, unknown
from safeclone.interop.extras import require
from safeclone.system import Action, Params, State, Step

MAX_INSTRUCTIONS = 50_000

_SAME_NAME = "sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh "
_SAME_NAME += "atanh floor ceil sign fabs fmod fmin fmax hypot copysign"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "assign": lambda x: x,
    "div": jnp.divide,
    "pow": jnp.power,
    "constpow": jnp.power,
    "sq": jnp.square,
    "twice": lambda x: 2 * x,
    "inv": jnp.reciprocal,
    "not": jnp.logical_not,
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "if_else_zero": lambda condition, x: jnp.where(condition != 0, x, 0),
    "remainder": lambda x, y: x - y * jnp.round(x / y),
    "erf": jax.scipy.special.erf,
    "erfinv": jax.scipy.special.erfinv,
}

# The operation, the register or output that it writes, and its registers, input or constant.
Instruction = tuple[str, int, Any]


def casadi_step(function: Any) -> Step:
    """`step(state, action, params)` for a `casadi.Function` of a state and an action.

    Its first output is the next state, or the state's rate if it is to be integrated. Further
    inputs are scalars, looked up in the system's `params` by their names.
    """
    translated = from_casadi(function)
    if function.n_in() < 2 or function.numel_out(0) != function.numel_in(0):
        raise InputError(
            f"Expected a function from (state, action, ...) to a state, but got {function}."
        )
    names = function.name_in()[2:]

    def step(state: State, action: Action, params: Params) -> State:
        for name in names:
            if name not in params:
                raise unknown("parameter", name, params)
        outputs = translated(state, action, *(params[name] for name in names))
        return (outputs if function.n_out() == 1 else outputs[0]).ravel()

    return step


def from_casadi(function: Any) -> Callable[..., Any]:
    """A JAX function with the inputs and outputs of a `casadi.Function`, SX or MX.

    Column vectors have one axis and scalars none. Several outputs come as a tuple. The result
    no longer needs CasADi.
    """
    program = _program(function)
    label = str(function)
    inputs = [function.size_in(index) for index in range(function.n_in())]
    outputs = [function.size_out(index) for index in range(function.n_out())]
    ends = np.cumsum([rows * columns for rows, columns in outputs])

    def run(flat: Array) -> Array:
        return _run(program, flat, ends[-1])

    has_branches = any(name == "if_else_zero" for name, _, _ in program)
    compiled = jax.jit(_forward_derivatives(run) if has_branches else run)

    def translated(*arguments: Any) -> Any:
        given = [np.shape(argument) for argument in arguments]
        if list(map(_squeezed, given)) != list(map(_squeezed, inputs)):
            raise InputError(f"{label} takes arguments of shapes {inputs}, but got {given}.")
        flat = jnp.concatenate([jnp.asarray(a, float).ravel(order="F") for a in arguments])
        parts = jnp.split(compiled(flat), ends[:-1])
        results = tuple(
            part.reshape(shape if shape[1] != 1 else _squeezed(shape), order="F")
            for part, shape in zip(parts, outputs, strict=True)
        )
        return results[0] if len(results) == 1 else results

    return translated


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _program(function: Any) -> list[Instruction]:
    """Scalar instructions from all the inputs, as one dense vector, to all the outputs as one."""
    casadi = require("casadi")
    if not isinstance(function, casadi.Function):
        raise InputError(f"Expected a casadi.Function, not {type(function).__name__}.")
    if function.has_free():
        raise InputError(f"{function} has symbols that are not inputs: {function.get_free()}.")
    advice = "Solvers, integrators, look-up tables and callbacks have no JAX translation."
    symbols = [casadi.SX.sym("x", *function.size_in(index)) for index in range(function.n_in())]
    try:
        values = casadi.densify(casadi.veccat(*function.expand().call(symbols)))
        flat = casadi.Function("flat", [casadi.veccat(*symbols)], [values])
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].split(": ", 1)[-1]
        raise InputError(f"Cannot expand {function}: {cause} {advice}") from error
    if flat.n_instructions() > MAX_INSTRUCTIONS:
        raise InputError(
            f"{function} has {flat.n_instructions():,} operations. The limit is "
            f"{MAX_INSTRUCTIONS:,}. Translate the rate, and integrate it in JAX."
        )

    names = {getattr(casadi, op): op[3:].lower() for op in dir(casadi) if op.startswith("OP_")}
    program: list[Instruction] = []
    for index in range(flat.n_instructions()):
        name = names[flat.instruction_id(index)]
        if name == "call":
            called = ", ".join(inner.name() for inner in flat.find_functions(0))
            raise InputError(f"{function} calls {called}. {advice}")
        if name not in {*_OPERATIONS, "const", "input", "output"}:
            raise InputError(f"{function} uses the operation {name}, which has no JAX translation.")
        read = flat.instruction_constant if name == "const" else flat.instruction_input
        program.append((name, flat.instruction_output(index)[-1], read(index)))
    return program


def _run(program: list[Instruction], flat: Array, size: int) -> Array:
    registers: dict[int, Any] = {}
    outputs = [0.0] * size
    for name, target, source in program:
        if name == "const":
            registers[target] = source
        elif name == "input":
            registers[target] = flat[source[-1]]
        elif name == "output":
            outputs[target] = registers[source[0]]
        else:
            value = _OPERATIONS[name](*(registers[register] for register in source))
            registers[target] = jnp.asarray(value, flat.dtype)
    return jnp.array(outputs, flat.dtype)


def _forward_derivatives(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Differentiate in forward mode only, where a branch not taken cannot leak its NaN."""
    guarded = jax.custom_jvp(function)
    guarded.defjvps(
        lambda tangent, _, x: jnp.matmul(jax.jacfwd(function)(x), tangent, precision="highest")
    )
    return guarded
