"""The chart of each model's speed-up over each peer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from suite.tables import PEERS, speed_up

_COLOURS = {"onnxruntime": "#2f6db5", "openvino": "#e08a2b"}
_TICKS = 0.5, 1, 2, 4, 8, 16


def draw(models: Mapping[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxc"})
    order = sorted((x for x in models if speed_up(models[x])), key=lambda x: -speed_up(models[x]))
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.38 * len(order)), layout="constrained")
    for shift, (peer, title) in zip((-0.2, 0.2), PEERS.items()):
        found = {row + shift: speed_up(models[name], [peer]) for row, name in enumerate(order)}
        gains = {place: gain for place, gain in found.items() if gain}
        lengths = [gain - 1 for gain in gains.values()]
        bars = axes.barh(list(gains), lengths, 0.4, left=1, color=_COLOURS[peer], label=title)
        axes.bar_label(bars, [f"{gain:.2f}" for gain in gains.values()], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_xlim(low * 0.85, high * 1.1)
    axes.minorticks_off()
    axes.set_xlabel("onnxc's speed-up: the geometric mean over two inputs, at 1 and 2 threads")
    axes.set_yticks(range(len(order)), order)
    axes.set_ylim(len(order) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
