"""The tokens a second of each generator that is there, and the gain from a batch."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import onnxc
from onnxc.tools.generating import rates

from suite.results import Figures
from suite.sections.cores import GENERATOR
from suite.workbench import Items, Workbench

USES = ("generation*.py",)
THREADS, SECONDS = 2, 3
SCRIPT = Path(__file__).parents[2] / "generation.py"


def items(bench: Workbench) -> Items:
    folders = (x for x in sorted(bench.generators.glob("*")) if any(x.rglob("*.onnx")))
    found = {folder.name: partial(_rates, folder) for folder in folders}
    if GENERATOR in found:
        found[f"{GENERATOR}, batch"] = partial(_printed, "batch", bench.generators / GENERATOR)
    return found


def _rates(folder: Path) -> Figures:
    return {"rates": rates(onnxc.Generator(folder, threads=THREADS), SECONDS)}


def _printed(command: str, folder: Path) -> Figures:
    """The script also fails if it misses an aim, and that figure is still wanted."""
    process = subprocess.run([sys.executable, SCRIPT, command, folder], stdout=subprocess.PIPE)
    if not process.stdout:
        process.check_returncode()
    return {"command": command, "printed": process.stdout.decode().strip()}
