"""The results of one version of onnxc on one machine, saved as they come."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxc.codegen.cache import compiler_digest, digest
from onnxc.runtime.native import system
from onnxc.targets.cpu.arch import find_arch

Figures = dict[str, Any]

_CPU_FIELDS = "model name", "cpu family", "model", "CPU implementer", "CPU part"


def circumstances() -> dict[str, Any]:
    """Return all that a figure depends on, beside the way it is measured."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    return {
        "code": compiler_digest(),
        "cpu": {name: cpu[name] for name in _CPU_FIELDS if name in cpu},
        "arch": find_arch(None).name,
        "cores": system.default_threads(),
        "python": platform.python_version(),
        **{peer: version(peer) for peer in ("onnxruntime", "openvino")},
    }


class Results:
    """Maps a section to its items' figures. A section whose method has changed starts anew."""

    def __init__(self, folder: Path, methods: Mapping[str, str]) -> None:
        facts = circumstances()
        self.path = folder / f"{digest(facts)[:16]}.json"
        saved = json.loads(self.path.read_text()) if self.path.exists() else {"methods": {}}
        sections = {
            name: saved["sections"][name] if saved["methods"].get(name) == method else {}
            for name, method in methods.items()
        }
        self.contents = {"circumstances": facts, "methods": dict(methods), "sections": sections}
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, section: str) -> dict[str, Figures]:
        return self.contents["sections"][section]

    def record(self, section: str, item: str, figures: Figures) -> None:
        self[section][item] = json.loads(json.dumps(figures))  # as a later run will read them
        system.replace_file(self.path, [json.dumps(self.contents, indent=1).encode()])
