"""Write results into the docs, between `<!-- bench: NAME -->` and `<!-- end -->`.

NAME is `machine`, or a function of `tables.py`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from suite import chart, tables

PAGES = "README.md", "docs/performance.md"
NOT_MEASURED = "*This has not been measured yet. `make bench` writes it here.*"

_BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write(root: Path, results: Mapping[str, Any]) -> None:
    """Every block is replaced, so that no figure is left from other results."""
    sections = defaultdict(dict, results["sections"])

    def filled(block: re.Match[str]) -> str:
        opening, name, closing = block.groups()
        text = _machine(results) if name == "machine" else getattr(tables, name)(sections)
        return f"{opening}\n{text or NOT_MEASURED}\n\n{closing}"

    for page in (root / name for name in PAGES):
        page.write_text(_BLOCK.sub(filled, page.read_text("utf-8")), "utf-8")
    (picture := root / "docs" / "speed.svg").unlink(missing_ok=True)
    if sections["models"]:
        chart.draw(sections["models"], picture)


def _machine(results: Mapping[str, Any]) -> str:
    if not any(results["sections"].values()):
        return "*No figures have been measured for this version yet. `make bench` writes them.*"
    facts = results["circumstances"]
    cpu = dict(facts["cpu"])
    name = cpu.pop("model name", "CPU")
    details = ", ".join(f"{key.removeprefix('cpu ')} {value}" for key, value in cpu.items())
    return (
        f"Measured on {facts['cores']} cores of one {name} ({details}; `{facts['arch']}`), with"
        f" Linux, Python {facts['python']},\nONNX Runtime {facts['onnxruntime']} and OpenVINO"
        f" {facts['openvino']}."
    )
