"""Time a model in onnxc and in the other engines that are installed, on equal terms."""

from __future__ import annotations

import math
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from onnxc.driver.progress import Progress
from onnxc.errors import InputError
from onnxc.ir.dtypes import is_float
from onnxc.ir.graph import Graph
from onnxc.runtime.artifact import Artifact
from onnxc.tools.engines import ON_GPU, installed_peers

_ROUNDS = 5
_START_UPS = 3
# How far correct engines drift apart, by the bytes in the narrowest type that they round to.
_TOLERANCES = {1: 0.2, 2: 0.02, 4: 1e-3}


@dataclass
class Result:
    """`error` is its outputs' distance from onnxc's. An engine with a `problem` is not timed."""

    engine: str
    problem: str | None = None
    error: float | None = None
    start_up_seconds: float | None = None
    peak_bytes: int | None = None
    times: list[float] = field(default_factory=list)


class _WorkerError(Exception):
    """An engine refused the model, or its process died."""


class _Worker:
    """An engine's process. It is at rest between requests."""

    def __init__(self, arguments: Sequence[object]) -> None:
        start = perf_counter()
        command = [sys.executable, "-P", "-m", "onnxc.tools.bench_worker", *map(str, arguments)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere)
        try:
            if refusal := self._receive():
                raise _WorkerError(f"cannot run the model: {refusal}")
            self.start_up_seconds = perf_counter() - start
            self.outputs: list[Any] = self._receive()
        except BaseException:
            self.close()
            raise

    def time(self, seconds: float) -> tuple[list[float], int]:
        """Return the times of some calls, and the peak memory so far."""
        assert self._process.stdin
        with suppress(OSError):  # the pipe is broken, and then the reply is missing too
            self._process.stdin.write(f"{seconds}\n".encode())
            self._process.stdin.flush()
        times, peak = self._receive()
        return times, peak

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass

    def _receive(self) -> Any:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise _WorkerError(f"its process ended with status {self._process.wait()}") from None


def bench(
    path: Path,
    artifact: Artifact,
    feed: Mapping[str, Any],
    threads: int,
    tolerance: float,
    seconds: float,
    progress: Progress = lambda *_: None,
    device: int = 0,
) -> list[Result]:
    """Return onnxc's result first. If no peer confirms its outputs, nothing is timed."""
    engines = ["onnxc", *installed_peers()]
    if artifact.target == "cuda" and "onnxruntime" in engines:
        engines.append(ON_GPU)
    results = {engine: Result(engine) for engine in engines}
    workers: dict[str, _Worker] = {}
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        artifact.save(compiled := Path(folder, "model.onnxc"))
        (inputs := Path(folder, "inputs")).write_bytes(pickle.dumps(dict(feed)))
        # An input that chose the graph, such as a list of axes, is now part of the artifact.
        unpinned = {x.name: feed[x.name] for x in artifact.inputs if x.name in feed}
        (our_inputs := Path(folder, "unpinned")).write_bytes(pickle.dumps(unpinned))

        def start(engine: str) -> _Worker:
            model, arrays = (compiled, our_inputs) if engine == "onnxc" else (path, inputs)
            worker = _Worker([engine, model, threads, arrays, device])
            stack.callback(worker.close)
            best = results[engine].start_up_seconds or math.inf
            results[engine].start_up_seconds = min(best, worker.start_up_seconds)
            return worker

        for number, engine in enumerate(results):
            progress(f"starting {engine}", number, len(results))
            try:
                for _ in range(_START_UPS - 1):
                    start(engine).close()
                workers[engine] = start(engine)
            except _WorkerError as error:
                if engine == "onnxc":
                    raise InputError(f"onnxc {error}") from None
                results[engine].problem = str(error)

        _compare(results, {engine: worker.outputs for engine, worker in workers.items()}, tolerance)
        for number in range(0 if results["onnxc"].problem else _ROUNDS):
            progress("timing", number, _ROUNDS)
            for result in (result for result in results.values() if not result.problem):
                try:
                    times, result.peak_bytes = workers[result.engine].time(seconds / _ROUNDS)
                    result.times += times
                except _WorkerError as error:
                    result.problem, result.times = str(error), []
    return list(results.values())


def _compare(results: Mapping[str, Result], outputs: Mapping[str, Any], tolerance: float) -> None:
    peers = [results[engine] for engine in outputs if engine != "onnxc"]
    for peer in peers:
        peer.error = relative_error(outputs["onnxc"], outputs[peer.engine])
        if peer.error > tolerance:
            peer.problem = f"its outputs differ from onnxc's by {peer.error:.2g}"
    if peers and all(peer.problem for peer in peers):
        results["onnxc"].problem = f"no other engine confirms its outputs to within {tolerance:g}"


def default_tolerance(graph: Graph, precision: str | None = None) -> float:
    """Engines may round differently wherever a model narrows a float that it has computed."""
    widths = [{None: 4, "tf32": 2, "bfloat16": 2}.get(precision, 1)]
    for node in graph.walk():
        if any(is_float(value.dtype) and value.data is None for value in node.inputs):
            widths += [value.dtype.itemsize for value in node.outputs if value.dtype.kind != "b"]
    return _TOLERANCES[min(widths)]


def relative_error(actual: Any, expected: Any) -> float:
    """Return the worst distance between two nests of outputs, relative to the 2-norm."""
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        actual, expected = (np.array([x[key] for key in expected]) for x in (actual, expected))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(relative_error, actual, expected), default=0)
    if not isinstance(actual, np.ndarray) or actual.shape != getattr(expected, "shape", None):
        return math.inf
    if not is_float(actual.dtype):
        return 0 if np.array_equal(actual, expected) else math.inf
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    distance, size = (np.linalg.norm(x) for x in (ours[finite] - theirs[finite], theirs[finite]))
    return float(distance / size) if size else math.inf if distance else 0
