"""The jobs of `gpu_check.py`: python -m gpu.jobs RESULT.json {gpu,rehearsal} JOB ARGUMENT..."""

import json
import platform
import statistics
import sys
import time
from contextlib import contextmanager, nullcontext
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

import onnxc

from gpu.networks import KERNELS, NETWORKS

MODELS = KERNELS | NETWORKS
ARCH = "sm_80,sm_90"
_PACKAGES = "numpy onnx onnxruntime torch numba llvmlite cuda-bindings cuda-pathfinder"
_TOLERANCES = {"float32": 2e-4, "tf32": 5e-3, "float16": 2e-2}
_WARM_UP_CALLS = 4  # the last ones replay a graph
_SECONDS = 1


class Jobs:
    """In a rehearsal, the driver is a mock that runs the kernels on the emulator."""

    def __init__(self, is_rehearsal):
        self._is_rehearsal = is_rehearsal

    def packages(self):
        def found(name):
            try:
                return version(name)
            except PackageNotFoundError:
                return "missing"

        host = {"host": platform.platform(), "python": platform.python_version()}
        return host | {name: found(name) for name in _PACKAGES.split()}

    def compiler(self):
        from onnxc.targets.cuda.lowering.toolkit import toolkit_version

        _compiled(MODELS["product-float16"](is_small=True), ARCH)
        nvvm, nvjitlink, _ = toolkit_version()
        return {"nvvm": "{}.{}".format(*nvvm), "nvjitlink": "{}.{}".format(*nvjitlink)}

    def gpu(self):
        from onnxc.runtime.cuda.driver import Driver

        with self._driver("product-float16"):
            driver = Driver()
            return {
                "name": driver.cuDeviceGetName(256, driver.device).partition(b"\0")[0].decode(),
                "arch": f"sm_{driver.capability()}",
                "cuda": driver.cuDriverGetVersion(),
            }

    def build(self, folder, *names):
        """Save small models' artifacts, with their inputs and ONNX Runtime's outputs."""
        from onnxc.tools.engines import open_onnxruntime

        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in names or MODELS:
            network, path = MODELS[name](is_small=True), Path(folder, f"{name}.onnxc")
            _compiled(network, ARCH).save(path)
            [expected] = open_onnxruntime(network.as_onnx().SerializeToString(), 1)(network.feed)
            np.savez(path.with_suffix(".npz"), expected=expected, **network.feed)
        return {"artifacts": len(names or MODELS)}

    def verify(self, folder, *names):
        """This needs only the runtime."""
        errors = {}
        for name in names:
            path = Path(folder, f"{name}.onnxc")
            with np.load(path.with_suffix(".npz")) as saved, self._driver(name, path):
                feed = dict(saved)
                expected, model = feed.pop("expected"), onnxc.load(path)
                outputs = [model.run(None, feed)[0] for _ in range(_WARM_UP_CALLS)]
                del model
            errors[name] = _error(outputs, expected)
        wrong = [name for name in names if not errors[name] <= _tolerance(name)]
        problem = {"problem": f"wrong results from {', '.join(wrong)}"} if wrong else {}
        return problem | {"error": float(np.max(list(errors.values())))}

    def time(self, name):
        """Both engines take their inputs on the device, and each call is waited for."""
        import torch

        network = MODELS[name](is_small=self._is_rehearsal)
        device = torch.device("cpu" if self._is_rehearsal else "cuda")
        wait = torch.get_device_module(device).synchronize
        feed = {key: torch.from_numpy(x).to(device) for key, x in network.feed.items()}
        eager = network.as_torch(device)
        expected = eager(feed).cpu().numpy()
        with self._driver(name):
            model = _compiled(network, ARCH if self._is_rehearsal else None)
            outputs = [
                torch.from_dlpack(model(**feed)).cpu().numpy() for _ in range(_WARM_UP_CALLS)
            ]
            if not (error := _error(outputs, expected)) <= _tolerance(name):
                return {"problem": "the results differ from PyTorch's", "error": error}
            seconds = 0 if self._is_rehearsal else _SECONDS
            times = {"onnxc_us": _median(lambda: model(**feed), wait, seconds)}
            times["torch_us"] = _median(lambda: eager(feed), wait, seconds)
            model = None  # it must go before a mock does
        return {"error": error} | ({} if self._is_rehearsal else times)

    def _driver(self, name, path=None):
        return _mocked(MODELS[name](is_small=True), path) if self._is_rehearsal else nullcontext()


def _compiled(network, arch, target="cuda"):
    return onnxc.compile(network.as_onnx(), target, arch=arch, precision=network.precision)


@contextmanager
def _mocked(network, path):
    from onnxc.driver.options import Options
    from onnxc.driver.pipeline import build
    from onnxc.runtime.artifact import read_artifact

    from support.mock_driver import MockDriver

    def artifact(target):
        return build(network.as_onnx(), Options(target, ARCH, precision=network.precision)).artifact

    with MockDriver(read_artifact(path) if path else artifact("cuda"), artifact("cuda-emulator")):
        yield


def _tolerance(name):
    return next(x for kind, x in _TOLERANCES.items() if kind in name)


def _error(outputs, expected):
    """The worst of some calls, relative and in the 2-norm."""
    wide = expected.astype(np.float64)
    return float(np.max([np.linalg.norm(y - wide) for y in outputs]) / np.linalg.norm(wide))


def _median(call, wait, seconds):
    """Return microseconds."""
    times = []
    while len(times) <= _WARM_UP_CALLS or sum(times[_WARM_UP_CALLS:]) < seconds:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP_CALLS:]) * 1e6


if __name__ == "__main__":
    result, mode, job, *arguments = sys.argv[1:]
    Path(result).write_text(json.dumps(getattr(Jobs(mode == "rehearsal"), job)(*arguments)))
