"""Each section has `items`, which gives a function for each thing that it can measure.

A function returns figures for JSON. A "fault" among them is a result that is out of bounds.
"""

from pathlib import Path

from onnxc.codegen.cache import digest

from suite.sections import callers, compiling, cores, generation, models, precision, sweep

SECTIONS = {
    "compile": compiling,
    "models": models,
    "sweep": sweep,
    "precision": precision,
    "cores": cores,
    "callers": callers,
    "generation": generation,
}


def method_of(name: str) -> str:
    """Return a hash of a section's source, and of the files in bench/ that it `USES`."""
    section, bench = SECTIONS[name], Path(__file__).parents[2]
    used = sorted(path for pattern in section.USES for path in bench.glob(pattern))
    return digest(*(path.read_text("utf-8") for path in (Path(section.__file__), *used)))
