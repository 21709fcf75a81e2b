"""What the sections share: the models, and one artifact of each."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from large_model import peak_of
from suite.results import Figures, Results

Items = dict[str, Callable[[], Figures]]


@dataclass(frozen=True)
class Workbench:
    models: Path
    generators: Path
    results: Results

    @property
    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self.models.glob("*/model.onnx"))

    def artifact(self, name: str) -> Path:
        """Whichever section first needs a model compiles it, and that compile is the timed one."""
        if not (path := self._artifacts / f"{name}.onnxc").exists():
            self.results.record("compile", name, self.compile(name))
        return path

    def compile(self, name: str) -> Figures:
        """Run the command line with an empty cache."""
        for other in self._artifacts.parent.glob("*.artifacts"):  # they take gigabytes
            if other != self._artifacts:
                shutil.rmtree(other)
        self._artifacts.mkdir(exist_ok=True)
        source, target = self.models / name / "model.onnx", self._artifacts / f"{name}.onnxc"
        with TemporaryDirectory() as cache:
            python = ["env", f"ONNXC_CACHE_DIR={cache}", sys.executable, "-P"]
            start = time.perf_counter()
            peak = peak_of([*python, "-m", "onnxc", "compile", source, "-o", target])
            seconds = time.perf_counter() - start
        os.sync()  # or the disk would be busy during the next measurement
        return {"seconds": seconds, "peak_bytes": peak, "artifact_bytes": target.stat().st_size}

    @property
    def _artifacts(self) -> Path:
        return self.results.path.with_suffix(".artifacts")
