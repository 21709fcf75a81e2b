"""Each model on simulated cores, at its first set of inputs, and a generator reading a prompt."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnxc
from onnxc.runtime.artifact import Artifact
from onnxc.tools.generating import step_of

from suite.results import Figures
from suite.simulation import simulate
from suite.workbench import Items, Workbench
from suite.worker import read_feed

USES = ("suite/simulat*",)
CORES = 1, 2, 8, 16, 64
SECONDS = 1
GENERATOR, PROMPT = "smollm2-optimum", 512
_WORST = 5


def items(bench: Workbench) -> Items:
    found = {name: partial(_model, bench, name) for name in bench.names}
    if (folder := bench.generators / GENERATOR).exists():
        found[f"{GENERATOR}, a prompt of {PROMPT}"] = partial(_prompt, folder)
    return found


def _model(bench: Workbench, name: str) -> Figures:
    return _simulated(onnxc.load(bench.artifact(name))._artifact, read_feed(bench.models / name, 0))


def _prompt(folder: Path) -> Figures:
    return _simulated(*step_of(onnxc.Generator(folder), past=0, count=PROMPT))


def _simulated(artifact: Artifact, feed: Mapping[str, Any]) -> Figures:
    """Also keep the kernels that lose the most time on the most cores, to show what to mend."""
    seconds, most = simulate(artifact, feed, CORES, SECONDS), CORES[-1]
    worst = sorted(seconds[1], key=lambda name: seconds[1][name] / most - seconds[most][name])
    return {
        "seconds": {cores: seconds[cores].total() for cores in CORES},
        "worst_kernels": {name: {n: seconds[n][name] for n in CORES} for name in worst[:_WORST]},
    }
