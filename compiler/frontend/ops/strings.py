"""The operators that look inside strings or files. Those that only move strings need nothing."""

from onnxc.frontend.kinds import Kind, Result, in_python, is_text
from onnxc.frontend.registry import operator
from onnxc.ir.dtypes import BOOL, INT64, UINT8
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor, broadcast_shapes
from onnxc.runtime.tensors import STRING

_TEXT = Kind(STRING)


def _require_text(*operands: Tensor) -> None:
    if not all(map(is_text, operands)):
        raise ValueError("it needs strings")


@operator("StringConcat", since=20, limits="Python")
def string_concat(x: Tensor, y: Tensor) -> list[Tensor]:
    _require_text(x, y)
    return in_python("StringConcat", 20, [x, y], [(_TEXT, broadcast_shapes(x.shape, y.shape))])


@operator("StringSplit", since=20, limits="Python")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    _require_text(x)
    results: list[Result] = [(_TEXT, [*x.shape, None]), (Kind(INT64), x.shape)]
    return in_python("StringSplit", 20, [x], results, delimiter=delimiter, maxsplit=maxsplit)


@operator("StringNormalizer", since=10, limits="runtime; a locale is ASCII or Unicode")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    stopwords: list[str] | None,
    locale: str = "",
) -> list[Tensor]:
    _require_text(x)
    if x.rank not in (1, 2):
        raise ValueError("it needs a vector or one row")
    if x.rank == 2:
        current().equal(x.shape[0], 1, "the number of rows")
    return in_python(
        "StringNormalizer",
        10,
        [x],
        [(_TEXT, [1, None if stopwords else x.shape[-1]][-x.rank :])],
        case_change_action=case_change_action,
        is_case_sensitive=is_case_sensitive,
        stopwords=stopwords or [],
        locale=locale,
    )


@operator("RegexFullMatch", since=20, limits="Python; no Unicode script classes")
def regex_full_match(x: Tensor, *, pattern: str) -> list[Tensor]:
    _require_text(x)
    return in_python("RegexFullMatch", 20, [x], [(Kind(BOOL), x.shape)], pattern=pattern)


@operator(
    "Tokenizer", domain="com.microsoft", handles=True, limits="runtime; no Unicode script classes"
)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None,
    tokenexp: str = "",
) -> list[Tensor]:
    _require_text(x)
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ValueError("it needs either separators or tokenexp, and a positive mincharnum")
    return in_python(
        "Tokenizer",
        1,
        [x],
        [(_TEXT, [*x.shape, None])],
        "com.microsoft",
        mark=mark,
        mincharnum=mincharnum,
        pad_value=pad_value,
        separators=separators or [],
        tokenexp=tokenexp,
    )


@operator("ImageDecoder", since=20, limits="Python, with Pillow")
def image_decoder(stream: Tensor, *, pixel_format: str) -> list[Tensor]:
    if (stream.dtype, stream.rank) != (UINT8, 1):
        raise ValueError("it needs a vector of bytes")
    result = Kind(UINT8), [None, None, 1 if pixel_format == "Grayscale" else 3]
    return in_python("ImageDecoder", 20, [stream], [result], pixel_format=pixel_format)
