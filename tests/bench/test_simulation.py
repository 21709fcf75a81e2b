"""The simulation of many cores: its pool claims as the real one does, and it runs the model."""

import ctypes
import threading
from collections import defaultdict
from ctypes import c_int32, c_int64, c_void_p

import pytest

import onnxc
from onnxc.runtime import abi
from onnxc.runtime.executable import Executable
from onnxc.runtime.native import linking

from suite import simulated_pool, simulation
from suite.simulated_pool import SimulatedPool
from support import processes
from support.models import assert_same, floats, parse, reference

Kernel = ctypes.CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64, c_int64)
ParallelFor = ctypes.CFUNCTYPE(c_int32, c_void_p, Kernel, c_void_p, c_int64)
LONG = 1e9


@pytest.mark.parametrize(("tasks", "threads"), [(9, 2), (100, 5), (333, 8)])
def test_the_claims_are_those_of_the_real_pool(tasks, threads):
    """Each worker is held up in its first claim, so the caller's order is certain."""
    simulated, real = defaultdict(list), defaultdict(list)

    def run(first, last, seat):
        simulated[seat].append((first, last))
        return LONG if seat else LONG / 1000

    SimulatedPool(threads).parallel_for(run, tasks, threads)
    all_started, is_done = threading.Barrier(threads), threading.Event()

    @Kernel
    def kernel(_, first, last, seat):
        real[seat].append((first, last))
        if len(real[seat]) == 1:
            all_started.wait(processes.PATIENCE)
        if seat:
            is_done.wait(processes.PATIENCE)
        elif sum(b - a for claims in real.values() for a, b in claims) == tasks:
            is_done.set()
        return 0

    call = abi.Call(abi.SERVICES_VERSION, threads)
    ParallelFor(linking.service("parallel_for"))(ctypes.addressof(call), kernel, None, tasks)
    assert real == simulated


def duration(tasks, each, idle=0):
    pool = SimulatedPool(8)
    pool.now = idle
    pool.parallel_for(lambda first, last, _: (last - first) * each, tasks, 8)
    return pool.now - idle


def test_the_pool_charges_for_uneven_tasks_and_for_its_own_work():
    assert duration(8, LONG) == pytest.approx(LONG, rel=1e-5)
    assert duration(9, LONG) == pytest.approx(2 * LONG, rel=1e-5)
    assert duration(8, 0) > 14 * simulated_pool.TRANSFER
    assert duration(8, LONG, idle=LONG) > LONG + simulated_pool.WAKE_DELAY
    assert duration(8, 100, idle=LONG) < simulated_pool.WAKE_DELAY  # nobody waits for a sleeper


@pytest.mark.skipif(not simulation.CACHE_SIZE.exists(), reason="needs Linux's list of caches")
def test_a_simulated_call_gives_the_models_outputs():
    text = "(float[200, 300] x) => (float[] y) { p = MatMul(x, w) y = Softmax(p) }"
    model, feed = parse(text, w=floats(300, 500) / 16), {"x": floats(200, 300)}
    executable = Executable(onnxc.compile(model)._artifact)
    outputs, launches = simulation.Recorder(executable, 16).call(feed)
    assert_same(outputs, reference(model, feed))
    before, product, *_ = launches
    assert (before.name, before.threads, product.threads) == (simulation.SERIAL, 1, 16)
    assert product.replay(0, product.ends[-1], 0) == pytest.approx(sum(product.durations))
    alone, shared = (simulation.replay(launches, cores)[product.name] for cores in (1, 16))
    assert alone / 16 < shared < alone
