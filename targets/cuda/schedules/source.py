"""Write the source of one block of threads: its place in the grid, and its shared memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from onnxc.codegen.kernels.expressions import type_name
from onnxc.codegen.kernels.kernel import Function, Kernel
from onnxc.codegen.kernels.source import Source
from onnxc.ir.dtypes import DType
from onnxc.ir.expr import Lookup
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Call, Index, Size
from onnxc.ir.symbolic.indexing import Flattener, loop_variables, unravel
from onnxc.ir.symbolic.polynomial import bounds
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import WARP, KernelInfo
from onnxc.targets.cuda.arch import WIDEST_ACCESS

_TYPICAL_TOKENS = 128
_COUNTERS = "counters"


@dataclass(frozen=True)
class BlockFunction(Function):
    """What each of a block's `threads` runs. It never writes the buffers in `read_only`.

    If it `looks_up`, then where it reads or writes depends on the contents of a tensor.
    """

    threads: int
    shared_bytes: int
    read_only: tuple[int, ...]
    looks_up: bool

    @property
    def info(self) -> KernelInfo:
        return KernelInfo(
            self.symbol, self.threads, self.shared_bytes, len(self.buffers), self.sizes
        )

    @property
    def has_counters(self) -> bool:
        """Whether its last parameter is the stream's counters."""
        return self.parameters[-1] == _COUNTERS


class BlockSource(Source):
    """A kernel's tasks are its blocks, and its scratch buffers belong to the whole grid.

    The kernels of one node share a flattener. A flat buffer that it does not know is scratch.
    """

    task_parameters: tuple[str, ...] = ()

    def __init__(
        self, outputs: Sequence[Value], overwrites: Mapping[Value, Value], flatten: Flattener
    ) -> None:
        super().__init__(outputs, overwrites)
        self.flatten = flatten
        self.threads = 0
        self.thread: Size = 0
        self._grid: Size = 0
        self._shared: dict[Value, str] = {}
        self._shared_used = self._shared_bytes = 0
        self._looks_up = False

    def open_grid(self, threads: int, *variables: Size) -> None:
        """Have one block for each point of the variables."""
        loops = loop_variables(variables)
        self.threads, self._grid = threads, dims.product(loop.extent for loop in loops)
        self.thread = self.named("thread", threads, "thread_index()")
        block = "block_index()"
        for loop in loops[:0:-1]:  # a grid's size fits 32 bits, so each of its factors does
            extent = self.size(loop.extent)
            self.named(loop, 0, f"mod32({block}, {extent})")
            block = self.assign("block", f"div32({block}, {extent})")
        if loops:
            self.named(loops[0], 0, block)

    def remember(self, key: Hashable, name: str) -> str:
        self._looks_up |= isinstance(key, Lookup)
        return super().remember(key, name)

    def named(self, name: str | Index, extent: Size, text: str) -> Size:
        """Define an index by Python text."""
        index = name if isinstance(name, Index) else Index(name, extent)
        self.line(f"{self.remember(index, index.text)} = {text}")
        return index.dim

    def locate(self, loops: Sequence[Index], point: Size) -> None:
        """Define the variables of some loops, given the number of their point."""
        for loop, position in zip(loops, unravel(point, tuple(loop.extent for loop in loops))):
            self.define(loop, position)

    def below(self, *pairs: tuple[Size, Size]) -> AbstractContextManager[None]:
        """Open a block for the threads where each position is less than its limit."""
        tests = self.tests(*pairs)
        return self.block(f"if {' and '.join(tests)}") if tests else self.scope()

    def tests(self, *pairs: tuple[Size, Size]) -> list[str]:
        """Return a comparison for each position that may not be less than its limit."""
        return [
            f"{self.size(position)} < {self.size(limit)}"
            for position, limit in pairs
            if not dims.at_most(position + 1, limit)
        ]

    @contextmanager
    def in_turns(self, name: str, count: Size, member: Size, team: Size) -> Iterator[Size]:
        """Deal `range(count)` out to the members of a team. Yield what this one has now."""
        turns = dims.ceil_div(count, team)
        if count % team != 0 and turns != 1:
            # Without a test in the loop, the loads of several turns can be under way at once.
            turns = self.let("turns", dims.ceil_div(count + team - member, team) - 1)
        with self.loop(turn := dims.index(f"{name}_turn", turns)):
            position = self.let(name, turn * team + member)
            with self.below((position, count)) if turns == 1 else self.scope():
                yield position

    @contextmanager
    def _hinted(self, variable: Size, hint: str) -> Iterator[None]:
        with self.loop(variable):
            yield
            if not isinstance(variable, int):
                self.line(f"{hint}()")

    def unrolled(self, variable: Size) -> AbstractContextManager[None]:
        """Open a loop of a fixed length, which NVVM is to unroll however long its body is."""
        return self._hinted(variable, "unroll")

    def rolled(self, variable: Size) -> AbstractContextManager[None]:
        """Open a loop that is never unrolled, which would take more registers than there are."""
        return self._hinted(variable, "keep_rolled")

    def barrier(self) -> None:
        self.line("barrier()")

    def counters(self) -> str:
        self.task_parameters = (_COUNTERS,)
        return _COUNTERS

    def shared(self, stem: str, dtype: DType, size: int) -> Value:
        """Return a flat buffer that each block has for itself."""
        buffer, start = Value(dtype, (size,)), self._shared_used
        self._shared[buffer] = self.assign(
            stem, f'shared_array("{type_name(dtype)}", {size}, {start})'
        )
        self._shared_used += size * dtype.itemsize + -size * dtype.itemsize % WIDEST_ACCESS
        self._shared_bytes = max(self._shared_bytes, self._shared_used)
        return buffer

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Later buffers reuse the shared memory of those made within, so a barrier must follow."""
        used = self._shared_used
        with self.scope():
            yield
        self._shared_used = used

    def buffer(self, twin: Value) -> str:
        if twin in self._shared:
            return self._shared[twin]
        if twin not in self.flatten.originals and twin not in self._scratch:
            self._scratch[twin] = self.fresh("scratch")
        return super().buffer(twin)

    def _call(self, call: Call) -> str:
        """A GPU has no instruction that divides: tell it when a cheap way will do."""
        if call.function not in ("//", "%"):
            return super()._call(call)
        (dividend, divisor), is_quotient = call.arguments, call.function == "//"
        left, right = map(self.size, call.arguments)
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            left = left if left.isidentifier() else f"({left})"
            return (
                f"{left} >> {divisor.bit_length() - 1}"
                if is_quotient
                else f"{left} & {divisor - 1}"
            )
        lows, highs = zip(bounds(dividend), bounds(divisor))
        if min(lows) < 0:
            return super()._call(call)
        return (
            f"{'div' if is_quotient else 'mod'}{32 if max(highs) < 2**32 else 64}({left}, {right})"
        )

    def launch(self, name: str, when: Size = 1) -> Kernel:
        """Return the kernel, which has no blocks unless `when` is 1."""
        kernel = self.finish(name, self._grid * when, 0)
        written = {*self._outputs, *self._overwrites.values()}
        read_only = tuple(n for n, value in enumerate(kernel.buffers) if value not in written)
        fields: dict[str, Any] = vars(kernel.function) | {
            "threads": self.threads,
            "read_only": read_only,
            "looks_up": self._looks_up,
        }
        return replace(kernel, function=BlockFunction(**fields, shared_bytes=self._shared_bytes))


def parallelism(size: Size) -> int:
    """Guess how much work there is to spread. Too little costs more than too much, so guess low."""
    smallest = dims.evaluate(size, lambda symbol: int(min(max(1, symbol.low), symbol.high)))
    # A large factor is likely to be the size of an image, and the rest of it the batch.
    return smallest if smallest >= WARP else max(min(dims.typical(size), _TYPICAL_TOKENS), 1)


def power_of_two(number: int, low: int, high: int) -> int:
    """Return the first power of two that is at least the number, within limits."""
    return min(max(1 << max(number - 1, 0).bit_length(), low), high)
