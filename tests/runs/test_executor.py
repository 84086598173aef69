import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from safeclone.errors import InputError, RunError
from safeclone.executor import InProcess, Processes, RayCluster, WorkerDied, default_workers


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as executor:
        yield executor


@pytest.fixture(params=["in process", "processes"])
def executor(request, processes):
    return InProcess() if request.param == "in process" else processes


def test_map_keeps_the_order_of_the_items(executor):
    offset = 3
    assert executor.map(lambda x: x * x + offset, range(9)) == [x * x + 3 for x in range(9)]
    assert executor.map(abs, []) == []


def test_an_exception_arrives_as_itself_and_the_executor_goes_on(executor):
    with pytest.raises(ZeroDivisionError):
        executor.map(lambda x: 1 / x, [1, 0, 2, 4])
    assert executor.map(abs, [-1, -2, -3]) == [1, 2, 3]


def test_each_worker_has_a_memory_of_its_own(executor):
    def add(memory, item):
        memory["sum"] = memory.get("sum", 0) + item
        return memory["sum"]

    items = [1, 10][: executor.workers]
    executor.each(add, items)
    assert executor.each(add, items) == [2 * item for item in items]


def test_jobs_run_in_other_processes_which_start_none_of_their_own(processes):
    answers = processes.each(lambda *_: (os.getpid(), default_workers()), [0, 0])
    assert len({os.getpid(), answers[0][0], answers[1][0]}) == 3
    assert [workers for _, workers in answers] == [1, 1]


def test_what_a_job_prints_does_not_reach_the_answers(processes):
    assert processes.map(lambda _: os.write(1, b"EXIT: Optimal\n"), [0]) == [14]


def test_a_killed_job_is_repeated_and_one_that_always_dies_fails_alone(processes, tmp_path):
    def job(name):
        if name == "always" or (name == "once" and not (tmp_path / name).exists()):
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return name

    results = dict(processes.as_completed(job, ["once", "always", "never"]))
    assert (results[0](), results[2]()) == ("once", "never")
    with pytest.raises(WorkerDied, match="status -9"):
        results[1]()


def test_what_cannot_be_copied_is_named(processes):
    with pytest.raises(InputError, match="lock"):
        processes.map(str, [threading.Lock()])

    def fail(_):
        raise OSError(threading.Lock())

    with pytest.raises(RunError, match="OSError"):
        processes.map(fail, [0])


def test_closing_stops_a_running_job():
    with Processes(1) as executor:
        [pid] = executor.map(lambda _: os.getpid(), [0])
        executor._submit(0, time.sleep, 600, False)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "script.py").write_text(
        "import os, time, helper\n"
        "from helper import double\n"
        "from safeclone.executor import Processes\n"
        "os.remove(helper.__file__)\n"
        "executor = Processes(1)\n"
        "print(executor.map(lambda x: double(x), [1, 2]), flush=True)\n"
        "executor.map(lambda _: (os.kill(os.getppid(), 9), time.sleep(600)), [0])\n"
    )
    # The worker holds the error pipe open, so this returns only once it has ended too.
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr, done.returncode) == ("[2, 4]\n", "", -signal.SIGKILL)


@pytest.mark.parametrize("workers", [0, 10**6])
def test_an_absurd_number_of_workers_is_refused(workers):
    with pytest.raises(InputError, match="from 1 to 256"):
        Processes(workers)


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"safeclone\[ray\]"):
        RayCluster()


def test_bad_input_in_a_worker_arrives_without_a_traceback(processes):
    def refuse(_):
        raise InputError("No.")

    with pytest.raises(InputError) as refusal:
        processes.map(refuse, [0])
    assert not hasattr(refusal.value, "__notes__")


def test_ray_is_never_asked_to_start_a_cluster(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match="running cluster"):
        RayCluster("local")
