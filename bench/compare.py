"""Run `onnxc bench` on a folder of models, print the tables of docs/performance.md, draw its chart.

python bench/compare.py MODELS [--chart FILE.svg]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
COLOURS = {"onnxruntime": "#2f6db5", "openvino": "#e08a2b"}
ENGINES = "onnxc", *PEERS
THREADS = 1, 2


def measure(folder, threads):
    """Return the figures of each engine that ran the model and agreed."""
    command = [sys.executable, "-m", "onnxc", "bench", folder / "model.onnx", "--json"]
    flags = ["--inputs", folder / "inputs_0.npz", "--threads", str(threads), "--seconds", "1"]
    output = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=True).stdout
    return {name: x for name, x in json.loads(output)["engines"].items() if "calls" in x}


def side_by_side(engines, key, scale):
    """Return a figure for onnxc and for each peer, to three digits."""
    figures = (engines[name][key] * scale if name in engines else None for name in ENGINES)
    return " / ".join("-" if x is None else f"{float(f'{x:.3g}'):g}" for x in figures)


def print_table(results):
    print("| Model | ms, 1 thread | ms, 2 threads | Start-up, s | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|")
    for name, runs in results.items():
        cells = [side_by_side(run, "median_seconds", 1e3) for run in runs]
        cells += [side_by_side(runs[-1], "start_up_seconds", 1)]
        cells += [side_by_side(runs[-1], "peak_bytes", 1e-6)]
        print(f"| {name} | {' | '.join(cells)} |")


def draw_chart(results, path):
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxc"})
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.38 * len(results)), layout="constrained")
    for shift, (peer, title) in zip((-0.2, 0.2), PEERS.items()):
        gains = {
            row + shift: geometric_mean(run[peer]["speed_up"] for run in runs)
            for row, runs in enumerate(results.values())
            if all(peer in run for run in runs)
        }
        bars = axes.barh(list(gains), list(gains.values()), 0.4, color=COLOURS[peer], label=title)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.set_xlabel("onnxc's speed-up: the geometric mean at 1 and 2 threads")
    axes.set_yticks(range(len(results)), list(results))
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    folders = sorted(path.parent for path in arguments.models.glob("*/model.onnx"))
    if not folders:
        print(f"{arguments.models} has no models to compare: `make models` builds them")
        return
    results = {folder.name: [measure(folder, n) for n in THREADS] for folder in folders}
    print_table(results)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
