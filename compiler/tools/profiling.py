"""Time each kernel of a model, by the service that the host program calls after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxc.ir.evaluation.costs import Costs
from onnxc.ir.values import Origin
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.runtime.tensors import converted
from onnxc.tools.observing import StepHook, Words
from onnxc.tools.timing import spread, time_calls
from onnxc.tools.wording import operators_of

if TYPE_CHECKING:
    from onnxc.driver.pipeline import Build

_MOST_RUNS = 200


class Span(NamedTuple):
    step: int
    start: float
    seconds: float


@dataclass(frozen=True)
class KernelTime:
    """A kernel's median time for all its `launches` in one call, and the `spread` of that.

    An artifact alone gives no rates.
    """

    step: int
    kernel: str
    nodes: Sequence[Origin]
    launches: int
    seconds: float
    spread: float
    share: float
    gflops: float | None
    gigabytes_per_second: float | None

    @property
    def title(self) -> str:
        return operators_of(self.nodes) or self.kernel

    @property
    def kind(self) -> str:
        """One ONNX node may become several kernels, such as a map and then a contraction."""
        return self.kernel.partition("_")[0]


@dataclass(frozen=True)
class Profile:
    """`seconds` is the latency of a call that nobody observes. `spans` are of one typical call."""

    seconds: float
    spread: float
    runs: int
    kernels: Sequence[KernelTime]
    kernel_spread: float
    spans: Sequence[Span]

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def chrome_trace(self) -> dict[str, Any]:
        events = [
            {
                "name": self.kernels[span.step].title,
                "ph": "X",
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {
                    "kernel": self.kernels[span.step].kernel,
                    "nodes": [str(origin) for origin in self.kernels[span.step].nodes],
                },
            }
            for span in self.spans
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def profile(
    artifact: Artifact,
    feed: Mapping[str, Any],
    threads: int | None,
    build: Build | None = None,
    seconds: float = 1,
    device: int = 0,
) -> Profile:
    plain = Model(artifact, threads, device)
    latencies = time_calls(lambda: plain.run(None, feed), seconds / 4)
    steps, runs = _observe(artifact, feed, threads, seconds, device)
    sums = [sum(span.seconds for span in spans) for spans in runs]
    typical = runs[sums.index(median_high(sums))]
    launches = Counter(span.step for span in typical)
    totals = [[0.0] * len(runs) for _ in steps]
    for run, spans in enumerate(runs):
        for span in spans:
            totals[span.step][run] += span.seconds
    times = list(map(median, totals))
    whole = sum(times)
    work = _work(build, feed) if build else []
    work += [(None, None)] * (len(steps) - len(work))

    def rate(amount: int | None, step: int) -> float | None:
        return amount * launches[step] / times[step] / 1e9 if amount and times[step] else None

    kernels = [
        KernelTime(
            number,
            step["kernel"],
            [Origin(**origin) for origin in step["nodes"]],
            launches[number],
            times[number],
            spread(totals[number]),
            times[number] / whole if whole else 0,
            rate(operations, number),
            rate(traffic, number),
        )
        for number, (step, (operations, traffic)) in enumerate(zip(steps, work))
    ]
    return Profile(median(latencies), spread(latencies), len(runs), kernels, spread(sums), typical)


def _observe(
    artifact: Artifact, feed: Mapping[str, Any], threads: int | None, seconds: float, device: int
) -> tuple[Sequence[Mapping[str, Any]], list[list[Span]]]:
    """A span runs from the end of one observation to the start of the next."""
    runs: list[list[Span]] = []
    resumed = elapsed = 0.0

    def observe(step: int, words: Words) -> None:
        nonlocal resumed, elapsed
        duration = perf_counter() - resumed
        runs[-1].append(Span(step, elapsed, duration))
        elapsed += duration
        resumed = perf_counter()

    def call() -> None:
        nonlocal resumed, elapsed
        runs.append([])
        resumed, elapsed = perf_counter(), 0
        model._invoke(arrays)

    hook = StepHook(artifact, observe)
    model = Model(Executable(artifact, threads, [hook], device))
    # Converting inputs and finding defaults would count as the first kernel's time.
    arrays = list(map(converted, model._ordered(feed), artifact.inputs))
    time_calls(call, seconds, most=_MOST_RUNS)
    return hook.steps, runs[1:]


def _work(build: Build, feed: Mapping[str, Any]) -> list[tuple[int | None, int | None]]:
    costs = Costs(build.imported.bind(feed)[0])
    return [(costs.operations([s.node]), costs.traffic(s.node)) for s in build.program.steps]
