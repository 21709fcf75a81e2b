"""Run one stage, and keep every tensor that it computes.

A stage is run *in step* with an earlier one: once a tensor is recorded, its readers get the earlier
stage's version of it. So a difference never travels past the next tensor that both stages have,
and depth adds no rounding error.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxc.driver.pipeline import Build
from onnxc.frontend.files.writer import save_model
from onnxc.frontend.importer import Imported
from onnxc.ir.dtypes import UINT8, Array, is_float
from onnxc.ir.evaluation.evaluator import Frame
from onnxc.ir.expr import Apply, subexpressions
from onnxc.ir.graph import Graph, Node, Op
from onnxc.ir.patterns import members
from onnxc.ir.primitives import PythonCall, View
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Value
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.runtime.python_steps.handles import Table
from onnxc.runtime.tensors import HANDLE, STRING, is_numeric
from onnxc.tools.engines import open_onnxruntime
from onnxc.tools.observing import KernelHook, Words

Key = str | Value | int  # an ONNX name, a value that has none, or the position of an output

_SHAKE_ULPS = 16


def key_of(value: Value) -> Key:
    return value.name or value


@dataclass
class Record:
    """`computed` is in order of execution. `passed` is what the readers were given instead."""

    graph: Graph
    computed: dict[Key, Any] = field(default_factory=dict)
    passed: dict[Key, Any] = field(default_factory=dict)
    makers: dict[Key, Node] = field(default_factory=dict)
    symbols: Mapping[Atom, int] = field(default_factory=dict)
    running: Node | None = None
    handles: Container[Value] = frozenset()

    def add(self, node: Node, value: Value, array: Array, guide: Mapping[Key, Any]) -> Array:
        """Keep a result, and return what its readers should see."""
        key = key_of(value)
        if key in self.computed or value in self.handles:  # a copy may share its source's name
            return array
        earlier = guide.get(key, array)
        fits = isinstance(earlier, np.ndarray) and earlier.shape == array.shape
        passed: Array = earlier if fits and earlier.dtype == array.dtype else array
        self.computed[key], self.passed[key], self.makers[key] = array, passed, node
        return passed

    def finish(self, outputs: Sequence[Any]) -> None:
        self.running = None
        self.computed.update(enumerate(outputs))
        for position, value in enumerate(self.graph.outputs):
            if node := self.graph.producers.get(value):
                self.makers[position] = node


def new_record(graph: Graph, imported: Imported) -> Record:
    """Strings and containers are handles that hold for one run: only outputs are compared."""
    handles = {value for value, x in zip(graph.inputs, imported.inputs) if not is_numeric(x.info)}
    for node in (member for kernel in graph for member in members(kernel)):
        if contains(node, PythonCall) or not handles.isdisjoint(node.inputs):
            handles.update(value for value in node.outputs if value.dtype == HANDLE)
    return Record(graph, handles=handles)


def contains(node: Node, kind: type[Op]) -> bool:
    inner = (member for body in node.op.graphs() for member in body.walk())
    return any(isinstance(member.op, kind) for member in (node, *inner))


def is_transcendental(node: Node) -> bool:
    inner = (member for body in node.op.graphs() for member in body.walk())
    parts = subexpressions(*(expr for member in inner for expr in member.op.exprs()))
    return any(isinstance(x, Apply) and x.op in ("erf", "exp", "tanh") for x in parts)


class _GuidedFrame(Frame):
    """Bodies of loops and branches run freely, and only their results are recorded."""

    def __init__(self, record: Record, earlier: Record, guide: Mapping[Key, Any]) -> None:
        super().__init__()
        self._record, self._guide, self._earlier = record, guide, earlier
        self._watched = {member for node in record.graph for member in members(node)}

    def fill(self, imported: Imported, feed: Mapping[str, Any]) -> None:
        self.table = Table(imported.strings)
        self.symbols, arrays = imported.bind(feed, self.table)
        self._record.symbols = self.symbols
        results = self.run(self._record.graph, list(map(self._input, arrays)))
        self._record.finish(list(map(self.table.decode, results, imported.outputs)))

    def _input(self, array: Array) -> Array:
        return array

    def run_node(self, node: Node) -> list[Array]:
        if node not in self._watched:
            return super().run_node(node)
        self._record.running = node
        keys = list(map(key_of, node.outputs))
        if self._is_unchanged(node, keys):
            results = [self._earlier.computed[key] for key in keys]
        else:
            results = super().run_node(node)
        if self._record.graph.plan:  # they may lie in the arena, which later nodes overwrite
            results = [result.copy() for result in results]
        passed = [self._record.add(node, *pair, self._guide) for pair in zip(node.outputs, results)]
        if not isinstance(node.op, View):  # a view must go on sharing its source's fate
            self.values.update(zip(node.outputs, passed))
        return passed

    def _is_unchanged(self, node: Node, keys: Sequence[Key]) -> bool:
        is_same = all(self._earlier.makers.get(key) is node for key in keys)
        return is_same and not node.op.binds() and not self._record.graph.plan


class _ShakenFrame(_GuidedFrame):
    """Every float is moved by a few units in its last place, as other rounding might."""

    def __init__(self, record: Record, guide: Mapping[Key, Any], sign: int) -> None:
        super().__init__(record, Record(record.graph), guide)
        self._sign, self._random = sign, np.random.default_rng(0)

    def run_node(self, node: Node) -> list[Array]:
        results = list(map(self._shaken, super().run_node(node)))
        self.values.update(zip(node.outputs, results))
        return results

    def _input(self, array: Array) -> Array:
        return self._shaken(array)

    def _shaken(self, array: Array) -> Array:
        if not is_float(array.dtype) or array.itemsize == 1:
            return array
        step = float(ml_dtypes.finfo(array.dtype).eps) * (_SHAKE_ULPS if array.itemsize > 2 else 1)
        signs = self._sign * (2 * self._random.integers(2, size=array.shape, dtype=np.int8) - 1)
        with np.errstate(all="ignore"):
            wide = array.astype(np.promote_types(array.dtype, np.float32))
            # Wholes and halves are seldom rounded results, and ties must break the same way.
            is_exact = 2 * wide == np.round(2 * wide)
            moved = wide * (1 + step * np.asarray(signs, wide.dtype))
            return np.where(is_exact, wide, moved).astype(array.dtype)


def evaluate(record: Record, imported: Imported, feed: Mapping[str, Any], earlier: Record) -> None:
    """Fill the record of a graph with NumPy. It keeps what came before any exception."""
    for value in record.graph.captures:
        if value.name and value.data is not None:
            record.computed[value.name] = record.passed[value.name] = np.asarray(value.data)
    _GuidedFrame(record, earlier, earlier.passed).fill(imported, feed)


def shake(
    record: Record, imported: Imported, feed: Mapping[str, Any], shared: Container[Key], sign: int
) -> Record:
    """Run a stage again with disturbed floats, in step with itself at the shared tensors."""
    shaken = Record(record.graph.with_nodes(record.graph, plan=None), handles=record.handles)
    frame = _ShakenFrame(shaken, {k: x for k, x in record.passed.items() if k in shared}, sign)
    frame.fill(imported, feed)
    return shaken


def run_kernels(
    record: Record,
    build: Build,
    feed: Mapping[str, Any],
    earlier: Record,
    threads: int | None,
    device: int,
) -> None:
    """Fill the record from the compiled code's own memory, in step with the last graph."""
    graph, own = record.graph, set(record.graph)
    overwrites = graph.plan.overwrites if graph.plan else {}
    known = dict(earlier.symbols)

    def observe(number: int, words: Words) -> None:
        nonlocal known
        step = build.program.steps[number]
        if step.node not in own:
            # A body ran freely, so from here on only the inputs' sizes are sure to be the same.
            known = {symbol: known[symbol] for symbol in graph.parameters}
            return
        if not step.node.symbols <= known.keys():
            return
        for value in step.node.outputs:
            shape = [dims.evaluate(size, known) for size in value.shape]
            if (buffer := overwrites.get(value, value)) in step.kernel.buffers and 0 not in shape:
                address = words[step.kernel.buffers.index(buffer)]
                with hook.memory(address, dims.evaluate(value.nbytes, known)) as memory:
                    live = np.frombuffer(memory, value.dtype).reshape(shape)
                    live[...] = record.add(step.node, value, live.copy(), earlier.passed)

    hook = KernelHook(observe)
    record.finish(Model(Executable(build.artifact, threads, [hook], device)).run(None, feed))


def run_onnxruntime(model: onnx.ModelProto, imported: Imported, feed: Mapping[str, Any]) -> Record:
    """Record what ONNX Runtime makes of every node, with its own optimizer off."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    names = [info.name for info in model.graph.output]
    made = (name for node in model.graph.node for name in node.output)
    inner = [name for name in made if name and name not in names]
    probed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    with TemporaryDirectory() as folder:
        save_model(probed, path := Path(folder, "model.onnx"))
        arrays = open_onnxruntime(str(path), 1, optimize=False)(feed)
    results: dict[Key, Any] = dict(zip(names + inner, arrays))
    for value in imported.graph.producers:
        if is_float(value.dtype) and getattr(results.get(value.name), "dtype", None) == UINT8:
            results[value.name] = results[value.name].view(
                value.dtype
            )  # it returns float8 as bytes
    numeric = {k: x for k, x in results.items() if isinstance(x, np.ndarray) and x.dtype != STRING}
    record = Record(imported.graph, numeric.copy(), numeric)
    record.computed.update(enumerate(results[name] for name in names))
    return record
