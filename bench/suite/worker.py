"""An engine's own process. It imports little, since its start-up is measured.

Arguments: the engine, the model, the threads, and the folder with the inputs. Each request and
reply is a pickle. The first reply comes with the first result, and is None or else a refusal.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from onnxc.tools.engines import OPENERS

_MOST_CALLS = 2000


def read_feed(folder: Path, number: int) -> dict[str, np.ndarray]:
    arrays = np.load(folder / f"inputs_{number}.npz").items()
    return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays}


def latency(call: Callable[[], object], seconds: float) -> float:
    """Return the median time of a call. The first only warms the caches, unless it is that long."""

    def timed() -> float:
        start = perf_counter()
        call()
        return perf_counter() - start

    if (first := timed()) >= seconds:
        return first
    times, deadline = [], perf_counter() + seconds
    while not times or (perf_counter() < deadline and len(times) < _MOST_CALLS):
        times.append(timed())
    return median(times)


def throughput(call: Callable[[], object], seconds: float, callers: int) -> float:
    """Return the calls a second. One that ends late does not count, as it may have run alone."""

    def repeat() -> None:
        call()
        count, start = 0, (end := perf_counter())
        while call() and ((now := perf_counter()) < deadline or not count):
            count, end = count + 1, now
        rates.append(count / (end - start))

    rates: list[float] = []
    deadline = perf_counter() + seconds
    threads = [threading.Thread(target=repeat) for _ in range(callers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(rates) == callers, "a caller has failed"
    return sum(rates)


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def serve(engine: str, model: str, threads: str, folder: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not get into them

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        run = OPENERS[engine](model, int(threads))
        calls = [partial(run, read_feed(Path(folder), 0))]
        calls[0]()
    except Exception as error:  # the engines' exceptions have no common base
        reply(f"{type(error).__name__}: {error}")
        return
    reply(None)
    peak = _peak_bytes()
    calls.append(partial(run, read_feed(Path(folder), 1)))
    services: dict[str, Callable[..., Any]] = {
        "peak_bytes": lambda: peak,
        "outputs": lambda feed: list(calls[feed]()),
        "latencies": lambda seconds: [latency(call, seconds) for call in calls],
        "throughput": partial(throughput, calls[0]),
    }
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        reply(services[name](*arguments))


if __name__ == "__main__":
    serve(*sys.argv[1:])
