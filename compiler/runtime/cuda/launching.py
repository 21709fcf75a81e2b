"""Launch a call's commands on a GPU, as one CUDA graph once their order has been seen before.

A graph belongs to an order of kernels, and not to their arguments. Before it is replayed, the nodes
whose sizes or addresses have changed are updated. So one graph serves a cache of any length, and
tensors at any address, and no schedule has to know.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Sequence
from ctypes import addressof, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from onnxc.runtime.cuda.device import Copy, KernelInfo
from onnxc.runtime.cuda.driver import Context
from onnxc.runtime.native import linking
from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.tensors import Array

MOST_GRAPHS = 16
_DRIVER_FUNCTIONS = (
    "cuLaunchKernel",
    "cuMemcpyDtoDAsync",
    "cuGraphAddKernelNode",
    "cuGraphAddMemcpyNode",
    "cuGraphExecKernelNodeSetParams",
    "cuGraphExecMemcpyNodeSetParams",
)
_ForEach = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p)


class _Kernel(ctypes.Structure):
    """A `CUDA_KERNEL_NODE_PARAMS`, and then the size of the arguments."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", c_void_p),
        ("unused", c_void_p * 3),
        ("argument_bytes", c_int64),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        ("commands", c_void_p),
        *((name, c_int64) for name in ("count", "width")),
        *((name, c_void_p) for name in ("kernels", "copy", "arguments", "stream", "context")),
        *((name, c_void_p) for name in ("graph", "executable", "nodes", "known")),
    )


class _Graph:
    """`known` are the commands that the executable has now. The nodes belong to `handle`."""

    executable: Any

    def __init__(self, context: Context, commands: Array) -> None:
        driver = context.driver
        self.handle = context.tie(self, driver.cuGraphDestroy, driver.cuGraphCreate(0))
        self.nodes, self.known = (c_void_p * len(commands))(), commands.copy()


class Launcher:
    """The launches of one stream. `functions` are the driver's handles for the `kernels`."""

    def __init__(
        self, context: Context, kernels: Sequence[KernelInfo], functions: Sequence[Any], stream: Any
    ) -> None:
        self._context, self._driver, self._stream = context, context.driver, stream
        self._library = _library(*map(self._driver.address_of, _DRIVER_FUNCTIONS))
        self._for_each = _ForEach(self._library["onnxc_for_each"])
        self._graphs: OrderedDict[bytes, _Graph | None] = OrderedDict()  # None if seen only once
        # The driver takes an array of pointers to a kernel's arguments.
        most = max(kernel.arguments for kernel in kernels) if kernels else 0
        arguments = (c_int64 * most)()
        pointers = (c_void_p * most)(*(addressof(arguments) + 8 * n for n in range(most)))
        described = (_Kernel * len(kernels))()
        for entry, kernel, function in zip(described, kernels, functions):
            entry.function, entry.grid, entry.block = (
                int(function),
                (1, 1, 1),
                (kernel.threads, 1, 1),
            )
            entry.shared_bytes, entry.argument_bytes = kernel.shared_bytes, 8 * kernel.arguments
            entry.parameters = addressof(pointers)
        copy = self._driver.described(Copy(0, 0, 0))
        self._keeps = arguments, pointers, described, copy
        self._batch = _Batch(
            kernels=addressof(described),
            copy=copy.getPtr(),
            arguments=addressof(arguments),
            stream=int(stream),
            context=int(context.handle),
        )

    def run(self, commands: Array) -> None:
        batch = self._batch
        batch.commands, (batch.count, batch.width) = commands.ctypes.data, commands.shape
        if len(commands) > 1 and (graph := self._graph_for(commands)):
            self._driver.cuGraphLaunch(graph.executable, self._stream)
        else:
            self._driver.check("a launch", self._each("launch"))

    def _graph_for(self, commands: Array) -> _Graph | None:
        order, graphs = commands[:, 0].tobytes(), self._graphs
        is_repeated = order in graphs
        graph = graphs.pop(order, None)  # so that one that is only partly updated is never kept
        if graph:
            graph = self._updated(graph)
        elif is_repeated:
            graph = self._recorded(commands)
        graphs[order] = graph
        if len(graphs) > MOST_GRAPHS:
            graphs.popitem(last=False)
        return graph

    def _recorded(self, commands: Array) -> _Graph:
        """It is built node by node, since other threads' calls could break a stream's capture."""
        driver, graph = self._driver, _Graph(self._context, commands)
        self._batch.graph, self._batch.nodes = int(graph.handle), addressof(graph.nodes)
        driver.check("adding a graph's node", self._each("add_node"))
        executable = driver.cuGraphInstantiate(graph.handle, 0)
        graph.executable = self._context.tie(graph, driver.cuGraphExecDestroy, executable)
        return graph

    def _updated(self, graph: _Graph) -> _Graph | None:
        """The driver may refuse, as for a copy from another kind of memory. Launches then do."""
        batch = self._batch
        batch.executable, batch.nodes = int(graph.executable), addressof(graph.nodes)
        batch.known = graph.known.ctypes.data
        return None if self._each("update_node") else graph

    def _each(self, action: str) -> int:
        return int(self._for_each(addressof(self._batch), self._library[f"onnxc_{action}"]))


@cache
def _library(*functions: int) -> linking.Library:
    code = host_code(Path(__file__).with_suffix(".ll").read_text("utf-8"))
    return linking.Library([code], imports=dict(zip(_DRIVER_FUNCTIONS, functions)))
