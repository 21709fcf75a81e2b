"""The operators of ai.onnx.ml that make and read maps."""

from onnxc.frontend.kinds import Kind, in_python, kind_of
from onnxc.frontend.ops.ml.scores import ML, samples
from onnxc.frontend.registry import operator
from onnxc.ir.dtypes import FLOAT32, INT64
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor
from onnxc.runtime.tensors import INT_MAP, MAPS, SEQUENCE, STRING, STRING_MAP


@operator("ZipMap", domain=ML, limits="runtime")
def zip_map(
    x: Tensor, *, classlabels_int64s: list[int] | None, classlabels_strings: list[str] | None
) -> list[Tensor]:
    labels, rows = classlabels_strings or classlabels_int64s or [], samples(x, FLOAT32)
    current().equal(rows.shape[1], len(labels), "the number of columns")
    kind = Kind(FLOAT32, (SEQUENCE, STRING_MAP if classlabels_strings else INT_MAP))
    return in_python("ZipMap", 1, [rows], [(kind, rows.shape[:1])], ML, classlabels=labels)


@operator("DictVectorizer", domain=ML, limits="Python")
def dict_vectorizer(
    x: Tensor, *, int64_vocabulary: list[int] | None, string_vocabulary: list[str] | None
) -> list[Tensor]:
    kind = kind_of(x)
    keys = int64_vocabulary if kind.outermost == INT_MAP else string_vocabulary
    if keys is None or kind.outermost not in MAPS:
        raise ValueError("it needs a map, and a vocabulary of the type of its keys")
    result, absent = (Kind(kind.dtype), [1, len(keys)]), "" if kind.dtype == STRING else 0
    attributes = {"vocabulary": keys, "absent": absent, "dtype": kind.dtype.name}
    return in_python("DictVectorizer", 1, [x], [result], ML, **attributes)


@operator("CastMap", domain=ML, limits="Python")
def cast_map(x: Tensor, *, cast_to: str, map_form: str, max_map: int) -> list[Tensor]:
    if kind_of(x).containers != (INT_MAP,):
        raise ValueError("it needs a map with integer keys")
    dtype = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}[cast_to]
    result = Kind(dtype), [1, max_map if map_form == "SPARSE" else None]
    return in_python(
        "CastMap", 1, [x], [result], ML, cast_to=cast_to, map_form=map_form, max_map=max_map
    )
