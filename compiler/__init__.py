"""onnxc compiles ONNX models to machine code.

Names are imported on first use, so that loading an artifact never imports the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxc.errors import ArtifactError, Error, InputError, ModelError, TargetError, UnsupportedError

if TYPE_CHECKING:
    from onnxc import backend
    from onnxc.pipeline import compile
    from onnxc.runtime.custom import custom_op
    from onnxc.runtime.model import Model, load
    from onnxc.tools.verification.verdict import verify

__version__ = "0.1.0"
__all__ = [
    "ArtifactError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "TargetError",
    "UnsupportedError",
    "backend",
    "compile",
    "custom_op",
    "load",
    "verify",
]

_HOMES = {
    "Model": "onnxc.runtime.model",
    "compile": "onnxc.pipeline",
    "custom_op": "onnxc.runtime.custom",
    "load": "onnxc.runtime.model",
    "verify": "onnxc.tools.verification.verdict",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_module("onnxc.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
