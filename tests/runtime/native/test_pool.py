"""The pool, with kernels written in Python that watch how they are called."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import c_int32, c_int64, c_void_p

import numpy as np
import pytest

from onnxc.runtime import abi
from onnxc.runtime.native import linking

from support import processes
from support.systems import needs_fork, needs_proc

Kernel = ctypes.CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64, c_int64)
ParallelFor = ctypes.CFUNCTYPE(c_int32, c_void_p, Kernel, c_void_p, c_int64)
Entry = ctypes.CFUNCTYPE(c_int32, *[c_void_p] * 4)


def parallel_for(function, tasks, threads, cores=0):
    call = abi.Call(abi.SERVICES_VERSION, threads, cores=cores)
    kernel = Kernel(lambda _, first, last, worker: function(first, last, worker) or 0)
    return ParallelFor(linking.service("parallel_for"))(ctypes.addressof(call), kernel, None, tasks)


def check_one_job(tasks, threads):
    """Each task runs once, and no two threads are the same worker."""
    calls = []
    parallel_for(lambda *call: calls.append((*call, threading.get_native_id())), tasks, threads)
    firsts, lasts, workers, owners = zip(*sorted(calls))
    assert (*firsts, tasks) == (0, *lasts) and max(workers) < min(tasks, threads)
    assert len(set(zip(workers, owners))) == len(set(workers))


@pytest.mark.parametrize("tasks", [1, 2, 5, 2**31 - 1, 2**31 + 1, 2**40 + 7])
def test_every_task_runs_once(tasks):
    for threads in 1, 2, 3, 8:
        check_one_job(tasks, threads)


def test_many_callers_at_once():
    jobs = np.random.default_rng(0).integers(1, [40, 9], (600, 2)).tolist()
    with ThreadPoolExecutor(5) as callers:
        list(callers.map(check_one_job, *zip(*jobs)))


def test_a_fault_in_any_task_is_returned():
    for bad in range(9):
        assert parallel_for(lambda first, last, _, bad=bad: 7 * (first <= bad < last), 9, 4) == 7


def in_a_new_process(function):
    return processes.run(f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()")


def share_one_worker():
    """The second job starts while the only worker is in the first, and then needs it to end."""
    worker_is_busy, second_has_begun, second_is_helped = (threading.Event() for _ in range(3))

    def first(start, stop, worker):
        if worker:
            worker_is_busy.set()
        second_has_begun.wait()

    def second(start, stop, worker):
        (second_is_helped if worker else second_has_begun).set()
        return not second_is_helped.wait(processes.PATIENCE / 4)

    (caller := threading.Thread(target=parallel_for, args=(first, 2, 2))).start()
    worker_is_busy.wait()
    print(parallel_for(second, 2, 2))
    caller.join()


def test_a_worker_that_comes_free_joins_a_waiting_job():
    assert in_a_new_process(share_one_worker) == "0\n"


def count_woken_workers():
    def naps():
        tasks = processes.Path("/proc/self/task").iterdir()
        return {task.name: (task / "schedstat").read_text() for task in tasks if task != caller}

    caller = processes.Path(f"/proc/self/task/{threading.get_native_id()}")
    check_one_job(6, 6)
    before = None
    while before != (before := naps()):
        time.sleep(0.2)
    everyone = threading.Barrier(3)
    parallel_for(lambda *_: everyone.wait() * 0, 3, 6)
    time.sleep(0.2)
    print(len(naps().items() - before.items()))


@needs_proc
def test_no_more_workers_wake_than_there_are_tasks():
    assert in_a_new_process(count_woken_workers) == "2\n"


def as_a_call(function, threads=2):
    """Run a function where a model's code would run."""
    call, entry = abi.Call(abi.SERVICES_VERSION, threads), Entry(lambda *_: function() or 0)
    counted = ctypes.CFUNCTYPE(c_int32, Entry, *[c_void_p] * 4)(linking.service("call"))
    return counted(entry, ctypes.addressof(call), None, None, None)


@contextmanager
def other_callers(count, threads=2):
    gate = threading.Barrier(count + 1)
    with ThreadPoolExecutor(count) as callers:
        for _ in range(count):
            callers.submit(as_a_call, lambda: (gate.wait() + gate.wait()) * 0, threads)
        gate.wait()
        yield
        gate.wait()


def seats_of_a_call(threads, cores):
    """A worker may come too late to get tasks, but the first claim from a seat is half of it."""
    claims = []
    as_a_call(lambda: parallel_for(lambda a, b, _: claims.append(b - a), 1200, threads, cores))
    return max(600 // max(claims), 1)


def leave_cores_to_callers():
    for count, threads in (1, 2), (2, 2), (3, 2), (5, 2), (5, 1):
        with other_callers(count, threads):
            print(seats_of_a_call(4, cores=4), end=" ")
        time.sleep(0.01)  # those that left count for a moment


def test_workers_leave_a_core_to_each_caller():
    assert in_a_new_process(leave_cores_to_callers) == "3 2 1 1 4 "


def help_each_caller():
    everyone = threading.Barrier(6, timeout=processes.PATIENCE / 4)
    callers = threading.Barrier(3)

    def call():
        callers.wait()
        return parallel_for(lambda *_: everyone.wait() * 0, 2, threads=2, cores=6)

    with ThreadPoolExecutor(3) as pool:
        print(*pool.map(as_a_call, [call] * 3), everyone.broken)


def test_callers_with_few_threads_each_use_all_the_cores():
    assert in_a_new_process(help_each_caller) == "0 0 0 False\n"


def fork_within_a_call():
    children = []
    with other_callers(3):
        as_a_call(lambda: children.append(os.fork()))
        if children == [0]:
            with other_callers(1):
                print(seats_of_a_call(4, cores=4), flush=True)
            os._exit(0)
    os.waitpid(children[0], 0)


@needs_fork
def test_a_forked_child_counts_only_its_own_callers():
    assert in_a_new_process(fork_within_a_call).endswith("3\n")
