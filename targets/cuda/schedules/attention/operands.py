"""Move tiles of the queries, the keys and the values to shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxc.codegen.kernels.expressions import type_name
from onnxc.codegen.kernels.nests import extent_of
from onnxc.ir.expr import Expr, Load, Rewriter, binding, lookups_in
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import stride_along, unravel
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.lanes import ThreadEmitter
from onnxc.targets.cuda.schedules.source import BlockSource


class Operand:
    """A matrix, of which shared memory has a tile. Beyond the matrix, a tile has zeros.

    The tile's lines are an odd multiple of 16 bytes apart, so eight of them share no bank.
    """

    def __init__(
        self,
        source: BlockSource,
        name: str,
        expr: Expr,
        loops: tuple[Sequence[Index], Sequence[Index]],
        shape: tuple[int, int],
        slot_of: Callable[[Size], Size] = lambda line: line,
    ) -> None:
        """`loops` are those of the lines and the features. `slot_of` permutes the lines."""
        self._source, self._shape, self._slot_of = source, shape, slot_of
        self._extents = [extent_of(tuple(group)) for group in loops]
        self._line, self._feature = map(Index, ("line", "feature"), self._extents)
        places: dict[Atom, Size] = {
            loop: position
            for group, whole in zip(loops, (self._line, self._feature))
            for loop, position in zip(group, unravel(whole.dim, tuple(x.extent for x in group)))
        }
        self._expr, self.dtype = Rewriter(places)(expr), expr.dtype
        self.run = WIDEST_ACCESS // self.dtype.itemsize
        self.pitch = shape[1] + self.run
        self._buffer = source.shared(name, self.dtype, shape[0] * self.pitch)

    def corner(self, slot: Size, feature: Size) -> Size:
        """Name a place of this thread's, from which others are counted."""
        return self._source.let("corner", slot * self.pitch + feature)

    def at(self, slot: Size, feature: Size, corner: Size = 0) -> str:
        """Return the arguments that address an element of the tile."""
        place = self._source.size(corner + slot * self.pitch + feature)
        return f"{self._source.buffer(self._buffer)}, {place}"

    def _offset(self) -> Size | None:
        is_plain = isinstance(self._expr, Load) and not lookups_in(*self._expr.sizes)
        return self._expr.sizes[0] if is_plain else None

    def _longest_run(self) -> int:
        """Return how many features one instruction can move."""
        if (offset := self._offset()) is None or stride_along(offset, self._feature) != 1:
            return 1
        sizes = offset - self._feature.dim, self._feature.extent
        return next((n for n in (self.run, self.run // 2) if all(x % n == 0 for x in sizes)), 1)

    def fetch(self, top: Size, left: Size, copies_async: bool) -> None:
        """Start to bring in the tile with this corner."""
        source, (height, width), run = self._source, self._shape, self._longest_run()
        offset, across = self._offset(), width // run
        is_transposed = run == 1 and offset is not None and stride_along(offset, self._line) == 1
        turn = dims.index("turn", -(-height * across // source.threads))
        piece = turn * source.threads + source.thread
        line, feature = piece // across, piece % across * run
        if is_transposed:
            line, feature = piece % height, piece // height
        at = top + line, left + feature
        element = Rewriter(binding([self._line.dim, self._feature.dim], at))(self._expr)
        tests = [
            self._exists(position, extent, turn)
            for position, extent in zip(at, self._extents)
            if not dims.at_most(position + 1, extent)
        ]
        with source.loop(turn), source.below((piece, height * across)):
            target = self.at(self._slot_of(line), feature)
            exists = " & ".join(f"({source.size(step)} < {room})" for step, room in tests) or "1"
            if run > 1 and copies_async:
                source.line(f"copy_async({target}, {self._origin(element)}, {run}, {exists})")
                return
            value = source.assign("fetched", f"spread({type_name(self.dtype)}(f32(0)), {run})")
            with source.block(f"if {exists}") if tests else source.scope():
                if run > 1:
                    source.line(f"{value} = load({self._origin(element)}, {run})")
                else:
                    source.line(f"{value} = {ThreadEmitter(source).values([element])[0]}")
            source.line(f"store({target}, {run}, {value})")

    def _exists(self, position: Size, extent: Size, turn: Size) -> tuple[Size, str]:
        """Return how far a position moves with the turns, and its room. That takes one register."""
        first = Rewriter(binding([turn], [0])).size(position)
        return position - first, self._source.assign("room", self._source.size(extent - first))

    def _origin(self, element: Expr) -> str:
        assert isinstance(element, Load)
        return f"{self._source.buffer(element.source)}, {self._source.size(element.indices[0])}"
