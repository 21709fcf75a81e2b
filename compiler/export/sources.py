"""The C of an export: its header, and an example program."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import onnxc
from onnxc.export.interface import filled
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.tensors import Array, TensorInfo
from onnxc.tools.feeds import feed_for_artifact

_LONGEST_LISTED = 16


def header(artifact: Artifact, name: str) -> str:
    def listed(infos: Sequence[TensorInfo], optional: Mapping[str, object]) -> str:
        remark = ", optional: null data selects the stored value"
        lines = (
            f" *   {number}  {_quoted(x.name)}: {_escaped(str(x))}{remark * (x.name in optional)}"
            for number, x in enumerate(infos)
        )
        return "\n".join(lines)

    return filled(
        "header.h",
        name=name,
        NAME=name.upper(),
        version=onnxc.__version__,
        arch=artifact.arch,
        inputs=listed(artifact.inputs, artifact.defaults),
        outputs=listed(artifact.outputs, {}),
        input_count=len(artifact.inputs),
        output_count=len(artifact.outputs),
    )


def example(artifact: Artifact, name: str, build: str) -> str:
    feed = feed_for_artifact(artifact)
    given = [(n, x.name) for n, x in enumerate(artifact.inputs) if x.name in feed]
    inputs = (line for number, key in given for line in _input(number, key, feed[key]))
    outputs = (line for entry in enumerate(artifact.outputs) for line in _output(*entry))
    return filled(
        "example.c",
        name=name,
        NAME=name.upper(),
        build=build,
        input_room=f"{name.upper()}_INPUTS" if artifact.inputs else 1,  # C has no empty arrays
        inputs="".join(f"    {line}".rstrip() + "\n" for line in inputs),
        outputs="".join(f"    {line}\n" for line in outputs),
    )


def _input(number: int, name: str, array: Array) -> Iterator[str]:
    variable, (kind, stored) = f"input{number}", _c_type(array.dtype)
    declaration = f"static {kind} {variable}[{max(array.size, 1)}]"
    yield ""
    yield f"/* {_quoted(name)} */"
    if 0 < array.size <= _LONGEST_LISTED:
        values = array.view(stored).ravel()
        yield f"{declaration} = {{{', '.join(map(str, values))}}};"
    else:
        first = array.view(stored).flat[0] if array.size else 0
        yield f"{declaration};"
        yield f"for (size_t i = 0; i < COUNT({variable}); i++) {variable}[i] = {first!s};"
    shape = f"(int64_t[]){{{', '.join(map(str, array.shape))}}}" if array.ndim else "NULL"
    yield f"inputs[{number}] = (onnxc_tensor){{{variable}, {array.ndim}, {shape}}};"


def _output(number: int, info: TensorInfo) -> Iterator[str]:
    kind, stored = _c_type(info.dtype)
    formats = {"f": ("%g", "double"), "i": ("%lld", "long long")}
    is_number = stored == info.dtype or info.dtype == np.bool_
    conversion, wide = formats.get(stored.kind, ("%llu", "unsigned long long"))
    element = f"({wide})((const {kind} *)outputs[{number}].data)[i]"
    count = f"describe({_quoted(info.name)}, outputs[{number}])"
    yield f"for (int64_t i = 0, count = {count}; i < count; i++)"
    yield f'    printf(" {conversion if is_number else "%#llx"}", {element});'
    yield 'printf("\\n");'


def _c_type(dtype: np.dtype[Any]) -> tuple[str, np.dtype[Any]]:
    """A type that C lacks, such as float16, is passed as its bits."""
    if dtype in (np.float32, np.float64):
        return "float" if dtype == np.float32 else "double", dtype
    stored = dtype if dtype.kind in "iu" else np.dtype(f"u{dtype.itemsize}")
    return f"{stored.name}_t", stored


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace("??", r"?\077") + '"'  # two would start a trigraph


def _escaped(text: str) -> str:
    """Text from a model must not end a string or a comment."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\*' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
