"""Schedule each kind of node once. A deep model repeats a few, with other values and symbols."""

from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from onnxc.codegen.kernels.kernel import Kernel, Schedule
from onnxc.ir.expr import Apply, Expr, Load, Lookup, Rewriter, SizeValue
from onnxc.ir.graph import Graph, Node
from onnxc.ir.symbolic.dims import Call, Dim, Index, Symbol
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Origin, Value


class _Form:
    """A node's structure, apart from its `names`: the values, symbols and origins that it uses.

    `parts` lists each distinct part once, in terms of the numbers of earlier ones.
    """

    def __init__(self, node: Node, overwrites: Mapping[Value, Value]) -> None:
        self.names: list[Value | Symbol | Origin] = []
        self.parts: list[Hashable] = []
        self._numbers: dict[object, int] = {}
        self.parts.append(self._of((node, *overwrites.items())))

    def _of(self, part: object) -> Hashable:
        if isinstance(part, tuple):
            return tuple(map(self._of, part))
        if not isinstance(part, Dim | Atom | Expr | Value | Origin):
            return self._described(part)
        if part not in self._numbers:
            description = self._described(part)
            self._numbers[part] = len(self.parts)
            self.parts.append(description)
            if isinstance(part, Value | Symbol | Origin):
                self.names.append(part)
        return f"#{self._numbers[part]}"

    def _described(self, part: object) -> Hashable:
        details: tuple[object, ...]
        match part:
            case Dim():
                details = part.terms
            case Symbol():
                details = part.low, part.high, part.typical, part.limit
            case Index():
                details = part.text, part.extent
            case Call():
                details = part.function, part.arguments
            case Lookup():
                details = part.position, part.extent, part.blame
            case Load():
                details = part.source, part.indices
            case Apply():
                details = part.op, part.dtype, part.operands
            case SizeValue():
                details = part.dtype, part.size
            case Value():
                details = part.dtype, part.shape, part.data is None
            case Origin():
                details = ()
            case Node():
                details = part.op, part.outputs
            case Graph():
                details = part.nodes, part.outputs
            case _ if is_dataclass(part):
                details = tuple(getattr(part, field.name) for field in fields(part))
            case _:
                return part
        return type(part).__name__, self._of(details)


def reusing(schedule: Schedule) -> Schedule:
    """The schedule may ask whether a value is a constant, but must not look at its data."""
    known: dict[Hashable, tuple[_Form, Kernel]] = {}

    def reused(node: Node, overwrites: Mapping[Value, Value]) -> Kernel:
        form = _Form(node, overwrites)
        if (key := tuple(form.parts)) not in known:
            known[key] = form, schedule(node, overwrites)
        first, kernel = known[key]
        return _renamed(kernel, dict(zip(first.names, form.names, strict=True)))

    return reused


def _renamed(kernel: Kernel, names: Mapping[Any, Any]) -> Kernel:
    sizes = Rewriter({old: new.dim for old, new in names.items() if isinstance(old, Symbol)})
    own = (*kernel.partials, *(x for stage in kernel.stages for x in stage.scratch))
    names = {**names, **{x: Value(x.dtype, sizes.shape(x.shape)) for x in own}}

    def renamed(stage: Kernel) -> Kernel:
        return replace(
            stage,
            buffers=tuple(names[buffer] for buffer in stage.buffers),
            scratch=tuple(names[buffer] for buffer in stage.scratch),
            partials=tuple(names[buffer] for buffer in stage.partials),
            sizes=sizes.shape(stage.sizes),
            tasks=sizes.size(stage.tasks),
            cycles=sizes.size(stage.cycles),
            faults=tuple(names[origin] for origin in stage.faults),
            earlier=tuple(map(renamed, stage.earlier)),
        )

    return renamed(kernel)
