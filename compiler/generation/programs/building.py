"""Compile the models of a folder, each for the calls that a generator makes to it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import networkx as nx
import numpy as np
import onnx

from onnxc.driver.options import Options
from onnxc.driver.pipeline import Build, build
from onnxc.driver.progress import progress_line
from onnxc.errors import UnsupportedError
from onnxc.frontend.files.protos import element_type
from onnxc.frontend.signature import declared_shape
from onnxc.generation.programs import editing, ports
from onnxc.generation.programs.compiling import Recipe
from onnxc.generation.programs.ports import DecoderNotes
from onnxc.ir.dtypes import DType
from onnxc.ir.expr import Rewriter, binding
from onnxc.ir.graph import Graph
from onnxc.ir.primitives import Attention, If, Update
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.polynomial import as_atom, variables_of
from onnxc.passes.generation.step import LONGEST_SEQUENCE, DecoderStep, ShortStateError, counter
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.tensors import Array

_BRANCH = "use_cache_branch"  # of the If in Optimum's merged decoders
_ALL_LOGITS = ("num_logits_to_keep", "logits_to_keep")  # which 0 asks for
_STATE = re.compile(r"^(past_key_values|past|present)")
_LONGEST_SAMPLE = 512


def build_encoder(path: Path, recipe: Recipe) -> Artifact:
    model, options = editing.read(path), _options(recipe, {})
    if recipe.calibration is not None:
        inputs = {x.name: _dtype(x) for x in model.graph.input}
        if inputs.keys() - {ports.MASK} != {ports.TOKENS}:
            raise UnsupportedError(f"calibration is texts, and the encoder takes {[*inputs]}")
        runs = _runs(recipe.calibration, min(_LONGEST_SAMPLE, recipe.context or _LONGEST_SAMPLE))
        given = ({ports.TOKENS: [run], ports.MASK: [[1] * len(run)]} for run in runs)
        feeds = [{name: np.array(x[name], dtype) for name, dtype in inputs.items()} for x in given]
        options = replace(options, calibration=feeds)
    return _feeding_decoder(_build(model, options).artifact)


def build_projector(path: Path, recipe: Recipe) -> Artifact:
    """Keep of a decoder without a past only the outputs that are cross-attention's next inputs."""
    model = editing.read(path)
    inputs = {x.name: x for x in model.graph.input}
    editing.keep(model.graph.output, [x.name for x in model.graph.output if _is_cross(x.name)])
    if not model.graph.output:
        raise _cannot_drive(path, "returns no keys and values of cross-attention")
    idle = inputs.keys() - {ports.ENCODER_STATES, ports.ENCODER_MASK}
    constants = {name: _filled(inputs[name]) for name in sorted(idle)}
    return _feeding_decoder(_build(model, _options(recipe, constants)).artifact)


def _feeding_decoder(artifact: Artifact) -> Artifact:
    """Name the outputs as the inputs that they become."""
    outputs = [replace(x, name=_STATE.sub("past_key_values", x.name)) for x in artifact.outputs]
    return replace(artifact, outputs=outputs)


def build_decoder(path: Path, recipe: Recipe) -> Artifact:
    model = editing.read(path)
    inputs = {x.name: x for x in model.graph.input}
    constants = {
        name: _filled(inputs.pop(name), fill)
        for name, fill in {_BRANCH: 1, **dict.fromkeys(_ALL_LOGITS, 0)}.items()
        if name in inputs
    }
    states = _keep_logits_and_states(model, path)
    editing.keep_all_rows(model)
    editing.quantize_by_tokens(model)
    editing.skip_casts(model, states)
    options = _options(recipe, constants)
    calls = _Calls(inputs, states, recipe, path)
    if recipe.calibration is not None and not any(map(_is_cross, inputs)):
        options = replace(options, calibration=calls.first_feeds(recipe.calibration))
    try:
        result = _build(model, replace(options, decoder=calls.step()))
    except ShortStateError as error:
        result = _build(model, replace(options, decoder=calls.step(unrelated=error.names)))

    graph = result.stages[-1].graph
    caches = _layouts(graph)
    carried = [name for name in states if name not in caches]
    grows = any(not dims.is_static(x.shape[1:]) for x in graph.inputs if x.name in carried)
    may_lack_mask = _BRANCH in constants or "with_past" in path.name
    padding = None if grows else _padding(graph)
    notes = DecoderNotes(caches, carried, padding, may_lack_mask, calls.switch(graph))
    return replace(result.artifact, notes={**result.artifact.notes, "decoder": asdict(notes)})


def _runs(texts: Iterable[Sequence[int]], most: int) -> list[Sequence[int]]:
    return [text[at : at + most] for text in texts for at in range(0, len(text), most)]


def _options(recipe: Recipe, constants: Mapping[str, Array]) -> Options:
    return Options(
        recipe.target,
        recipe.arch,
        constants=constants,
        precision=recipe.precision,
        device=recipe.device,
    )


def _build(model: onnx.ModelProto, options: Options) -> Build:
    with progress_line() as progress:
        return build(model, options, progress)


def _cannot_drive(path: Path, problem: str) -> UnsupportedError:
    return UnsupportedError(f"cannot generate with {path.name!r}: it {problem}")


def _is_cross(name: str) -> bool:
    return bool(_STATE.match(name)) and ".encoder." in name


def _dtype(info: onnx.ValueInfoProto) -> DType:
    return element_type(info.type.tensor_type.elem_type)


def _filled(info: onnx.ValueInfoProto, fill: int = 0) -> Array:
    """Return a small value for an input."""
    shape = [size if isinstance(size, int) else 1 for size in declared_shape(info) or ()]
    return np.full(shape, fill, _dtype(info))


def _keep_logits_and_states(model: onnx.ModelProto, path: Path) -> list[str]:
    """Leave the outputs that a step needs. Return the inputs that those after the logits become."""
    graph = model.graph
    inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
    if ports.TOKENS not in inputs or "logits" not in outputs:
        lacking = f"input {ports.TOKENS!r}" if "logits" in outputs else "output 'logits'"
        raise _cannot_drive(path, f"has no {lacking}")
    presents = {_STATE.sub("", name): name for name in outputs if _STATE.match(name)}
    states = [name for name in inputs if _STATE.match(name) and not _is_cross(name)]
    if not states:
        raise _cannot_drive(path, "takes no past: export it with a task that ends in -with-past")
    if lost := [name for name in states if _STATE.sub("", name) not in presents]:
        raise _cannot_drive(path, f"has no output that follows its input {lost[0]!r}")
    editing.keep(graph.output, ["logits", *(presents[_STATE.sub("", name)] for name in states)])
    return states


class _Calls:
    """A generator's calls to a decoder. They relate its inputs' sizes, which its file does not."""

    def __init__(
        self,
        inputs: Mapping[str, onnx.ValueInfoProto],
        states: Sequence[str],
        recipe: Recipe,
        path: Path,
    ) -> None:
        self._declared = {name: declared_shape(info) for name, info in inputs.items()}
        self._inputs, self._states, self._recipe, self._path = inputs, states, recipe, path
        batch, length = self._declared[ports.TOKENS] or (None, None)
        self._batch = batch if isinstance(batch, int) else counter("batch", 1, low=1).dim
        # An encoder-decoder's prompt is a few tokens, which can go one by one.
        is_single = length == 1 or any(map(_is_cross, inputs))
        self._length = 1 if is_single else counter("length", 64, low=1).dim
        self._source = counter("source", 64, low=1).dim
        # With this known, a slice of a table of positions is known to be whole.
        self._context = min(recipe.context or LONGEST_SEQUENCE, LONGEST_SEQUENCE)
        self._past = counter(ports.PAST, 256, limit=self._context - self._length + 1)

    def step(self, unrelated: Collection[str] = ()) -> DecoderStep:
        """The `unrelated` states keep some other number of rows than there are tokens."""
        shapes = {name: self._shape(name, name in unrelated) for name in self._declared}
        dtype = None if self._recipe.cache_dtype is None else np.dtype(self._recipe.cache_dtype)
        sources = [
            x for x in shapes if _is_cross(x) or x in (ports.ENCODER_STATES, ports.ENCODER_MASK)
        ]
        return DecoderStep(shapes, ports.TOKENS, self._past, self._states, dtype, sources)

    def switch(self, graph: Graph) -> int | None:
        """Return the length beyond which the model takes another branch, as LongRoPE does."""
        conditions = (node.op.condition for node in graph if isinstance(node.op, If))
        lengths = {self._past, as_atom(self._length)}
        found = (self._turning_point(x) for x in conditions if variables_of(x) == lengths)
        return next(filter(None, found), None)

    def _turning_point(self, condition: Size) -> int | None:
        def has_turned(total: int, new: int = 1) -> bool:
            now = dims.evaluate(condition, lambda x: total - new if x is self._past else new)
            return bool(now) != bool(dims.evaluate(condition, lambda x: int(x is not self._past)))

        last = bisect_left(range(1, self._context + 1), True, key=has_turned)
        return last if last < self._context and has_turned(last + 1, new=last + 1) else None

    def first_feeds(self, texts: Iterable[Sequence[int]]) -> list[dict[str, Array]]:
        """Return the feeds that start a sequence with each run of the texts' tokens."""
        most = 1 if self._length == 1 else min(_LONGEST_SAMPLE, self._context)
        return list(map(self._first_feed, _runs(texts, most)))

    def _first_feed(self, tokens: Sequence[int]) -> dict[str, Array]:
        sizes = binding([self._batch, self._length, self._past.dim], [1, len(tokens), 0])
        given: dict[str, Any] = {ports.TOKENS: tokens, ports.MASK: 1}
        given |= dict.fromkeys([ports.POSITIONS, ports.CACHE_POSITIONS], range(len(tokens)))
        feed = {}
        for name, shape in self.step().shapes.items():
            extents = list(map(dims.typical, Rewriter(sizes).shape(shape)))
            feed[name] = np.full(extents, given.get(name, 0), _dtype(self._inputs[name]))
        return feed

    def _shape(self, name: str, is_unrelated: bool) -> Shape:
        batch, length, past = self._batch, self._length, self._past.dim
        shapes: dict[str, Shape] = {
            ports.TOKENS: (batch, length),
            ports.POSITIONS: (batch, length),
            ports.CACHE_POSITIONS: (length,),
            ports.MASK: (batch, past + length),
            ports.ENCODER_MASK: (batch, self._source),
        }
        declared = self._declared[name]
        if name in shapes and len(declared or shapes[name]) == len(shapes[name]):
            return shapes[name]
        is_source = name == ports.ENCODER_STATES or _is_cross(name)
        if not declared or not (is_source or name in self._states):
            raise _cannot_drive(self._path, f"takes an input {name!r} that a generator lacks")
        rows = self._source if is_source else counter("rows", 256).dim if is_unrelated else past
        axes: list[Size | None] = [x if isinstance(x, int) else None for x in declared[1:]]
        if axes.count(None) > 1:
            axes[-1] = axes[-1] or self._recipe.head_size
        if axes.count(None) > 1:
            raise _cannot_drive(self._path, f"leaves the shape of {name!r} open: {list(declared)}")
        return batch, *(rows if size is None else size for size in axes)


def _layouts(graph: Graph) -> dict[str, dict[str, int | None]]:
    """Return where each cache has its rows. Those that attention streams over are in panels."""
    in_panels = {x for node in graph if isinstance(node.op, Attention) for x in node.op.arguments()}
    layouts: dict[str, dict[str, int | None]] = {}
    for node in graph:
        if isinstance(node.op, Update):
            shape, lane_axis = node.output.shape, 4 if node.output in in_panels else None
            axis = next(n for n, size in enumerate(shape) if n and not isinstance(size, int))
            lanes = 1 if lane_axis is None else dims.typical(shape[lane_axis])
            layouts[node.op.state.name] = {"axis": axis, "lanes": lanes, "lane_axis": lane_axis}
    return layouts


def _padding(graph: Graph) -> Literal["left", "right"] | None:
    """GroupQueryAttention counts the mask's ones, and writes after so many rows. Other models
    write after all the rows, and must then be told each token's position.
    """
    mask = next((value for value in graph.inputs if value.name == ports.MASK), None)
    if mask is None:
        return None
    counted = {*graph.readers(mask)}
    counted.update(*(nx.descendants(graph.dependencies, node) for node in graph.readers(mask)))
    updates = [node.op for node in graph if isinstance(node.op, Update)]
    follow_mask = {
        any(graph.producers.get(x.source) in counted for index in op.target for x in index.loads)
        for op in updates
    }
    has_positions = any(value.name == ports.POSITIONS for value in graph.inputs)
    if follow_mask == {True}:
        return "right"
    return "left" if follow_mask == {False} and has_positions else None
