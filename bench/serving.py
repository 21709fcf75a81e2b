"""Time what matters in a server, for folders that `bench/models` built.

python bench/serving.py start FOLDER...   # a session in a new process, beside ONNX Runtime's
python bench/serving.py crowded FOLDER... # 1 and 2 threads, while other processes fill all cores
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import onnxc

ROUNDS = 5
SECONDS_PER_ROUND = 0.4
SESSION = """
import importlib, sys, time
start = time.perf_counter()
session = importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2] + "/model.onnx")
ready = time.perf_counter()
import numpy
session.run(None, dict(numpy.load(sys.argv[2] + "/inputs_0.npz")))
print(ready - start, time.perf_counter() - start)
"""


def start(folder: Path) -> str:
    def once(engine: str) -> list[float]:
        printed = subprocess.check_output([sys.executable, "-c", SESSION, engine, folder])
        return list(map(float, printed.split()))

    engines = "onnxc", "onnxruntime"
    _, *rounds = (list(map(once, engines)) for _ in range(1 + ROUNDS))  # the first may compile
    return "; ".join(
        f"{engine} is ready in {ready:.2f} s and answers by {answered:.2f} s"
        for engine, (ready, answered) in zip(engines, np.median(rounds, axis=0))
    )


def crowded(folder: Path) -> str:
    feed = dict(np.load(folder / "inputs_1.npz"))
    options = onnxc.SessionOptions()
    sessions = []
    for options.intra_op_num_threads in 1, 2:
        sessions.append(onnxc.InferenceSession(folder / "model.onnx", options))

    def mean_seconds(session: onnxc.InferenceSession) -> float:
        began, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SECONDS_PER_ROUND:
            session.run(None, feed)
            calls += 1
        return elapsed / calls

    busy = [sys.executable, "-c", "while True: pass"]
    rivals = [subprocess.Popen(busy) for _ in os.sched_getaffinity(0)]
    try:
        _, *rounds = (list(map(mean_seconds, sessions)) for _ in range(1 + ROUNDS))
    finally:
        for rival in rivals:
            rival.kill()
    one, two = map(statistics.median, zip(*rounds))
    return f"1 thread {one * 1e3:.3g} ms, 2 threads {two * 1e3:.3g} ms: {two / one:.2f} times"


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if len(sys.argv) < 3 or sys.argv[1] not in ("start", "crowded"):
        sys.exit(__doc__)
    measure = start if sys.argv[1] == "start" else crowded
    for folder in map(Path, sys.argv[2:]):
        print(f"{folder.name}: {measure(folder)}", flush=True)
