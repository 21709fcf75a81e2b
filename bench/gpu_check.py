"""Check and time small networks on a GPU, beside ONNX Runtime's CUDA provider and PyTorch.

`build` needs the compiler but no GPU. `run` needs a GPU, but only the runtime. Every engine takes
its input from NumPy and returns NumPy, and float32 is never rounded to TensorFloat-32.
"""

import argparse
import json
import platform
import statistics
import time
from pathlib import Path

import numpy as np

import onnxc
from onnxc.runtime.cuda.driver import Driver
from onnxc.tools.engines import open_onnxruntime

from gpu_models import NETWORKS

TOLERANCES = {"float32": 2e-4, "float16": 2e-2}
_WARM_UP_CALLS = 5


def build(folder, target="cuda", networks=NETWORKS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in networks.items():
        network, path = make(), folder / f"{name}.onnx"
        path.write_bytes(network.as_onnx().SerializeToString())
        onnxc.compile(path, target).save(path.with_suffix(".onnxc"))
        np.save(path.with_suffix(".npy"), open_onnxruntime(str(path), 1)({"x": network.x})[0])


def measure(folder, name, network, seconds):
    """Return each engine's error and median time, or why it has none. Ours must run."""
    path = folder / f"{name}.onnx"
    expected = np.load(path.with_suffix(".npy")).astype(np.float64)

    def figures(run):
        outputs = [run(network.x) for _ in range(_WARM_UP_CALLS)]  # the last ones are replays
        error = np.max([np.linalg.norm(y - expected) for y in outputs]) / np.linalg.norm(expected)
        if not error <= TOLERANCES[network.x.dtype.name]:
            return {"problem": f"its relative error is {error:.2g}"}
        times = []
        while sum(times) <= seconds:
            start = time.perf_counter()
            run(network.x)
            times.append(time.perf_counter() - start)
        return {"error": float(error), "microseconds": statistics.median(times) * 1e6}

    def onnxruntime():
        session = open_onnxruntime(str(path), 1, device="CUDA")
        return lambda x: session({"x": x})[0]

    results = {"onnxc": figures(onnxc.load(path.with_suffix(".onnxc")))}
    for engine, start in ("onnxruntime", onnxruntime), ("torch", lambda: network.as_torch("cuda")):
        try:
            results[engine] = figures(start())
        except Exception as error:  # absent, or built without CUDA: each says so in its own way
            results[engine] = {"problem": f"{type(error).__name__}: {error}"}
    return results


def describe_gpu():
    driver = Driver()
    return {
        "gpu": driver.cuDeviceGetName(256, driver.device).partition(b"\0")[0].decode(),
        "arch": f"sm_{driver.capability()}",
        "cuda": driver.cuDriverGetVersion(),
        "host": platform.platform(),
        "onnxc": onnxc.__version__,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["probe", "build", "run"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/gpu"))
    parser.add_argument("--figures", type=Path, default=Path("gpu-figures.json"))
    parser.add_argument("--seconds", type=float, default=2, help="for each engine and network")
    arguments = parser.parse_args()
    if arguments.action == "build":
        return build(arguments.folder)
    report = describe_gpu() | {"networks": {}}
    print(f"{report['gpu']}, {report['arch']}")
    for name, make in NETWORKS.items() if arguments.action == "run" else ():
        report["networks"][name] = measure(arguments.folder, name, make(), arguments.seconds)
        arguments.figures.write_text(json.dumps(report, indent=2) + "\n")
        for engine, result in report["networks"][name].items():
            outcome = result.get("problem") or f"{result['microseconds']:.1f} us"
            print(f"{name:24}{engine:14}{outcome}", flush=True)
    return int(any("problem" in results["onnxc"] for results in report["networks"].values()))


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except onnxc.Error as error:
        raise SystemExit(f"error: {error}") from None
