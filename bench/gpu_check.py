"""Check onnxc on a GPU, and time it beside PyTorch. It installs nothing, and needs no network.

Each step ends within eight minutes. Each of its jobs is a process of its own, so one that crashes
takes no other with it, and `results.json` is written again after every job.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from gpu.networks import KERNELS, NETWORKS

ROOT = Path(__file__).resolve().parent.parent
SOURCES = {"compiler": "", "passes": "passes", "codegen": "codegen", "targets": "targets"}
TESTS = "tests/targets/cuda", "tests/runtime/cuda", "tests/cli/test_cuda.py"
ARTIFACTS = "artifacts.tar.xz"
STEPS = "probe", "artifacts", "sanitizer", "tests", "kernels", "networks"
_SECONDS = 470
_SANITIZERS = "memcheck", "racecheck", "synccheck"


def copy_folder(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))


def prepare(scratch):
    """Make `onnxc` importable, with any packages that were packed. Return the jobs' environment."""
    site, version = scratch / "site", "{}.{}".format(*sys.version_info)
    for folder, place in SOURCES.items():
        copy_folder(ROOT / folder, site / "onnxc" / place)
    for path in ROOT.glob(f"packages-{version}-*.tar.xz"):
        shutil.unpack_archive(path, site, filter="data")
    if (ROOT / ARTIFACTS).exists():
        shutil.unpack_archive(ROOT / ARTIFACTS, scratch / "artifacts", filter="data")
    paths = [site, ROOT / "bench", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "ONNXC_CACHE_DIR": str(scratch / "cache"),
    }
    # A toolkit keeps libnvvm where the system's loader does not look.
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    if not {"CUDA_HOME", "CUDA_PATH"} & environment.keys() and toolkit.is_dir():
        environment["CUDA_HOME"] = str(toolkit)
    return environment


class Check:
    """Each step yields the names of its jobs, with their results."""

    def __init__(self, options, scratch):
        self._options, self._scratch = options, scratch
        self._environment = prepare(scratch)
        self._artifacts = scratch / "artifacts"

    def run(self, step):
        """Return whether no job had a problem."""
        out, outcomes = self._options.out, {}
        self._deadline, self._log = time.monotonic() + _SECONDS, out / f"{step}.log"
        self._log.write_text("")
        path = out / "results.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        key = f"{step} (rehearsal)" if self._options.rehearse else step
        for name, outcome in getattr(self, step)():
            outcomes[name] = outcome
            path.with_suffix(".new").write_text(json.dumps(results | {key: outcomes}, indent=2))
            path.with_suffix(".new").replace(path)
            print(f"{step:10}{name:22}{_described(outcome)}", flush=True)
        return not any("problem" in outcome for outcome in outcomes.values())

    def probe(self):
        yield "packages", self._job("packages")
        yield "compiler", self._job("compiler")
        yield "gpu", self._job("gpu")

    def artifacts(self):
        yield from self._built()
        for name in KERNELS | NETWORKS:
            yield name, self._job("verify", self._artifacts, name)

    def sanitizer(self):
        folders = [*os.get_exec_path(), Path(self._environment.get("CUDA_HOME", ""), "bin")]
        if not (
            program := shutil.which("compute-sanitizer", path=os.pathsep.join(map(str, folders)))
        ):
            yield "all", {"skipped": "there is no compute-sanitizer"}
            return
        yield from self._built()
        for tool in _SANITIZERS:
            # cuda-bindings asks the driver for functions that it may lack, which is no error.
            under = program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
            yield tool, self._job("verify", self._artifacts, *KERNELS, *NETWORKS, under=under)

    def tests(self):
        in_parallel = ["-n", "auto", "--maxprocesses", "8"] if self._has_xdist() else []
        options = "-v", "-p", "no:cacheprovider", "-k", self._options.tests, *in_parallel
        problem = self._process(sys.executable, "-m", "pytest", *options, *TESTS)
        yield "pytest", {"problem": problem} if problem else {"summary": self._last_line()}

    def kernels(self):
        yield from ((name, self._job("time", name)) for name in KERNELS)

    def networks(self):
        yield from ((name, self._job("time", name)) for name in NETWORKS)

    def _has_xdist(self):
        return bool(find_spec("xdist")) or (self._scratch / "site/xdist").exists()

    def _built(self):
        """A checkout has no artifacts, as a packed folder has."""
        if not self._artifacts.exists():
            yield "build", self._job("build", self._artifacts)

    def _job(self, *arguments, under=()):
        path = self._scratch / "result.json"
        path.unlink(missing_ok=True)
        mode = "rehearsal" if self._options.rehearse else "gpu"
        command = sys.executable, "-m", "gpu.jobs", path, mode, *arguments
        problem = self._process(*under, *command)
        result = json.loads(path.read_text()) if path.exists() else {}
        return {"problem": problem} | result if problem else result

    def _process(self, *command):
        """Run a command into the log, and return what went wrong, if anything did."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return "the step had no time left"
        with self._log.open("a") as log:
            print("$", *command, file=log, flush=True)
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, start_new_session=True, **streams
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "the step's time ran out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return status and f"status {status}: {self._last_line()}"

    def _last_line(self):
        return self._log.read_text(errors="replace").strip().splitlines()[-1].strip("= ")[:300]


def _described(outcome):
    texts = {key: f"{x:.4g}" if isinstance(x, float) else x for key, x in outcome.items()}
    return ", ".join(f"{key}: {text}" for key, text in texts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)}; by default, all")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for the results")
    parser.add_argument("--tests", default="", help="which tests to run, as for pytest's -k")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use the mock driver and small sizes, and time nothing",
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()!r}: choose from {', '.join(STEPS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.rehearse:
        print("This is a rehearsal against a mock driver. Nothing runs on a GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        failed = [step for step in options.steps or STEPS if not check.run(step)]
    print(f"The results and the logs are in {options.out}.")
    return f"These steps had problems: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
