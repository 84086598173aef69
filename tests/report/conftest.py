from dataclasses import replace

import pytest
from evaluation import cart

from safeclone.evaluation import Effort, gather
from safeclone.task import Bank


@pytest.fixture(scope="session")
def effort():
    return Effort(bank_steps=9000, expert_steps=300, stress_episodes=16, search_starts=256)


@pytest.fixture(scope="session")
def task():
    return replace(cart.TASK, banks={"fast": Bank([[0, 1.0], [0.5, 1.1]], description="At speed.")})


@pytest.fixture(scope="session")
def policy(task):
    return cart.policy(task.system)


@pytest.fixture(scope="session")
def evidence(task, policy, effort):
    return gather(task, policy, cart.brake, cart.can_stop, effort=effort)


@pytest.fixture(scope="session")
def coasting(task, effort):
    return gather(task, cart.coast, effort=effort)
