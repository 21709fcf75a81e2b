"""Time a compiled model on simulated cores.

The model really runs, on one core, with its kernels planned for that many threads. That core does
each thread's part of a kernel in turn, and times it. The simulated pool then replays those times.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int64, c_void_p
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.native.linking import Library, address_of
from onnxc.runtime.workspace import Workspace

from suite.simulated_pool import SimulatedPool

SERIAL = "serial"  # the host program, Python, and the kernels that are too small to share
CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
_FEWEST_CALLS = 3  # the first has page faults
_USUAL_TASK = 10_000  # nanoseconds

_Service = CFUNCTYPE(None, POINTER(abi.Call), c_void_p, c_void_p, c_int64)
_Timed = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_int64)


@dataclass(frozen=True)
class Launch:
    """A kernel's tasks in runs: where each ends, and its nanoseconds. Both lists start with 0."""

    name: str
    threads: int
    ends: Sequence[int]
    durations: Sequence[float]

    def replay(self, first: int, last: int, seat: int) -> float:
        return self._until(last) - self._until(first)

    def _until(self, task: int) -> float:
        n = max(bisect_left(self.ends, task), 1)
        rest = (self.ends[n] - task) / (self.ends[n] - self.ends[n - 1])
        return self._totals[n] - rest * self.durations[n]

    @cached_property
    def _totals(self) -> list[float]:
        return list(accumulate(self.durations))


class Recorder:
    """Runs a model in place of the pool, as if on some number of cores."""

    def __init__(self, executable: Executable, cores: int) -> None:
        timers, library = _timers(), executable._library
        self._overhead = median(_times(timers["nothing"], 0, [(0, 0)] * 200))
        self._left, self._outside, self._service = (
            c_int64.from_address(timers[name]) for name in ("left", "outside", "service")
        )
        self._names = {library[symbol]: symbol for symbol in library._symbols}
        self._launches: list[Launch] = []
        twin = executable.with_hooks(self._install)
        twin.threads = cores
        self._model = Model(twin)

    def call(self, feed: Mapping[str, Any]) -> tuple[list[Any], list[Launch]]:
        """Return the outputs, and the times of each kernel and of what lies between."""
        self._launches, service = [], _Service(self._parallel_for)
        self._service.value = address_of(service)
        self._left.value = time.thread_time_ns()
        outputs = self._model.run(None, feed)
        self._add(SERIAL, 1, {1: time.thread_time_ns() - self._left.value})
        return outputs, self._launches

    def _install(self, workspace: Workspace) -> None:
        workspace.call.parallel_for = _timers()["parallel_for"]

    def _parallel_for(self, call: Any, kernel: int, arguments: int, tasks: int) -> None:
        self._add(SERIAL, 1, {1: self._outside.value})
        threads, durations = min(call.contents.threads, tasks), {}
        for seat, claims in enumerate(_shares(tasks, threads)):
            if seat:  # a thread's private caches have nothing that another has fetched
                _filler().max()
            durations.update(zip((last for _, last in claims), _times(kernel, arguments, claims)))
        self._add(self._names[kernel], threads, durations)

    def _add(self, name: str, threads: int, durations: Mapping[int, float]) -> None:
        ends = sorted(durations)
        net = (max(durations[end] - self._overhead, 0) for end in ends)
        self._launches.append(Launch(name, threads, [0, *ends], [0, *net]))


@cache
def _shares(tasks: int, threads: int) -> list[list[tuple[int, int]]]:
    """Return the claims of each thread that would get any, if all tasks took equally long."""
    claims: list[list[tuple[int, int]]] = [[] for _ in range(threads)]

    def claim(first: int, last: int, seat: int) -> float:
        claims[seat].append((first, last))
        return (last - first) * _USUAL_TASK

    SimulatedPool(threads).parallel_for(claim, tasks, threads)
    return list(filter(None, claims))


def _times(kernel: int, arguments: int, claims: Sequence[tuple[int, int]]) -> list[int]:
    words = (c_int64 * 3 * len(claims))(*claims)
    _Timed(_timers()["timed"])(kernel, arguments, words, len(claims))
    return [elapsed for _, _, elapsed in words]


@cache
def _timers() -> Library:
    source = Path(__file__).with_name("simulation.ll").read_text("utf-8")
    return Library([host_code(source.replace("$clock", str(time.CLOCK_THREAD_CPUTIME_ID)))])


@cache
def _filler() -> np.ndarray:
    """Return memory that displaces all else from a core's private caches when it is read."""
    kibibytes = int(CACHE_SIZE.read_text().strip("K\n"))
    return np.ones(2 * 1024 * kibibytes, np.uint8)


def replay(launches: Sequence[Launch], cores: int) -> Counter[str]:
    """Return the seconds of each kernel, in a call that follows another without a pause."""
    pool, seconds = SimulatedPool(cores), Counter[str]()
    for _ in range(2):
        seconds.clear()
        for launch in launches:
            start = pool.now
            pool.parallel_for(launch.replay, launch.ends[-1], launch.threads)
            seconds[launch.name] += (pool.now - start) / 1e9
    return seconds


def _undisturbed(*same: Launch) -> Launch:
    """Take the least time of several calls, and share it out as the claims' least times are.

    Those alone would add up to less, the more claims there are.
    """
    durations = np.array([launch.durations for launch in same], float)
    least, total = durations.min(axis=0), durations.sum(axis=1).min()
    return replace(same[0], durations=(least * total / (least.sum() or 1)).tolist())


def simulate(
    artifact: Artifact, feed: Mapping[str, Any], counts: Sequence[int], seconds: float
) -> dict[int, Counter[str]]:
    """Return the seconds of each kernel on each number of cores, having measured for a while."""
    executable = Executable(artifact, 1)
    recorders = [Recorder(executable, cores) for cores in counts]
    calls, deadline = [], time.monotonic() + seconds
    while len(calls) < _FEWEST_CALLS or time.monotonic() < deadline:
        calls.append([recorder.call(feed)[1] for recorder in recorders])
    return {
        cores: replay(list(map(_undisturbed, *own)), cores) for cores, *own in zip(counts, *calls)
    }
