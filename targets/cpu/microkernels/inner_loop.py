"""The loop of a microkernel, for one height and width of its tile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import product

from onnxc.ir.printer import short_type
from onnxc.targets.cpu.microkernels import large_pairs
from onnxc.targets.cpu.microkernels.tile_routines import Routine
from onnxc.targets.cpu.microkernels.tiles import SUMS_IN_FLIGHT, Tile

_UNROLLING = 4
_Totals = dict[tuple[int, int], str]  # a variable for each row and vector


class Loop(Routine):
    """Each step multiplies a word of every row with a row of the panel."""

    def __init__(self, tile: Tile, height: int, vectors: int, declarations: dict[str, None]):
        super().__init__(tile, declarations)
        self._height, self._vectors = height, vectors
        self._totals = self._zeros()
        self._offset, self._left = self.cell(), self.cell()
        self._panel = self.variable("ptr", "%panel")
        self._ahead = self.variable("ptr", self.value("inttoptr i64 %ahead to ptr"))
        has_masks = tile.method == "saturating" and tile.reads_marks(height)
        self._masks = self.variable("ptr", "%marks") if has_masks else None

    def written(self) -> str:
        tile, sums = self.tile, self.sums
        spills = {
            total: self.at("%sums", row * tile.row_bytes + column * tile.vector_bytes)
            for (row, column), total in self._totals.items()
        }
        self._all_taps()
        self._finish()
        with self.unless(self.compare("eq", "%resume", 0)):
            for total, spill in spills.items():
                self.store(sums, total, self.plus(self.load(sums, spill), self.load(sums, total)))
        for total, spill in spills.items():
            self.store(sums, spill, self.load(sums, total))
        return self.function(f"multiply{self._height}x{self._vectors}")

    def _zeros(self) -> _Totals:
        places = product(range(self._height), range(self._vectors))
        return {place: self.variable(self.sums, "zeroinitializer") for place in places}

    def _finish(self) -> None:
        """Turn the totals into the sums of each row, if the steps keep them in another form."""

    def _all_taps(self) -> None:
        with self.counting("%taps") as tap:
            self._tap(self.row_starts(tap, self._height))

    def _tap(self, rows: Sequence[str]) -> None:
        self.store("i64", self._offset, "%skipped")
        if self.tile.is_depthwise:
            self._trip(1, rows)
            return
        self.store("i64", self._left, "%depth")
        chains = min(SUMS_IN_FLIGHT // len(self._totals), _UNROLLING)
        if chains > 1 and self.tile.method == "native":
            with self.unless(self.compare("ne", "%others", 0)):
                self._interleaved_trips(chains, rows)
        if self.tile.form == "dense" and self._unrolling() > 1:
            self._trips(self._unrolling(), rows)
        self._trips(1, rows)

    def _unrolling(self) -> int:
        """Return the steps in one trip of a dense tile.

        Masked steps are long already. On Arm, LLVM would load so far ahead that the sums spill.
        """
        return 1 if self._masks or self.tile.registers.is_arm else _UNROLLING

    def _trips(self, steps: int, rows: Sequence[str]) -> None:
        with self._each_trip(steps):
            self._trip(steps, rows)

    def _interleaved_trips(self, count: int, rows: Sequence[str]) -> None:
        """Steps take turns among several sets of totals, so that none waits for the one before."""
        chains = [self._totals, *(self._zeros() for _ in range(count - 1))]
        with self._each_trip(_UNROLLING):
            for step in range(_UNROLLING):
                self._step(step, rows, chains[step % count])
        for place, total in self._totals.items():
            parts = (self.load(self.sums, chain[place]) for chain in chains)
            self.store(self.sums, total, reduce(self.plus, parts))

    @contextmanager
    def _each_trip(self, steps: int) -> Iterator[None]:
        with self.until(lambda: self.compare("slt", self.load("i64", self._left), steps)):
            left = self.load("i64", self._left)
            self.store("i64", self._left, self.value(f"sub i64 {left}, {steps}"))
            yield

    def _trip(self, steps: int, rows: Sequence[str]) -> None:
        for step in range(steps):
            self._step(step, rows, self._totals)

    def _step(self, step: int, rows: Sequence[str], totals: _Totals) -> None:
        offset, weights = self._next_words(1), self._next_weights(step)
        if self._masks:
            weights = large_pairs.without_large_pairs(self, self._masks, weights)
        for row, start in enumerate(rows):
            address = self.at(start, offset)
            if self.tile.is_depthwise:
                factors = [self._row_vector(address, column) for column in range(self._vectors)]
            else:
                factors = [self.broadcast_from(address)] * self._vectors
            for column, (factor, weight) in enumerate(zip(factors, weights)):
                self.multiply_add(totals[row, column], factor, weight, bool(self._masks))

    def _next_words(self, steps: int) -> str:
        """Return how far into each row the next steps start, and move past them."""
        offset = moved = self.load("i64", self._offset)
        for _ in range(steps):
            moved = self.value(f"add i64 {moved}, {self.tile.steps[0]}")
        self.store("i64", self._offset, moved)
        return offset

    def _next_weights(self, step: int) -> list[str]:
        panel = self._next_panel_row(step)
        return [self._vector(panel, column, "sext") for column in range(self._vectors)]

    def _next_panel_row(self, step: int) -> str:
        """Return where the panel's next row is, for the given step of a trip."""
        tile = self.tile
        panel = self.advanced(self._panel, tile.steps[1])
        ahead = self.advanced(self._ahead, "%ahead_step")
        if tile.form != "strided" and step * tile.row_bytes % 256 == 0:
            self.prefetch(ahead)
        return panel

    def _row_vector(self, row: str, column: int) -> str:
        lanes = self.tile.lanes
        if self.tile.form == "depthwise" or column < self._vectors - 1:
            return self._vector(row, column, "zext")
        left = self.value(f"trunc i64 {self.value(f'sub i64 %width, {column * lanes}')} to i32")
        ramp = ", ".join(f"i32 {lane}" for lane in range(lanes))
        mask = self.value(f"icmp slt <{lanes} x i32> <{ramp}>, {self.broadcast('i32', left)}")
        return self._vector(row, column, "zext", mask)

    def _vector(self, start: str, column: int, extension: str, mask: str | None = None) -> str:
        """A depthwise tile puts each byte in a word of its own."""
        tile = self.tile
        is_byte = tile.stored != tile.dtype and tile.is_depthwise
        kind = f"<{tile.lanes} x i8>" if is_byte else self.words
        address = self.at(start, column * (tile.lanes if is_byte else tile.vector_bytes))
        if mask is None:
            vector = self.load(kind, address)
        else:
            name = f"llvm.masked.load.v{tile.lanes}{'i8' if is_byte else short_type(tile.dtype)}.p0"
            operands = ("ptr", address), ("i32", "1"), (f"<{tile.lanes} x i1>", mask)
            vector = self.call(kind, name, *operands, (kind, "zeroinitializer"))
        return self.value(f"{extension} {kind} {vector} to {self.words}") if is_byte else vector
