"""What each pass is worth: the latency without it, timed in turns with that of the whole build."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from onnxc.driver.pipeline import Build, build
from onnxc.driver.progress import Progress
from onnxc.passes.order import selected_passes
from onnxc.runtime.model import Model
from onnxc.tools.timing import time_calls
from onnxc.tools.verification.stages import Trial

_TURNS, _TURN_SECONDS = 9, 0.05
_LEAST_RATIO = 1.05  # where code and weights happen to lie can cause a smaller one


@dataclass(frozen=True)
class Comparison:
    """The latency in each turn, with all the passes and without one."""

    baselines: Sequence[float]
    latencies: Sequence[float]

    @property
    def baseline(self) -> float:
        return median(self.baselines)

    @property
    def latency(self) -> float:
        return median(self.latencies)

    @property
    def interval(self) -> tuple[float, float]:
        """The range of the turns' ratios without its ends, a 96% interval for their median."""
        ratios = sorted(ours / whole for whole, ours in zip(self.baselines, self.latencies))
        return ratios[1], ratios[-2]

    @property
    def is_noise(self) -> bool:
        low, high = self.interval
        return low < _LEAST_RATIO and high > 1 / _LEAST_RATIO


def ablations(
    trial: Trial, whole: Build, active: Container[str], progress: Progress
) -> Iterator[tuple[str, Comparison | str]]:
    """Yield each optional pass, with a comparison or with the reason that it needs none.

    The passes that are `active` changed the graph.
    """

    def caller(built: Build) -> Callable[[], object]:
        model = Model(built.artifact, trial.threads, trial.options.device)
        return partial(model.run, None, trial.feed)

    options, baseline = replace(trial.options, dump_dir=None), caller(whole)
    passes = selected_passes(options.opt_level, options.disable_passes)
    names = dict.fromkeys(entry.name for entry in passes if entry.level)
    for number, name in enumerate(names):
        progress(f"without {name}", number, len(names))
        if name not in active:
            yield name, "It changed nothing."
            continue
        built = build(trial.model, options.without(name))
        if built.artifact.objects == whole.artifact.objects:
            yield name, "The code is the same without it."
        else:
            yield name, _in_turns(baseline, caller(built))


def _in_turns(baseline: Callable[[], object], other: Callable[[], object]) -> Comparison:
    """Short turns, in alternating order, let a machine's drift affect both alike."""
    times: dict[Callable[[], object], list[float]] = {baseline: [], other: []}
    for turn in range(_TURNS):
        for call in (baseline, other) if turn % 2 else (other, baseline):
            times[call].append(median(time_calls(call, _TURN_SECONDS, fewest=1)))
    return Comparison(times[baseline], times[other])
