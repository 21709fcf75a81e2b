"""Seeded inputs for a model, for when the user has none at hand."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxc.errors import InputError
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.tensors import STRING, Array, TensorInfo, containers, converted

if TYPE_CHECKING:
    from onnxc.frontend.importer import Imported

Feed = dict[str, Array]
Example = Mapping[str, Any]  # as `describe_example` makes it, and an artifact keeps it
ShapePins = Mapping[str, Sequence[int | None]]

_LONGEST_SETTING = 8  # so few integers are sizes or counts, rather than data
_MOST_LISTED = 3


def generate_feed(inputs: Iterable[TensorInfo], example: Example) -> Feed:
    """Floats are normal, indices are in range, and masks hide nothing."""
    random = np.random.default_rng(0)
    feed = {}
    for x in inputs:
        if containers(x):
            raise InputError(f"cannot make up a value for input {x.name!r}, which is {x}: give one")
        shape, limit = example["shapes"][x.name], example["index_limits"].get(x.name)
        is_float = "float" in x.dtype.name
        is_setting = not is_float and limit is None and math.prod(shape) <= _LONGEST_SETTING
        if x.dtype == STRING:  # digits are words, and can also be cast to numbers
            values = np.asarray(random.integers(10, size=shape)).astype(str)
        elif "mask" in x.name.lower() or is_setting:
            values = np.ones(shape, np.int64)
        elif is_float:
            values = random.standard_normal(shape, np.float32)
        else:
            most = {"bool": 2, "int8": 128, "uint8": 256}.get(x.dtype.name)
            values = random.integers(min(filter(None, (limit, most)), default=2), size=shape)
        feed[x.name] = np.asarray(values).astype(x.dtype)
    return feed


def feed_for_graph(imported: Imported, given: Mapping[str, Any] | None = None) -> Feed:
    """Return the given inputs in the types that the model declares, or else generate some."""
    from onnxc.frontend.examples import example_sizes  # running an artifact needs no frontend
    from onnxc.frontend.summary import describe_example

    required = [x.info for x in imported.inputs if x.default is None]
    if given is None:
        return generate_feed(required, describe_example(imported, example_sizes(imported)))
    infos = {x.name: x.info for x in imported.inputs}
    if unknown := [name for name in given if name not in infos]:
        raise InputError(f"there is no input {unknown[0]!r}: the inputs are {list(infos)}")
    if missing := [x for x in required if x.name not in given]:
        raise InputError(f"input {missing[0].name!r} is missing: expected {missing[0]}")
    return {name: converted(array, infos[name]) for name, array in given.items()}


def feed_for_artifact(artifact: Artifact, pins: ShapePins | None = None) -> Feed:
    """A size that is pinned for one input also holds for the axes of that name in the others."""
    inputs = {x.name: x for x in artifact.inputs if x.name not in artifact.defaults}
    example = artifact.notes["example"]
    sizes: dict[object, int] = {}
    for name, pin in (pins or {}).items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}: its inputs are {list(inputs)}")
        axes = inputs[name].shape
        if len(pin) != len(axes) or any(
            isinstance(axis, int) and size not in (None, axis) for axis, size in zip(axes, pin)
        ):
            raise InputError(f"input {name!r} is {inputs[name]}, so it cannot be {list(pin)}")
        for position, (axis, size) in enumerate(zip(axes, pin)):
            if size is not None:
                sizes[name, position] = size
                sizes |= {axis: size} if isinstance(axis, str) else {}
    shapes = {
        name: [
            sizes.get((name, position), sizes.get(axis, usual))
            for position, (axis, usual) in enumerate(zip(x.shape, example["shapes"][name]))
        ]
        for name, x in inputs.items()
    }
    return generate_feed(inputs.values(), {**example, "shapes": shapes})


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Spell the shapes as `--shape` takes them, with inputs of one shape together."""
    names: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        names.setdefault(",".join(map(str, shape)) or "()", []).append(name)
    parts = []
    for shape_text, group in names.items():
        if len(group) > _MOST_LISTED:
            parts.append(f"{group[0]}={shape_text} (and {len(group) - 1} more alike)")
        else:
            parts += [f"{name}={shape_text}" for name in group]
    return " ".join(parts) or "none"


def shapes_of(feed: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in feed.items()}
