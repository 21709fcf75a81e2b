"""Compile a model, and compare each stage with the one before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np
import onnx

from onnxc.driver.options import Options
from onnxc.driver.pipeline import Build, Stage, build
from onnxc.driver.precision import TF32
from onnxc.driver.progress import Progress
from onnxc.errors import Error, TargetError
from onnxc.frontend.files.reader import embed_data
from onnxc.frontend.importer import Imported
from onnxc.frontend.kinds import read_kind
from onnxc.ir.patterns import members
from onnxc.ir.primitives import Entropy
from onnxc.ir.values import Origin, Value
from onnxc.ir.verifier import verify_graph
from onnxc.runtime.cuda.device import CUDA, EMULATOR
from onnxc.runtime.cuda.driver import present_capability
from onnxc.tools.engines import installed_peers
from onnxc.tools.feeds import feed_for_graph
from onnxc.tools.pinning import Given, with_needed_pins
from onnxc.tools.verification import records
from onnxc.tools.verification.gaps import Gap, measure, mismatch
from onnxc.tools.verification.records import Key, Record, contains, key_of, new_record
from onnxc.tools.wording import one_line

IMPORT, REDUCTION, KERNELS = "import", "reduce-precision", "kernels"


@dataclass(frozen=True)
class Fault:
    """`sound` names the tensors that the stage had got right before this one."""

    tensor: str | None
    origins: tuple[Origin, ...]
    gap: Gap
    sound: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Outcome:
    """`drift` is the largest error among the tensors that were compared.

    A stage `is_complete` if it ran to its end, whatever its results.
    """

    stage: str
    compared: int = 0
    drift: float = 0
    fault: Fault | None = None
    is_complete: bool = False


class _FinishedError(Exception):
    """Ends a build that has nothing more to show."""


@dataclass
class Trial:
    """One walk through the stages, to the first fault or to the stage numbered `last`.

    With `exhaustive`, it goes on past wrong values, and an exception in the compiler is raised.
    """

    model: onnx.ModelProto
    options: Options
    given: Mapping[str, Any] | None
    threads: int | None = None
    last: int | None = None
    with_peer: bool = True
    exhaustive: bool = False

    feed: dict[str, Any] = field(default_factory=dict, init=False)
    outcomes: list[Outcome] = field(default_factory=list, init=False)
    remarks: list[str] = field(default_factory=list, init=False)
    first: Record | None = field(default=None, init=False)
    build: Build | None = field(default=None, init=False)
    codegen_seconds: float = field(default=0, init=False)

    @property
    def fault(self) -> Fault | None:
        return next((outcome.fault for outcome in self.outcomes if outcome.fault), None)

    @property
    def whole_feed(self) -> dict[str, Any]:
        """The inputs of the model as it was given, which include those that are pinned."""
        pins = self.options.constants if isinstance(self.options.constants, Mapping) else {}
        kinds = {x.name: read_kind(x.type) for x in self.model.graph.input if x.name in pins}
        return self.feed | {name: np.asarray(pins[name], k.dtype) for name, k in kinds.items()}

    def run(self, progress: Progress = lambda *_: None) -> Trial:
        stage, start = IMPORT, perf_counter()

        def track(name: str, done: int, total: int) -> None:
            nonlocal stage, start
            if name != stage:
                stage, start = name, perf_counter()
            progress(name, done, total)

        try:
            self.build = build(self.model, self.options, track, self._check_graph)
            self.codegen_seconds = perf_counter() - start
            self._check_kernels(self.build)
        except _FinishedError:
            pass
        except Exception as error:
            if isinstance(error, Error | MemoryError) or self.exhaustive or not self.outcomes:
                raise
            self.outcomes.append(Outcome(stage, fault=Fault(None, (), _failure(error))))
        return self

    def _check_graph(self, imported: Imported, stage: Stage) -> None:
        if not self.outcomes:
            self._check_import(imported)
        else:
            self._check_pass(imported, stage)
        if self.last == len(self.outcomes) - 1:
            raise _FinishedError

    def _check_pass(self, imported: Imported, stage: Stage) -> None:
        """A bad memory plan is run before it is refused, so that a wrong tensor can be named."""
        verify_graph(replace(stage.graph, plan=None))
        record = new_record(stage.graph, imported)
        earlier = Record(stage.graph) if stage.name == REDUCTION else self._earlier

        def fill() -> None:
            records.evaluate(record, imported, self.feed, earlier)
            if stage.graph.plan:
                verify_graph(stage.graph)

        self._check(stage.name, record, fill)

    def _check_import(self, imported: Imported) -> None:
        self._imported, self.feed = imported, feed_for_graph(imported, self.given)
        self._earlier, self.first = Record(imported.graph), new_record(imported.graph, imported)
        if self.with_peer and "onnxruntime" in installed_peers():
            try:
                self._earlier = records.run_onnxruntime(self.model, imported, self.whole_feed)
            except Exception as error:  # its exceptions have no common base
                self.remarks.append(f"ONNX Runtime cannot run the model: {one_line(error)}")
        elif self.with_peer:
            self.remarks.append("Install onnxruntime to compare the import with it too.")
        # An exception here is about the inputs, and not about a stage.
        records.evaluate(self.first, imported, self.feed, self._earlier)
        self._check(IMPORT, self.first, lambda: None, trusted=self.first)

    def _check_kernels(self, built: Build) -> None:
        obstacle, device = built.artifact.obstacle(), self.options.device
        if built.artifact.target == CUDA and present_capability(device) is None:
            obstacle = f"needs a GPU, and none works here. The target {EMULATOR} needs none"
        if obstacle:
            self.remarks.append(f"The kernels were not run: the model {obstacle}.")
            return
        record, earlier = new_record(built.stages[-1].graph, built.imported), self._earlier
        self._check(
            KERNELS,
            record,
            lambda: records.run_kernels(record, built, self.feed, earlier, self.threads, device),
        )

    def _check(
        self, stage: str, record: Record, fill: Callable[[], None], trusted: Record | None = None
    ) -> None:
        crash = None
        try:
            fill()
        except (MemoryError, TargetError):
            raise
        except Exception as error:  # the stage before took the same inputs
            origins = record.running.origins if record.running else ()
            crash = Fault(origins[-1].output if origins else None, origins, _failure(error))
        compared, drift, fault = 0, 0.0, None
        if stage != REDUCTION:  # it is meant to differ, and the later stages to agree with it
            compared, drift, fault = self._compare(record, trusted or self._earlier)
        self.outcomes.append(Outcome(stage, compared, drift, fault or crash, not crash))
        if (fault or crash) and not self.exhaustive:
            raise _FinishedError
        if not crash:
            self._earlier = record

    def _compare(self, record: Record, trusted: Record) -> tuple[int, float, Fault | None]:
        expected = self._earlier.computed
        shared = record.computed.keys() & expected.keys()
        keys = [key for key in _in_order(record, self._earlier) if key in shared]
        random = _random_keys(record, shared)
        shaken: list[Record] = []
        sound: set[str] = set()
        drift = 0.0
        for key in (key for key in keys if key not in random):
            gap = measure(record.computed[key], expected[key])
            if gap.is_small:
                drift = max(drift, gap.error)
            elif not (gap.is_minute and self._peer_approximates(record, key)):
                shaken = shaken or list(self._shaken(trusted, shared))
                noises = (
                    measure(s.computed[key], trusted.computed[key])
                    for s in shaken
                    if key in s.computed
                )
                if not any(map(gap.is_within, noises)):
                    return len(keys), gap.error, self._fault(key, record, gap, sound)
            if isinstance(key, str):
                sound.add(key)
        return len(keys), drift, None

    def _peer_approximates(self, record: Record, key: Key) -> bool:
        maker = record.makers.get(key) if record is self.first else None
        return maker is not None and records.is_transcendental(maker)

    def _shaken(self, trusted: Record, shared: set[Key]) -> Iterator[Record]:
        """A tie, or a sum that cancels, magnifies honest rounding. This shows by how much."""
        for sign in 1, -1:
            with suppress(Error):  # a disturbed index may be out of range
                yield records.shake(trusted, self._imported, self.feed, shared, sign)

    def _fault(self, key: Key, record: Record, gap: Gap, sound: set[str]) -> Fault:
        maker = record.makers.get(key) or self._earlier.makers.get(key)
        origins = maker.origins if maker else ()
        if isinstance(key, Value):
            name = origins[-1].output if origins else None
        else:
            name = key if isinstance(key, str) else self._imported.outputs[key].name
        return Fault(name, origins, gap, frozenset(sound))


def first_trial(
    model: onnx.ModelProto,
    options: Options,
    inputs: Given,
    threads: int | None,
    progress: Progress,
    *,
    exhaustive: bool = False,
) -> Trial:
    def attempt(pinned: Options, given: Given) -> Trial:
        return Trial(model, pinned, given, threads, exhaustive=exhaustive).run(progress)

    embed_data(model)  # for ONNX Runtime, and for reproducers
    if (options := options.settled()).precision == TF32:  # only kernels round so, and no graph
        options = replace(options, precision=None)
    return with_needed_pins(attempt, model, options, inputs)


def _failure(error: Exception) -> Gap:
    return mismatch(f"{type(error).__name__}: {one_line(error)}")


def _in_order(record: Record, earlier: Record) -> list[Key]:
    """Constants come first, and of those that were just folded, the earliest."""
    constants = [
        key for key in earlier.computed if key in record.passed and key not in record.makers
    ]
    return list(dict.fromkeys([*constants, *record.computed]))


def _random_keys(record: Record, shared: set[Key]) -> set[Key]:
    """Return the tensors that depend on a draw which the earlier stage did not hand over."""
    keys: set[Key] = set()
    loose: set[Value] = set()
    for node in (member for kernel in record.graph for member in members(kernel)):
        if contains(node, Entropy) or not loose.isdisjoint(node.inputs):
            keys.update(map(key_of, node.outputs))
            loose.update(value for value in node.outputs if key_of(value) not in shared)
    return keys | {position for position, v in enumerate(record.graph.outputs) if v in loose}
