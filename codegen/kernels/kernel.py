"""A generated kernel, and what the host program must know to launch it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxc.ir.dtypes import DType
from onnxc.ir.graph import Node
from onnxc.ir.symbolic.dims import Shape, Size, Symbol
from onnxc.ir.values import Origin, Value

THREADS = Symbol("threads", "the number of threads", low=1, high=256)
CYCLES_PER_THREAD = 5_000  # less is done before another core's cache has the data


@dataclass(frozen=True)
class Function:
    """A Python function of buffers, then sizes, then the range of tasks to do.

    The last `scratch` buffers are private to a thread. Equal functions are compiled once.
    """

    name: str
    source: str
    buffers: tuple[DType, ...]
    scratch: int
    sizes: int

    @property
    def parameters(self) -> list[str]:
        return self.source.partition("(")[2].partition(")")[0].split(", ")

    @cached_property
    def symbol(self) -> str:
        return f"{self.name}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Kernel:
    """A function with its arguments. It returns 0, or n when an index of `faults[n - 1]` is bad.

    At run time it gets one array of words: the buffers, the scratch buffers of thread 0, the
    sizes, and the distance in bytes from one thread's scratch to the next one's.

    It gets a thread for every `CYCLES_PER_THREAD` of its `cycles`, which are a guess. `needs`
    say which of its target's shared routines it calls, and `plans` how its products were planned.

    A node may need `earlier` kernels to run before its last one. On a CPU they hand it `partials`,
    which are buffers that the graph does not have. On a device they share its scratch.
    """

    function: Function
    buffers: tuple[Value, ...]
    scratch: tuple[Value, ...]
    sizes: Shape
    tasks: Size
    cycles: Size
    faults: tuple[Origin, ...]
    needs: tuple[Hashable, ...]
    plans: tuple[str, ...]
    earlier: tuple[Kernel, ...] = ()
    partials: tuple[Value, ...] = ()

    @property
    def stages(self) -> tuple[Kernel, ...]:
        return (*self.earlier, self)


Schedule = Callable[[Node, Mapping[Value, Value]], Kernel]  # of a node, and what it overwrites
