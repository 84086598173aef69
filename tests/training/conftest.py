import pytest

import safeclone as sc


@pytest.fixture(scope="session")
def task():
    return sc.tasks.load("double-integrator")
