"""The runs of a session: plain ones, and those that are profiled or can be ended."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from onnxc.errors import Error
from onnxc.ort.exceptions import from_running
from onnxc.ort.memory import gpus
from onnxc.ort.options import RunOptions
from onnxc.ort.stopping import require_running, stop_hook, stopped_by
from onnxc.ort.tracing import Trace
from onnxc.ort.values import OrtValue
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.workspace import placing_outputs
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.tools.observing import StepHook


class Runner:
    """`inputs` and `outputs` describe the model's, by name.

    It takes tensors that are on `gpu` as they are, after the work so far on the caller's `stream`.
    """

    def __init__(self, model: Model, trace: Trace | None = None, stream: int = 0) -> None:
        self.model, self.trace, self._stream = model, trace, stream
        self.inputs = {x.name: x for x in model._inputs}
        self.outputs = {x.name: x for x in model.outputs}
        self.gpu: int | None = None
        if isinstance(engine := model._engine, Executable) and engine.artifact.target == CUDA:
            self.gpu = engine.device

    def run(
        self, names: Iterable[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        if self.gpu is not None and isinstance(feed, Mapping):
            values = {k: x._contents for k, x in feed.items() if isinstance(x, OrtValue)}
            if values:
                return self.run_values(names, {**feed, **values}, options, on_device=False)
        try:
            if options is None and self.trace is None:
                return self.model.run(names, feed)
            return self._run_watched(names, feed, options)
        except (Error, MemoryError) as error:
            raise from_running(error) from error.__cause__

    def run_values(
        self,
        names: Iterable[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        on_device: bool,
    ) -> list[Any]:
        """The tensors may be anywhere. With `on_device`, the outputs may stay on the GPU."""
        if self._stream and self.gpu is not None:
            gpus.synchronize(self.gpu, self._stream)
        feed = {
            k: x if gpus.gpu_of(x) == self.gpu else gpus.moved(x, None) for k, x in feed.items()
        }
        with placing_outputs(on_device and self.gpu is not None):
            return self.run(names, feed, options)

    def end_profiling(self) -> str:
        trace, self.trace = self.trace, None
        vars(self).pop("_observed", None)
        return trace.write() if trace else ""

    def __reduce__(self) -> tuple[Any, ...]:
        """A profile and a stream stay in their own process."""
        return Runner, (self.model,)

    def _run_watched(
        self, names: Iterable[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        if options:
            require_running(options)
        if trace := self.trace:
            model = self._observed
            with trace.span("model_run"):
                return model.run(names, feed)
        if options:
            with stopped_by(options):
                return self._stoppable.run(names, feed)
        return self.model.run(names, feed)

    @cached_property
    def _stoppable(self) -> Model:
        engine = self.model._engine
        return Model(engine.with_hooks(stop_hook)) if isinstance(engine, Executable) else self.model

    @cached_property
    def _observed(self) -> Model:
        engine, trace = self.model._engine, self.trace
        if not isinstance(engine, Executable) or trace is None:  # it has no kernels of its own
            return self.model
        hook = StepHook(engine.artifact, lambda step, _: trace.add("Node", *labels[step]))
        labels = list(map(_label, hook.steps))
        return Model(engine.with_hooks(hook))


def _label(step: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A fused kernel is named after all its nodes."""
    names = "+".join(node["name"] or node["output"] for node in step["nodes"]) or step["kernel"]
    operators = "+".join(node["op_type"] for node in step["nodes"])
    return f"{names}_kernel_time", {"op_name": operators, "kernel": step["kernel"]}
