"""A model's inputs: their declared types, and the user's pins on their shapes and values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxc.errors import InputError, UnsupportedError
from onnxc.frontend.protos import element_type, initializers, tensor_data
from onnxc.ir.dims import Shape, Size, Symbol
from onnxc.ir.dtypes import Array, DType
from onnxc.ir.polynomial import as_atom
from onnxc.runtime.tensors import TensorInfo, converted

Shapes = Mapping[str, Sequence[int | str | None]]
Constants = Mapping[str, Any] | str

_FIRST_IR_WITH_OPTIONAL_INPUTS = 4


@dataclass(frozen=True, eq=False)
class Input:
    """Each dynamic axis has a symbol of its own. `declared` keeps the model's names for them.

    `pinned` has the sizes that the user gave to named axes.
    """

    name: str
    dtype: DType
    shape: Shape
    declared: tuple[int | str | None, ...]
    default: Array | None = None
    pinned: Mapping[str, int] = field(default_factory=dict)

    @property
    def symbols(self) -> dict[int, Symbol]:
        atoms = enumerate(map(as_atom, self.shape))
        return {axis: atom for axis, atom in atoms if isinstance(atom, Symbol)}

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.name, self.dtype, self.declared)


def declared_shape(info: onnx.ValueInfoProto) -> tuple[int | str | None, ...] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in info.type.tensor_type.shape.dim
    )


def read_inputs(
    model: onnx.ModelProto, shapes: Shapes, constants: Constants
) -> tuple[list[Input], dict[str, Array]]:
    """Return the inputs that calls supply, and the values of those that are pinned."""
    stored = initializers(model.graph)
    if isinstance(constants, str) and constants != "initializers":
        raise InputError(f"constants must be a mapping or 'initializers', got {constants!r}")
    frozen = isinstance(constants, str) or model.ir_version < _FIRST_IR_WITH_OPTIONAL_INPUTS
    pins = {} if isinstance(constants, str) else constants
    declared = {i.name: i for i in model.graph.input if not (frozen and i.name in stored)}
    for name in (*shapes, *pins):
        if name not in declared:
            raise InputError(f"the model has no input {name!r}: its inputs are {list(declared)}")

    inputs: list[Input] = []
    pinned: dict[str, Array] = {}
    count = 0
    for name, info in declared.items():
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"input {name!r} is not a tensor")
        dtype, axes = element_type(info.type.tensor_type.elem_type), declared_shape(info)
        default = tensor_data(stored[name]) if name in stored else None
        if name in pins:
            expected = TensorInfo(name, dtype, np.shape(pins[name]) if axes is None else axes)
            pinned[name] = converted(pins[name], expected).copy()
            continue
        if name in shapes:
            axes = _pinned_shape(name, axes, shapes[name])
        elif axes is None and default is not None:
            axes = default.shape
        elif axes is None:
            raise UnsupportedError(f"input {name!r} has no declared rank: give it one with shapes=")
        shape: list[Size] = []
        for axis, size in enumerate(axes):
            if isinstance(size, int):
                shape.append(size)
            else:
                shape.append(Symbol(f"n{count}", f"axis {axis} of input {name!r}").dim)
                count += 1
        pairs = zip(declared_shape(info) or (), axes)
        named = {old: new for old, new in pairs if isinstance(old, str) and isinstance(new, int)}
        inputs.append(Input(name, dtype, tuple(shape), axes, default, named))
    return inputs, pinned


def _pinned_shape(
    name: str, declared: Sequence[int | str | None] | None, pin: Sequence[int | str | None]
) -> tuple[int | str | None, ...]:
    """An axis that is pinned to None, a name or -1 stays as it was declared."""
    declared = [None] * len(pin) if declared is None else declared
    sizes = [int(n) if isinstance(n, int | np.integer) and n >= 0 else None for n in pin]
    clashes = (isinstance(old, int) and new not in (None, old) for old, new in zip(declared, sizes))
    if len(pin) != len(declared) or any(clashes):
        raise InputError(
            f"input {name!r} is declared as {list(declared)}, so it cannot be {list(pin)}"
        )
    return tuple(old if new is None else new for old, new in zip(declared, sizes))
