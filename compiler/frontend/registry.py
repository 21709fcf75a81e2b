"""The table of operator definitions."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any, TypeVar

from onnxc.errors import UnsupportedError
from onnxc.frontend.custom import trace_custom
from onnxc.frontend.files.protos import default_attributes, find_schema
from onnxc.ir.dtypes import FLOAT32, is_float
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor
from onnxc.runtime.python_steps.custom import find_custom_op

Function = TypeVar("Function", bound=Callable[..., Any])

OWN_DOMAIN = "onnxc"  # of the operators that only the compiler itself puts in a model
# The domains of operators on layouts that ONNX Runtime chose for the machine that it ran on.
_MACHINE_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    since: int
    widen: bool
    handles: bool
    limits: str = ""

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def __call__(self, operands: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        """Trace the definition. An absent input or attribute with no default is None."""
        required = [p for p in self.parameters if p.default is p.empty]
        missing = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in required) - len(operands)
        keywords = {p.name: None for p in required if p.kind is p.KEYWORD_ONLY} | {
            p.name: attributes[p.name]
            for p in self.parameters
            if p.kind is p.KEYWORD_ONLY and p.name in attributes
        }
        narrow = operands[0].dtype if self.widen and is_float(operands[0].dtype) else None
        if narrow is not None:
            operands = [x.widened() if isinstance(x, Tensor) else x for x in operands]
        results = self.function(*operands, *[None] * missing, **keywords)
        results = list(results) if isinstance(results, tuple | list) else [results]
        if narrow is not None and results[0].dtype == FLOAT32:
            results[0] = results[0].cast(narrow)
        return results


_definitions: dict[tuple[str, str], list[Definition]] = {}


def operator(
    *op_types: str,
    since: int = 1,
    domain: str = "",
    widen: bool = False,
    handles: bool = False,
    limits: str = "",
) -> Callable[[Function], Function]:
    """Define operators from opset `since` until their next definition.

    The function takes the node's inputs by position and its attributes by keyword, with defaults
    from the schema. It may also ask for `output_count`, `opset`, and all the `attributes` that the
    node gives. With `widen`, narrow floats arrive as float32, and the first result goes back to the
    first input's type. Strings, sequences and the like arrive as `Handles` where the schema allows
    them. With `handles` they always do, and the definition checks them and marks its results.
    `limits` is for `docs/operators.md`.
    """

    def register(function: Function) -> Function:
        for op_type in op_types:
            _definitions.setdefault((domain, op_type), []).append(
                Definition(function, since, widen, handles, limits)
            )
        return function

    return register


@cache
def definitions() -> dict[tuple[str, str], list[Definition]]:
    package = import_module("onnxc.frontend.ops")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return _definitions


def find_definition(domain: str, op_type: str, opset: int) -> Definition | None:
    candidates = (d for d in definitions().get((domain, op_type), []) if d.since <= opset)
    definition = max(candidates, key=lambda definition: definition.since, default=None)
    custom = find_custom_op(domain, op_type)
    if custom and not definition and not find_schema(domain, op_type, opset):
        return Definition(partial(trace_custom, custom, domain, op_type), 1, False, True)
    if domain in _MACHINE_DOMAINS:
        return Definition(partial(_refuse_machine_layout, domain), 1, False, True)
    return definition


def _refuse_machine_layout(domain: str, *_: Tensor | None) -> None:
    raise UnsupportedError(
        f"ONNX Runtime optimized this file for one machine: its {current().origin} is in the domain"
        f" {domain}. Use the original model."
    )


def call(
    op_type: str, opset: int, /, *operands: Tensor | None, domain: str = "", **attributes: Any
) -> list[Tensor]:
    """Trace one operator as part of another's definition."""
    definition = find_definition(domain, op_type, opset)
    if definition is None:
        raise ValueError(f"opset {opset} has no {op_type}")
    defaults = default_attributes(domain, op_type, opset) | {"output_count": 1, "opset": opset}
    return definition(operands, defaults | attributes | {"attributes": attributes})
