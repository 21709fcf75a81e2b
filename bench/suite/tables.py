"""The results as Markdown. Each function takes all the sections, and may find nothing to show."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

Sections = Mapping[str, Mapping[str, Any]]

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ENGINES = "onnxc", *PEERS


def _number(x: float | None) -> str:
    """Return three significant digits."""
    return "-" if x is None else f"{float(f'{x:.3g}'):,f}".rstrip("0").rstrip(".")


def _ratio(x: float | None) -> str:
    return "-" if x is None else f"{x:.2f}"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[int] = ()) -> str:
    """The first column and those in `words` are text, and the others figures."""
    if not (body := list(rows)):
        return ""
    rule = "|".join("---" if n in (0, *words) else "--:" for n in range(len(heading)))
    first, *others = (f"| {' | '.join(cells)} |" for cells in (heading, *body))
    return "\n".join([first, f"|{rule}|", *others])


def speed_up(runs: Mapping[str, Any], peers: Iterable[str] = PEERS) -> float | None:
    """Return a model's speed-up over the fastest of the peers, in the mean over all its cases."""
    ratios = []
    for run in runs.values():
        if not (rivals := [run[peer]["seconds"] for peer in peers if peer in run]):
            return None
        ratios += (min(theirs) / ours for ours, *theirs in zip(run["onnxc"]["seconds"], *rivals))
    return geometric_mean(ratios)


def _side_by_side(run: Mapping[str, Any], key: str, scale: float) -> str:
    """Return a figure of each engine. Of those for each set of inputs, it is the first."""
    figures = (run[engine][key] if engine in run else None for engine in ENGINES)
    firsts = (x[0] if isinstance(x, list) else x for x in figures)
    return " / ".join(_number(x and x * scale) for x in firsts)


def summary(sections: Sections) -> str:
    def row(title: str, peers: Iterable[str]) -> list[str]:
        found = {name: speed_up(runs, peers) for name, runs in sections["models"].items()}
        if not (gains := {name: gain for name, gain in found.items() if gain}):
            return []
        least, mean = min(gains, key=gains.__getitem__), geometric_mean(gains.values())
        return [title, str(len(gains)), _ratio(mean), f"{_ratio(gains[least])} ({least})"]

    rows = [*(row(title, [peer]) for peer, title in PEERS.items()), row("The faster one", PEERS)]
    return _table(["Speed-up over", "Models", "Geometric mean", "Least"], filter(None, rows))


def chart(sections: Sections) -> str:
    link = "![onnxc's speed-up over ONNX Runtime and OpenVINO, for each model](speed.svg)"
    return link if sections["models"] else ""


def models(sections: Sections) -> str:
    rows = (
        [name, *(_side_by_side(runs[n], "seconds", 1e3) for n in "12"), _ratio(speed_up(runs))]
        for name, runs in sections["models"].items()
    )
    return _table(["Model", "ms, 1 thread", "ms, 2 threads", "Speed-up over the faster"], rows)


def compile_times(sections: Sections) -> str:
    if not (times := sorted(x["seconds"] for x in sections["compile"].values())):
        return ""
    return (
        f"A first compile of these models takes from {times[0]:.1f} to {times[-1]:.1f} s,"
        f" and {median(times):.1f} s in the median."
    )


def starting(sections: Sections) -> str:
    def row(name: str, compiled: Mapping[str, Any]) -> list[str]:
        run = sections["models"].get(name, {}).get("2", {})
        return [
            name,
            _number(compiled["artifact_bytes"] / 1e6),
            f"{compiled['seconds']:.1f}",
            _number(compiled["peak_bytes"] / 1e6),
            _side_by_side(run, "start_up_seconds", 1),
            _side_by_side(run, "peak_bytes", 1e-6),
        ]

    heading = ["Model", "Artifact, MB", "Compile, s", "Its memory, MB", "Start-up, s", "Memory, MB"]
    return _table(heading, (row(*item) for item in sections["compile"].items()))


def sweep(sections: Sections) -> str:
    if not (cases := sections["sweep"]):
        return ""
    gains = {name: x["onnxruntime"] / x["onnxc"] for name, x in cases.items()}
    order = sorted(gains, key=gains.__getitem__)
    rows = (
        [name, *(_number(cases[name][x] * 1e6) for x in ENGINES[:2]), _ratio(gains[name])]
        for name in order
    )
    return (
        f"Over {len(cases)} cases, the median speed-up is {_ratio(median(gains.values()))}."
        f" The least is {_ratio(gains[order[0]])}, for {order[0]}.\n\n"
        "<details><summary>Every case</summary>\n\n"
        f"{_table(['Case', 'onnxc, µs', 'ONNX Runtime, µs', 'Speed-up'], rows)}\n\n</details>"
    )


def precision(sections: Sections) -> str:
    rows = (
        [
            *name.split(", "),
            " to ".join(_number(seconds * 1e3) for seconds in x["seconds"]),
            _ratio(x["seconds"][0] / x["seconds"][1]),
            " to ".join(_number(size / 1e6) for size in x["bytes"]),
            x["error"],
        ]
        for name, x in sections["precision"].items()
    )
    heading = ["Model", "Precision", "ms, from float32", "Speed-up", "MB, from float32", "Error"]
    return _table(heading, rows, words=(1, 5))


def cores(sections: Sections) -> str:
    def row(name: str, seconds: Mapping[str, float]) -> list[str]:
        real = [run["onnxc"]["seconds"][0] for run in sections["models"].get(name, {}).values()]
        gains = {n: seconds["1"] / seconds[n] for n in ("2", "8", "16", "64")}
        cells = (f"{gain:.1f} ({gain / int(n):.0%})" for n, gain in gains.items())
        gain = real[0] / real[1] if real else None
        return [name, f"{gain:.1f} ({gain / 2:.0%})" if gain else "-", *cells]

    heading = ["Model", "2 real cores", *(f"{n} simulated" for n in (2, 8, 16, 64))]
    return _table(heading, (row(name, x["seconds"]) for name, x in sections["cores"].items()))


def callers(sections: Sections) -> str:
    rows = (
        [name, *map(_number, (x["callers"], x["processes"])), _ratio(x["ratio"])]
        for name, x in sections["callers"].items()
    )
    return _table(["Model", "Two callers, calls a second", "Two processes", "Ratio"], rows)


def generation(sections: Sections) -> str:
    results = sections["generation"]
    rows = (
        [name, case, _number(rate)]
        for name, x in results.items()
        for case, rate in x.get("rates", {}).items()
    )
    lines = ([f"`{x['command']}`", x["printed"]] for x in results.values() if "printed" in x)
    tables = (
        _table(["Folder", "Case", "Tokens a second"], rows, words=[1]),
        _table(["`bench/generation.py`", "Result"], lines, words=[1]),
    )
    return "\n\n".join(filter(None, tables))
