"""An artifact's code, linked into this process, with a workspace for each running call."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from onnxc.errors import ArtifactError, InputError, TargetError
from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.native import linking, system
from onnxc.runtime.python_steps import calling
from onnxc.runtime.python_steps.steps import PythonPart
from onnxc.runtime.tensors import TensorInfo, converted
from onnxc.runtime.workspace import Workspace

# Prepares each new workspace: it may replace the services in its `call`, and wrap its `invoke`.
Hook = Callable[[Workspace], None]


class Executable:
    """The engine of a model that has one artifact. The first call links the code."""

    def __init__(
        self,
        artifact: Artifact,
        threads: int | None = None,
        hooks: Sequence[Hook] = (),
        device: int = 0,
    ) -> None:
        self.device = device_number(device, artifact.target)
        artifact.block.whole()  # a model never depends on the files that it was compiled from
        self.artifact, self._hooks = artifact, hooks
        self.inputs, self.outputs = artifact.inputs, artifact.outputs
        self.defaults = artifact.defaults
        self.requested_threads, self.threads = threads, thread_count(threads)
        self.python = PythonPart.read(artifact.python) if artifact.python else None
        self._idle: list[Workspace] = []
        self._linked: linking.Library | None = None
        self._draws = ctypes.c_int64()

    def with_hooks(self, *hooks: Hook) -> Executable:
        """Return a twin with more hooks, which shares the code, the weights and the draws."""
        twin = Executable(
            self.artifact, self.requested_threads, [*self._hooks, *hooks], self.device
        )
        twin._linked, twin._draws = self._library, self._draws
        return twin

    def __str__(self) -> str:
        return f" for {self.artifact.arch}"

    def default(self, info: TensorInfo) -> Any:
        return self.artifact.default(info)

    def invoke(self, arrays: Sequence[Any]) -> list[Any]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._workspace()
        result = workspace.invoke(*arrays)
        if type(result) is not list:
            result = self._recover(workspace, result, arrays)
        self._idle.append(workspace)
        return result

    def _workspace_type(self) -> Callable[..., Workspace]:
        if self.artifact.device:
            kind = import_module("onnxc.runtime.cuda.workspace").DeviceWorkspace
            return partial(kind, ordinal=self.device)
        return Workspace

    def _workspace(self) -> Workspace:
        artifact, python = self.artifact, self.python
        compiled = calling.as_compiled(artifact, python) if python else artifact
        workspace = self._workspace_type()(compiled, self._library, self.threads, self._draws)
        if python:
            workspace.invoke = calling.with_python_steps(
                workspace.invoke, workspace.call, artifact, python
            )
        for hook in self._hooks:
            hook(workspace)
        return workspace

    def _recover(self, workspace: Workspace, status: Any, arrays: Sequence[Any]) -> list[Any]:
        """Convert the inputs and try again, or raise what a status stands for."""
        if status == abi.Status.WRONG_SHAPE:
            status = workspace.invoke(*map(converted, arrays, self.artifact.inputs))
            if isinstance(status, list):
                return status
        if status == abi.Status.OUT_OF_MEMORY:
            raise MemoryError("there is not enough memory to run the model on these inputs")
        raise InputError(self.artifact.failures[status - 1].format(*workspace.call.details))

    @property
    def _library(self) -> linking.Library:
        """A `cached_property` would hold a lock meanwhile, which a forked child never gets back."""
        if self._linked is None:
            if obstacle := self.artifact.obstacle():
                raise TargetError(f"the model {obstacle}")
            try:
                library = linking.Library(self.artifact.host_objects, [abi.ENTRY])
            except RuntimeError as error:
                raise ArtifactError(f"the model's code cannot be linked: {error}") from error
            self._linked = self._linked or library
        return self._linked


def device_number(device: int, target: str) -> int:
    """Whether there is such a GPU shows at the first call, since compiling needs none."""
    if not (hasattr(device, "__index__") and device >= 0):
        raise InputError(f"device must be a GPU's number, from 0, got {device!r}")
    if device and target != CUDA:
        raise InputError(f"device={device} chooses a GPU, and the model's target is {target}")
    return operator.index(device)


def thread_count(threads: int | None) -> int:
    """None and 0 mean one thread for each core."""
    if threads is not None and not (hasattr(threads, "__index__") and threads >= 0):
        raise InputError(f"threads must be a positive integer or None, got {threads!r}")
    return min(operator.index(threads or system.default_threads()), abi.MOST_THREADS)
