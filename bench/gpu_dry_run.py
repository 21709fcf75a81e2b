"""Check real models as far as that is possible without a GPU.

`compile` builds each for sm_80 and sm_90 with an empty cache, and reads the assembler's report.
`launches` counts the kernels that the first set of inputs launches on the emulator.
`emulate` compares the emulator's outputs with those of ONNX Runtime, for each set of inputs.
`products` takes no folder. It counts the instructions in the inner loops of 4096-cubed products.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx.parser

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.runtime.cuda.device import PTX, DeviceCode
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.targets.cuda.lowering.toolkit import assemble
from onnxc.tools.engines import open_onnxruntime

CAPABILITIES = 80, 90
PRODUCTS = {"float16": ("float16", None), "tf32": ("float", "tf32"), "float32": ("float", None)}
_INSTRUCTION = re.compile(r"^(\.L\w+):|\*/\s+(?:@\S+ +)?([A-Z]\w*)[^;\n]*?(\.L\w+)?\)? *;", re.M)
_MULTIPROCESSORS = 132  # of an H100


def compiled(path):
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, ONNXC_CACHE_DIR=cache):
        start, working = time.perf_counter(), _cpu_seconds()
        artifact = build(path, Options("cuda", ",".join(f"sm_{c}" for c in CAPABILITIES))).artifact
        seconds, working = time.perf_counter() - start, _cpu_seconds() - working
    kernels = DeviceCode.read(artifact.device, artifact.objects[1:]).images[PTX]
    reports = ["".join(assemble(ptx, c)[1] for c in CAPABILITIES) for ptx in kernels]
    registers = max(int(n) for report in reports for n in re.findall(r"(\d+) registers", report))
    spilling = sum(map(_spills, reports))
    return (
        f"{seconds:5.1f} s ({working:4.1f} s of CPU), {len(artifact.notes['steps'])} steps,"
        f" {len(artifact.steps_on_the_cpu())} on the CPU; {len(kernels)} kernels,"
        f" at most {registers} registers, {spilling} spill,"
        f" {sum(b'.f64' in ptx for ptx in kernels)} have .f64,"
        f" {sum(b'mma.sync' in ptx for ptx in kernels)} use tensor cores"
    )


def _cpu_seconds():
    """Of this process and its helpers: about what one idle core would take."""
    return sum(os.times()[:4])


def large_product(kind, precision=None):
    """Return the PTX of a 4096-cubed product."""
    matrix = f"{kind}[4096, 4096]"
    graph = f"g ({matrix} a, {matrix} b) => ({matrix} y) {{ y = MatMul(a, b) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    artifact = build(model, Options("cuda", "sm_80", precision=precision)).artifact
    [ptx] = DeviceCode.read(artifact.device, artifact.objects[1:]).images[PTX]
    return ptx


def disassembler():
    from cuda.pathfinder import find_nvidia_binary_utility

    return find_nvidia_binary_utility("nvdisasm")


def inner_loop(cubin):
    """Count by name the instructions of the shortest loop that has a barrier and copies slabs."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        listing = subprocess.check_output([disassembler(), "--print-code", path], text=True)
    names, labels, loops = [], {}, []
    for label, name, target in _INSTRUCTION.findall(listing):
        if label:
            labels[label] = len(names)
            continue
        names.append(name)
        if name == "BRA" and target in labels:
            loops.append(Counter(names[labels[target] :]))
    return min((x for x in loops if x["LDGSTS"] and x["BAR"]), key=Counter.total)


def products():
    if not disassembler():
        raise SystemExit("this needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    shown = "HMMA", "FFMA", "BAR", "LDGSTS", "LDSM", "LDS", "LDG"
    for name, arguments in PRODUCTS.items():
        ptx = large_product(*arguments)
        for capability in CAPABILITIES:
            cubin, report = assemble(ptx, capability)
            loop, registers = inner_loop(cubin), re.search(r"\d+ registers", report)[0]
            counts = ", ".join(f"{loop[x]} {x}" for x in shown)
            spills = "spills" if _spills(report) else "no spills"
            print(f"{name:8} sm_{capability}: {loop.total()} with {counts}; {registers}, {spills}")


def _spills(report):
    return bool(re.search(r"[1-9]\d* bytes spill", report))


def launches(path):
    model, run, grids = onnxc.compile(path, "cuda-emulator"), Emulator._run, []

    def counted(emulator, launch):
        grids.append(launch.blocks)
        run(emulator, launch)

    with patch.object(Emulator, "_run", counted):
        model.run(None, dict(np.load(path.with_name("inputs_0.npz"))))
    return (
        f"{len(grids)} launches; the median has {np.median(grids):.0f} blocks,"
        f" and {sum(n >= 0.7 * _MULTIPROCESSORS for n in grids)} would occupy 70% of an H100"
    )


def emulated(path):
    model = onnxc.compile(path, "cuda-emulator")
    reference, results = open_onnxruntime(str(path), 1, optimize=False), []
    for inputs in sorted(path.parent.glob("inputs_*.npz")):
        feed, start = dict(np.load(inputs)), time.process_time()
        outputs = model.run(None, feed)
        seconds = time.process_time() - start
        error = np.max([_error(*pair) for pair in zip(outputs, reference(feed), strict=True)])
        results.append(f"error {error:.1e} in {seconds:.1f} s of CPU")
    return "; ".join(results)


def _error(actual, expected):
    """Relative, in the 2-norm."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    wide = expected.astype(np.float64)
    return np.linalg.norm(actual - wide) / max(np.linalg.norm(wide), 1e-30)


def main():
    actions = {"compile": compiled, "launches": launches, "emulate": emulated}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=[*actions, "products"])
    parser.add_argument("folders", nargs="*", type=Path, help="as `make models` writes them")
    arguments = parser.parse_args()
    if (arguments.action == "products") == bool(arguments.folders):
        parser.error("give at least one folder, or none for `products`")
    if arguments.action == "products":
        products()
    for folder in arguments.folders:
        print(f"{folder.name:22}{actions[arguments.action](folder / 'model.onnx')}", flush=True)


if __name__ == "__main__":
    main()
