"""Your own Equinox network and loop, with safeclone's safe sets and update rule."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import safeclone as sc
from safeclone.methods import Budget, Interleaved, Problem
from safeclone.safety import PredictiveFilter

task = sc.tasks.load("double-integrator")
system, rng = task.system, np.random.default_rng(0)

# The actions of this system already run from -1 to 1, which is the scale of the safe sets.
states = system.sample_range(rng, 4096)
labels = np.asarray(jax.vmap(task.expert)(states)).clip(-1, 1)
guard = PredictiveFilter(task, backup=lambda x: -10 * x[1:], margin=1.5, candidates=12)
sets, _ = guard.build(states, labels)
data = jax.device_put((states, labels, sets))

model = eqx.nn.MLP(2, 1, 32, 2, jnp.tanh, key=jax.random.key(0))
weights, structure = eqx.partition(model, eqx.is_array)


def outputs(weights, batch):
    return jax.vmap(eqx.combine(weights, structure))(batch[0])


problem = Problem(
    loss=lambda weights, batch: jnp.mean((outputs(weights, batch) - batch[1]) ** 2),
    outputs=outputs,
    project=lambda actions, batch: guard.projection(batch[2], actions),
)
method = Interleaved(problem, budget=Budget(growth=0.3), safety_weight=10)


@jax.jit
def step(state, rows, rate):
    batch = jax.tree.map(lambda array: array[rows], data)
    return method.step(state, batch, batch, rate)[0]


state = method.init(weights)
for rate in np.geomspace(1e-2, 3e-4, 2000):
    state = step(state, rng.integers(len(states), size=128), rate)

policy = sc.Policy.trace(
    lambda weights, x: eqx.combine(weights, structure)(x),
    state.params,
    states=system.states,
    actions=system.actions,
    low=system.low,
    high=system.high,
)
safety = sc.evaluate(task, policy)
print(safety)
policy.export_c("firmware")
