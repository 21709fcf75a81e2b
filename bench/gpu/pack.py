"""Pack a folder in which `bench/gpu_check.py` runs on an x86-64 Linux machine with no network.

That machine needs NumPy, onnx, ONNX Runtime, PyTorch, cuda-bindings and a CUDA toolkit. The folder
has the source, the tests, prebuilt artifacts, and every other package in a version that we know.
"""

import argparse
import hashlib
import io
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu.jobs import Jobs
from gpu_check import ARTIFACTS, ROOT, SOURCES, copy_folder

_MOST_BYTES = 50 << 20
# The machine has the first three, and only the page of `onnxc debug` needs the last.
_LEFT_OUT = "numpy", "onnx", "ml_dtypes", "fast-sugiyama"
_FOR_TESTS = "cuda-pathfinder>=1.10", "pytest", "pytest-xdist"
_PLATFORMS = "manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 29))
_MARK = "packed-by-gpu-pack"
_FILTERS = {"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2}
_PART_BYTES = 24 << 20


def archive(folder, path):
    """Write a .tar.xz, on all cores. As a wheel, llvmlite alone would be over the limit."""

    def needed(member):
        name = member.name.removeprefix("./")
        return None if name.startswith((*_LEFT_OUT, "bin")) or name.endswith("/tests") else member

    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as tar:
        tar.add(folder, ".", filter=needed)
    whole.seek(0)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = iter(partial(whole.read, _PART_BYTES), b"")
        streams = b"".join(pool.map(partial(lzma.compress, filters=_FILTERS), parts))
    path.with_suffix(".part").write_bytes(streams)
    path.with_suffix(".part").replace(path)


def pack_packages(folder, python):
    """This takes minutes, so an archive of the same requirements is kept."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [*(x for x in ours if not x.startswith(_LEFT_OUT)), *_FOR_TESTS]
    digest = hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]
    path = folder / f"packages-{python}-{digest}.tar.xz"
    if path.exists():
        return
    for old in folder.glob("packages-*"):
        old.unlink()
    with tempfile.TemporaryDirectory() as site:
        options = ["--quiet", "--no-compile", "--only-binary=:all:", "--python-version", python]
        options += [f"--platform={name}" for name in _PLATFORMS]
        pip = sys.executable, "-m", "pip", "install", "--target", site
        subprocess.run([*pip, *options, *wanted], check=True)
        subprocess.run(["strip", Path(site, "llvmlite/binding/libllvmlite.so")], check=True)
        archive(site, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/gpu-check"))
    parser.add_argument("--python", default="3.12", help="the version that the machine has")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARK).exists():
        return f"{folder} has other files in it: name a new folder"
    (folder / _MARK).touch()
    pack_packages(folder, options.python)
    for name in *SOURCES, "tests", "bench":
        shutil.rmtree(folder / name, ignore_errors=True)
        copy_folder(ROOT / name, folder / name)
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, folder)
    with tempfile.TemporaryDirectory() as artifacts:
        Jobs(is_rehearsal=False).build(artifacts)
        archive(artifacts, folder / ARTIFACTS)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} has {size / 2**20:.1f} MiB. Beside the GPU, run: python bench/gpu_check.py")
    return f"That is over {_MOST_BYTES >> 20} MiB." if size > _MOST_BYTES else 0


if __name__ == "__main__":
    raise SystemExit(main())
