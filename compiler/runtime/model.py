"""A compiled model, ready to call."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Protocol

from onnxc import hub
from onnxc.errors import ArtifactError, InputError
from onnxc.runtime.artifact import Artifact, parse_artifact, read_artifact
from onnxc.runtime.executable import Executable
from onnxc.runtime.executable import thread_count as thread_count
from onnxc.runtime.frames import frame_feed, is_frame
from onnxc.runtime.tensors import OPTIONAL, TensorInfo, containers


class Engine(Protocol):
    """What runs a model's calls: an `Executable`, or a compiler that makes them on demand."""

    @property
    def inputs(self) -> Sequence[TensorInfo]: ...

    @property
    def outputs(self) -> Sequence[TensorInfo]: ...

    @property
    def defaults(self) -> Collection[str]:
        """The names of the inputs that a call may leave out."""

    @property
    def artifact(self) -> Artifact: ...

    def default(self, info: TensorInfo) -> Any: ...

    def invoke(self, arrays: Sequence[Any]) -> list[Any]:
        """Return all the outputs, given all the inputs in order."""


class Model:
    """Made by `onnxc.compile` and `onnxc.load`. Any number of threads may call it at once."""

    def __init__(
        self, code: Artifact | Engine, threads: int | None = None, device: int = 0
    ) -> None:
        engine = Executable(code, threads, device=device) if isinstance(code, Artifact) else code
        self._engine = engine
        self._inputs, self._outputs, self._defaults = engine.inputs, engine.outputs, engine.defaults
        self._names = [x.name for x in engine.inputs]
        self._positions = {x.name: position for position, x in enumerate(engine.outputs)}
        self._invoke, self._pick = engine.invoke, _picker(self._names)

    @property
    def _artifact(self) -> Artifact:
        return self._engine.artifact

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that a call must give. Those with a stored default are left out."""
        return [x for x in self._inputs if x.name not in self._defaults]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._outputs)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Return the only output, or a tuple of them. A data frame may stand for the inputs."""
        if named or len(arrays) != len(self._names) or (len(arrays) == 1 and is_frame(*arrays)):
            outputs = self._invoke(self._ordered(self._feed(arrays, named)))
        else:
            outputs = self._invoke(arrays)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Return the named outputs, or all of them, as ONNX Runtime does."""
        is_plain = type(input_feed) is dict and len(input_feed) == len(self._names)
        try:
            arrays = self._pick(input_feed) if is_plain else None
        except KeyError:
            arrays = None
        outputs = self._invoke(arrays or self._ordered(input_feed))
        if not output_names:
            return outputs
        names = [output_names] if isinstance(output_names, str) else output_names
        return [outputs[self._position(name)] for name in names]

    def save(self, path: str | os.PathLike[str]) -> None:
        self._artifact.save(path)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{x.name!r}: {x}" for x in side) for side in (self.inputs, self.outputs)
        )
        return f"<onnxc.Model ({inputs}) -> ({outputs}){self._engine}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(engine := self._engine, Executable):
            contents = b"".join(engine.artifact.chunks())
            return _unpickled, (contents, engine.requested_threads, engine.device)
        return Model, (engine,)

    def _position(self, name: str) -> int:
        if name not in self._positions:
            raise InputError(f"there is no output {name!r}: the outputs are {[*self._positions]}")
        return self._positions[name]

    def _feed(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = [x.name for x in self.inputs]
        if len(arrays) > len(names):
            raise InputError(f"expected the {len(names)} inputs {names}, got {len(arrays)}")
        feed = dict(zip(names, arrays))
        if len(arrays) == 1 and is_frame(*arrays):
            feed = frame_feed(arrays[0], [x for x in self.inputs if x.name not in named]) or feed
        if repeated := feed.keys() & named.keys():
            raise InputError(f"input {repeated.pop()!r} is given both by position and by name")
        return {**feed, **named}

    def _ordered(self, feed: Mapping[str, Any]) -> list[Any]:
        if is_frame(feed):
            feed = frame_feed(feed, self.inputs)
        if not isinstance(feed, Mapping):
            raise InputError(f"expected a dictionary of inputs, got a {type(feed).__name__}")
        for name in feed:
            if name not in self._names:
                expected = [x.name for x in self.inputs]
                raise InputError(f"there is no input {name!r}: the inputs are {expected}")
        for x in self.inputs:
            if x.name not in feed and containers(x)[:1] != (OPTIONAL,):
                raise InputError(f"input {x.name!r} is missing: expected {x}")
        return [
            self._engine.default(x)
            if x.name in self._defaults and x.name not in feed
            else feed.get(x.name)
            for x in self._inputs
        ]


def _picker(names: Sequence[str]) -> Callable[[Mapping[str, Any]], Sequence[Any]]:
    """Return the fastest function that lists a feed's inputs in order."""
    if len(names) == 1:
        [name] = names
        return lambda feed: (feed[name],)
    return itemgetter(*names) if names else lambda _: ()


def load(
    path: str | os.PathLike[str], threads: int | None = None, mmap: bool = False, device: int = 0
) -> Model:
    """Read a saved model, and check it for damage.

    Args:
        threads: The most threads that one call uses. By default, one for each core.
        mmap: Map the weights instead of copying them, so that processes share them. The file
            must then not be written to while the model lives.
        device: The number of the GPU that a model for CUDA runs on.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"expected an artifact's path, got {type(path).__name__}")
    path = hub.resolve(path, suffixes=[hub.ARTIFACT])
    artifact = read_artifact(path, thread_count(threads), mapped=mmap)
    if obstacle := artifact.obstacle():
        raise ArtifactError(f"{os.fspath(path)!r} {obstacle}: compile it again with another arch")
    return Model(artifact, threads, device)


def _unpickled(contents: bytes, threads: int | None, device: int = 0) -> Model:
    return Model(parse_artifact(contents, "the pickled model"), threads, device)
