"""Compile a generated model with many gigabytes of external weights, and weigh the compiler.

python bench/large_model.py 6                     # gigabytes of float32 weights
python bench/large_model.py 6 --precision int8

It fails if the compiler's processes together take more than `--memory`, apart from mapped files,
or if the artifact's answers are wrong. It needs Linux, and disk space for twice the weights.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import onnxc

WIDTH, HIDDEN = 2048, 4096
TABLE_SHARE = 0.25  # of the weights, so that one tensor alone can be over the limit
ROWS_AT_ONCE = 1024
TOLERANCES = {None: 1e-4, "bfloat16": 0.03, "int8": 0.06, "int4": 0.3}
TOKENS = np.array([0, 17, -1])


class Generated:
    """A language model without attention: a table, residual blocks, and the table transposed."""

    def __init__(self, folder: Path, size: float) -> None:
        self.path, self._data = folder / "model.onnx", folder / "model.data"
        self._tensors: dict[str, tuple[int, tuple[int, int]]] = {}
        self._blocks = max(round(size * (1 - TABLE_SHARE) / (2 * 4 * WIDTH * HIDDEN)), 1)
        self._add("table", max(int(size * TABLE_SHARE) // (4 * WIDTH), 100), WIDTH, 1)
        nodes = [helper.make_node("Gather", ["table", "tokens"], ["x0"])]
        for n in range(self._blocks):
            self._add(f"up{n}", WIDTH, HIDDEN, WIDTH**-0.5)
            self._add(f"down{n}", WIDTH, HIDDEN, (HIDDEN * self._blocks) ** -0.5)
            nodes += [
                helper.make_node("MatMul", [f"x{n}", f"up{n}"], [f"wide{n}"]),
                helper.make_node("Relu", [f"wide{n}"], [f"active{n}"]),
                helper.make_node(
                    "Gemm", [f"active{n}", f"down{n}", f"x{n}"], [f"x{n + 1}"], transB=1
                ),
            ]
        nodes += [
            helper.make_node("Transpose", ["table"], ["projection"]),
            helper.make_node("MatMul", [f"x{self._blocks}", "projection"], ["logits"]),
        ]
        inputs = [helper.make_tensor_value_info("tokens", TensorProto.INT64, ["n"])]
        outputs = [helper.make_empty_tensor_value_info("logits")]
        graph = helper.make_graph(nodes, "large", inputs, outputs, map(self._proto, self._tensors))
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), self.path)

    def _add(self, name: str, rows: int, columns: int, deviation: float) -> None:
        random = np.random.default_rng(len(self._tensors))
        with self._data.open("ab") as file:
            self._tensors[name] = file.tell(), (rows, columns)
            for start in range(0, rows, ROWS_AT_ONCE):
                shape = min(ROWS_AT_ONCE, rows - start), columns
                file.write((random.random(shape, np.float32) - 0.5) * (deviation * 12**0.5))

    def _proto(self, name: str) -> TensorProto:
        offset, shape = self._tensors[name]
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=self._data.name)
        tensor.external_data.add(key="offset", value=str(offset))
        return tensor

    def _weight(self, name: str) -> np.ndarray:
        return np.memmap(self._data, np.float32, "r", *self._tensors[name])

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Run the model with NumPy."""
        x = self._weight("table")[tokens]
        for n in range(self._blocks):
            x = x + np.maximum(x @ self._weight(f"up{n}"), 0) @ self._weight(f"down{n}").T
        return x @ self._weight("table").T


def unmapped_bytes(pid: int) -> int:
    """Return the memory of a process and its descendants, apart from mapped files."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return 0
    own = 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return own + sum(unmapped_bytes(int(child)) for child in " ".join(children).split())


def peak_of(command: list[str | Path]) -> int:
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, unmapped_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gigabytes", type=float)
    parser.add_argument("--precision", choices=list(filter(None, TOLERANCES)))
    parser.add_argument("--memory", type=float, default=1, help="the limit, in gigabytes")
    parser.add_argument("--folder", help="where to put the files for a while")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        model, artifact = (
            Generated(Path(folder), arguments.gigabytes * 1e9),
            Path(folder, "m.onnxc"),
        )
        flags = ["--precision", arguments.precision] if arguments.precision else []
        start = time.perf_counter()
        peak = peak_of(
            [sys.executable, "-m", "onnxc", "compile", model.path, "-o", artifact, *flags]
        )
        seconds, size = time.perf_counter() - start, artifact.stat().st_size
        actual, expected = onnxc.load(artifact, mmap=True)(TOKENS), model.logits(TOKENS)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(
        f"compiled in {seconds:.1f} s and {peak / 1e6:,.0f} MB, to {size / 1e6:,.0f} MB;"
        f" relative error {error:.1e}"
    )
    return int(peak > arguments.memory * 1e9 or not error <= TOLERANCES[arguments.precision])


if __name__ == "__main__":
    raise SystemExit(main())
