"""Open a model in onnxc or in another engine. Each is imported only when it is asked for."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

Run = Callable[[Mapping[str, Any]], Sequence[Any]]

ON_GPU = "onnxruntime-cuda"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", ON_GPU: "ONNX Runtime (CUDA)"}


def installed_peers() -> list[str]:
    """Neither onnxc under another's name nor its stand-in, which has no origin, is a peer."""
    specs = {name: find_spec(name) for name in PEERS if name != ON_GPU}
    return [name for name, spec in specs.items() if spec and spec.name == name and spec.origin]


def open_onnxc(path: str, threads: int, *, gpu: int = 0) -> Run:
    model = import_module("onnxc").load(path, threads, device=gpu)
    return lambda feed: model.run(None, feed)


def open_onnxruntime(
    path: str, threads: int, *, optimize: bool = True, device: str = "CPU", gpu: int = 0
) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = import_module("onnxruntime")
    onnxruntime = getattr(module, "_replaced", module)  # which `replace_onnxruntime` keeps
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Left to itself, the CUDA provider rounds float32 to TensorFloat-32, or runs on the CPU.
    settings = {"use_tf32": 0, "device_id": gpu} if device == "CUDA" else {}
    provider = f"{device}ExecutionProvider"
    session = onnxruntime.InferenceSession(path, options, [(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError(f"it has no working {provider}")
    return lambda feed: session.run(None, feed)


def open_openvino(path: str, threads: int) -> Run:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Left to itself, it computes in bfloat16 or int8 where the CPU can.
        "EXECUTION_MODE_HINT": "ACCURACY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    compiled = import_module("openvino").Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


OPENERS: dict[str, Callable[..., Run]] = {
    "onnxc": open_onnxc,
    "onnxruntime": open_onnxruntime,
    ON_GPU: partial(open_onnxruntime, device="CUDA"),
    "openvino": open_openvino,
}
