"""`InferenceSession`: a compiled model behind ONNX Runtime's methods."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onnxc.errors import Error, InputError, ModelError
from onnxc.ort import providers as known
from onnxc.ort.binding import IOBinding
from onnxc.ort.exceptions import also, from_loading
from onnxc.ort.opening import local_path, open_model
from onnxc.ort.options import RunOptions, SessionOptions
from onnxc.ort.running import Runner
from onnxc.ort.tracing import Trace
from onnxc.ort.values import OrtValue
from onnxc.runtime.tensors import TensorInfo, onnx_type


class NodeArg:
    """The name, type and shape of an input or an output."""

    def __init__(self, info: TensorInfo) -> None:
        self.name, self.type, self._shape = info.name, onnx_type(info), info.shape

    @property
    def shape(self) -> list[int | str | None]:
        """A new list, since packages change it."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Takes an ONNX model or an artifact. Only the first session for a model compiles it.

    Its attributes have the names of ONNX Runtime's. Packages read those, and their subclasses
    feel free to use any other.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[known.Provider] | None = None,
        provider_options: Sequence[known.Settings] | None = None,
        **tuning: Any,
    ) -> None:
        self._model_path: str | None = None
        self._model_bytes: bytes | None = None
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = local_path(os.fsdecode(path_or_bytes))
        elif isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._model_bytes = bytes(path_or_bytes)
        else:
            kind = type(path_or_bytes).__name__
            raise also(ModelError(f"expected a model's path or its bytes, got {kind}"), TypeError)
        self._sess_options = sess_options or SessionOptions()
        if not isinstance(self._sess_options, SessionOptions):
            kind = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise also(InputError(f"expected onnxc's SessionOptions, got {kind}"), TypeError)
        self._create_inference_session(providers, provider_options)

    def _create_inference_session(
        self,
        providers: Sequence[known.Provider] | None,
        provider_options: Sequence[known.Settings] | None,
    ) -> None:
        options = self._sess_options
        source = Path(self._model_path or "") if self._model_bytes is None else self._model_bytes
        if not providers:
            providers, provider_options = options._providers, None
        wanted = known.requested(providers, provider_options)
        trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        try:
            with trace.span("session_initialization") if trace else nullcontext():
                provider, device, model, facts = open_model(source, options, wanted)
        except Error as error:
            raise from_loading(error) from error.__cause__
        self._sess = Runner(model, trace, known.callers_stream(provider, wanted.get(provider, {})))
        self._providers = list(known.requested([provider]))
        self._provider_options = {
            name: known.settings_in_use(name, device) for name in self._providers
        }
        self._inputs_meta = list(map(NodeArg, model.inputs))
        self._outputs_meta = list(map(NodeArg, model.outputs))
        self._overridable_initializers = [
            NodeArg(x) for x in self._sess.inputs.values() if x.name in model._defaults
        ]
        header = facts["header"]
        self._model_meta = ModelMetadata(
            **header | {"custom_metadata_map": dict(header["custom_metadata_map"])}
        )
        self._profiling_start_time_ns = trace.start_time_ns if trace else 0

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        return self._sess.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the outputs, `user_data`, and an error's text or ""."""
        for x in self._inputs_meta:
            if x.name not in input_feed and not x.type.startswith("optional"):
                raise InputError(f"input {x.name!r} is missing")
        runner, names, feed = self._sess, list(output_names or ()), dict(input_feed)

        def run() -> None:
            try:
                outputs, failure = runner.run(names, feed, run_options), ""
            except Exception as error:  # the caller waits for its callback, whatever happens
                outputs, failure = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, failure)
            except Exception:
                logging.getLogger("onnxc").exception("the callback of run_async failed")

        _executor(os.getpid()).submit(run)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = list(output_names or self._sess.outputs)
        feed = {name: value._contents for name, value in input_dict_ort_values.items()}
        outputs = self._sess.run_values(names, feed, run_options, on_device=False)
        return [OrtValue(x, self._sess.outputs[name]) for name, x in zip(names, outputs)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self._sess, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[known.Provider] | None = None,
        provider_options: Sequence[known.Settings] | None = None,
    ) -> None:
        self._create_inference_session(providers, provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never tried again with another provider."""

    enable_fallback = disable_fallback

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """These only tune a provider."""

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: object, *, error_on_invalid: bool = False) -> None:
        """onnxc chooses its kernels when it compiles."""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Write the profile, and return its file's name, or "" if there is none."""
        return self._sess.end_profiling()


@cache
def _executor(process: int) -> Executor:
    """There is one for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="onnxc")
