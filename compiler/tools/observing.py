"""Hooks that call a Python function after each step of a compiled model."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import Stream
from onnxc.runtime.cuda.workspace import DeviceWorkspace
from onnxc.runtime.native import linking
from onnxc.runtime.python_steps.calling import StepService
from onnxc.runtime.python_steps.steps import PythonPart
from onnxc.runtime.workspace import Workspace

Words = Any  # a ctypes pointer to the kernel's arguments, laid out as `Kernel` says
KernelObserver = Callable[[int, Words], None]

_Service = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)
)


class KernelHook:
    """Tells an observer the number of each kernel that has run. What it raises ends the call."""

    def __init__(self, observer: KernelObserver) -> None:
        self._observer = observer
        self._stream: Stream | None = None

    def __call__(self, workspace: Workspace) -> None:
        invoke, raised = workspace.invoke, list[BaseException]()

        def observe(call: int, step: int, words: Words) -> bool:
            try:
                self._observer(step, words)
            except BaseException as error:  # it cannot pass through native code
                raised.append(error)
            return bool(raised)

        service = _Service(observe)

        def observed(*arrays: Any, _keeps: object = service) -> Any:
            result = invoke(*arrays)
            if raised:
                raise raised.pop()
            return result

        workspace.call.observe, workspace.invoke = linking.address_of(service), observed
        self._stream = workspace.services.stream if isinstance(workspace, DeviceWorkspace) else None

    @contextmanager
    def memory(self, address: int, size: int) -> Iterator[memoryview]:
        """Let the observer read and change a kernel's buffer, even if that is on a device."""
        if self._stream is None:
            yield memoryview((ctypes.c_byte * size).from_address(address))
            return
        self._stream.download(copy := np.empty(size, np.uint8), address)
        self._stream.synchronize()
        yield copy.data
        self._stream.upload(address, copy)
        self._stream.synchronize()


class StepHook:
    """Tells an observer of kernels, and of the steps in Python, whose time would else be theirs.

    `steps` describes all that it hears of, with the kernels first.
    """

    def __init__(self, artifact: Artifact, observer: KernelObserver) -> None:
        self._observer = observer
        self.steps: list[dict[str, Any]] = list(artifact.notes["steps"])
        self._kernel_count, self._has_final_steps = len(self.steps), False
        if artifact.python:
            python, origins = (
                PythonPart.read(artifact.python),
                artifact.notes.get("python_nodes", {}),
            )
            self._has_final_steps = bool(python.final_steps)
            for group in *([step] for step in python.steps), list(python.final_steps.values()):
                nodes = [origins[step.node] for step in group if step.node in origins]
                self.steps += [{"kernel": "python", "nodes": nodes}] if group else []

    def __call__(self, workspace: Workspace) -> None:
        KernelHook(self._observer)(workspace)
        invoke, observe, service = workspace.invoke, _Service(workspace.call.observe), None
        if workspace.call.python_step:
            run = StepService(workspace.call.python_step)

            def run_observed(call: int, step: int, *tensors: Any) -> Any:
                return run(call, step, *tensors) or observe(call, self._kernel_count + step, None)

            service = StepService(run_observed)
            workspace.call.python_step = linking.address_of(service)

        def finishing(*arrays: Any, _keeps: object = service) -> Any:
            result = invoke(*arrays)
            if self._has_final_steps and type(result) is list:
                self._observer(len(self.steps) - 1, None)
            return result

        workspace.invoke = finishing
