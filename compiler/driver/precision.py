"""Check `precision=`, `calibration=` and `keep_float=` against a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx

from onnxc.errors import InputError
from onnxc.frontend.importer import Imported
from onnxc.frontend.nodes import walk
from onnxc.frontend.signature import Input
from onnxc.passes.precision.calibration import Sample
from onnxc.passes.precision.reduce_precision import PRECISIONS, Precision
from onnxc.runtime.python_steps.handles import Table
from onnxc.runtime.tensors import OPTIONAL, containers

Feed = Mapping[str, Any]
TF32 = "tf32"  # it changes no graph, but lets a GPU's tensor cores round the factors of products
_CHOICES = TF32, *PRECISIONS


def listed_feeds(calibration: Iterable[Feed] | Feed) -> list[Feed]:
    """Read the feeds once. A generator's are copied, since it may refill one buffer."""
    expected = "calibration takes feeds, which are dictionaries of arrays by input name"
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise InputError(f"{expected}, and got a {type(calibration).__name__}")
    feeds: list[Feed] = []
    for feed in [calibration] if isinstance(calibration, Mapping) else calibration:
        if not isinstance(feed, Mapping):
            raise InputError(f"{expected}, and one is a {type(feed).__name__}")
        feeds.append(feed if isinstance(calibration, Sequence) else deepcopy(dict(feed)))
    if not feeds:
        raise InputError("calibration has no feeds")
    return feeds


def check_choice(name: str | None, is_calibrated: bool) -> None:
    if name is not None and not (isinstance(name, str) and name in _CHOICES):
        raise InputError(f"unknown precision {name!r}: choose one of {', '.join(_CHOICES)}")
    if is_calibrated and name not in ("int8", "int4"):
        raise InputError("calibration guides rounding, so it needs precision='int8' or 'int4'")


def node_names(model: onnx.ModelProto) -> set[str]:
    """A node also goes by its first output, since many have no name."""
    nodes = walk(model.graph.node)
    return {name for node in nodes for name in (node.name, next(filter(None, node.output), ""))}


def read_precision(
    model: onnx.ModelProto,
    imported: Imported,
    name: str | None,
    keep_float: Iterable[str],
    feeds: Iterable[Feed],
) -> Precision | None:
    if keep_float := list(keep_float):
        origins = (origin for node in imported.graph.walk() for origin in node.origins)
        known = node_names(model).union(*((x.name, x.output) for x in origins)) - {""}
        for given in keep_float:
            if not isinstance(given, str) or given not in known:
                close = " or ".join(map(repr, get_close_matches(str(given), known)))
                hint = f": did you mean {close}?" if close else ""
                raise InputError(f"keep_float names {given!r}, but there is no such node{hint}")
    declared = {info.name for info in model.graph.input}
    samples: list[Sample] = []
    for number, feed in enumerate(feeds):
        try:
            _check_names(feed, imported.inputs, declared)
            samples += [sample_of(imported, call) for call in _calls(feed, imported.inputs)]
        except InputError as error:
            raise InputError(f"calibration feed {number}: {error}") from None
    return None if name is None or name == TF32 else Precision(name, frozenset(keep_float), samples)


def sample_of(imported: Imported, feed: Feed) -> Sample:
    table = Table(imported.strings)
    return Sample(*imported.bind(feed, table), table)


def _check_names(feed: Feed, inputs: Sequence[Input], declared: set[str]) -> None:
    if unknown := [name for name in feed if name not in declared]:
        names = [x.name for x in inputs]
        raise InputError(f"there is no input {unknown[0]!r}: the inputs are {names}")
    for x in inputs:
        if x.name not in feed and x.default is None and containers(x.info)[:1] != (OPTIONAL,):
            raise InputError(f"input {x.name!r} is missing: expected {x.info}")


def _calls(feed: Feed, inputs: Sequence[Input]) -> Iterator[Feed]:
    """A feed may hold several calls: stacked on a new axis, or along a first axis of fixed size."""
    given = [(x, feed[x.name]) for x in inputs if x.name in feed]
    parts = {x.name: _parts(x, value) for x, value in given}
    counts = {len(values) for values in parts.values()}
    if len(counts) != 1 or counts == {0}:
        yield feed
    else:
        yield from (dict(zip(parts, values)) for values in zip(*parts.values()))


def _parts(x: Input, value: Any) -> Sequence[Any]:
    if not isinstance(value, np.ndarray) or containers(x.info) or not value.ndim:
        return [value]
    if value.ndim == len(x.declared) + 1:
        return list(value)
    batch = x.declared[0] if value.ndim == len(x.declared) else None
    if isinstance(batch, int) and batch and len(value) % batch == 0:
        return [value[start : start + batch] for start in range(0, len(value), batch)]
    return [value]
