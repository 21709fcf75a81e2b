"""The loop of a depthwise tile whose rows are neighbouring pixels, and so share most inputs.

A plain one loads a vector for each multiply-add. This takes a `window` of taps at a time, keeps
their weights in registers, and loads each pixel once. Every sum gets its terms in the same order.
"""

from itertools import pairwise

from onnxc.targets.cpu.microkernels.inner_loop import Loop
from onnxc.targets.cpu.microkernels.tiles import TALLEST_TILE


class SlidingLoop(Loop):
    def _all_taps(self) -> None:
        """Taps that are left over go one by one, as do all where a tile crosses a line's end."""
        window, done = self.tile.window, self.variable("i64", "0")
        with self.until(lambda: self.compare("sge", self.load("i64", done), "%taps")):
            first = self.load("i64", done)
            left = self.value(f"sub i64 %taps, {first}")
            count = self.select(is_short := self.compare("slt", left, window), left, window)
            self.store("i64", done, self.value(f"add i64 {first}, {count}"))
            plain_taps = self.variable("i64", count)
            table = self.at("%table", first, 8 * TALLEST_TILE)
            with self.unless(is_short), self.unless(self._is_broken(table)):
                self._slide(table)
                self.store("i64", plain_taps, "0")
            with self.counting(self.load("i64", plain_taps)) as tap:
                self._tap(self.row_starts(self.value(f"add i64 {first}, {tap}"), self._height))

    def _is_broken(self, table: str) -> str:
        """Return whether any row's next tap is not where the next row has this one."""
        kind, pairs = f"<{TALLEST_TILE} x i64>", self._height - 1
        entries = (self.word(table, tap * TALLEST_TILE) for tap in range(self.tile.window))
        differences = "zeroinitializer"
        for starts, later in pairwise([self.load(kind, entry) for entry in entries]):
            shifted = self.shuffled(kind, starts, starts, [*range(1, TALLEST_TILE), 0])
            difference = self.value(f"xor {kind} {shifted}, {later}")
            differences = self.value(f"or {kind} {differences}, {difference}")
        differs = self.value(f"icmp ne {kind} {differences}, zeroinitializer")
        bits = self.value(f"bitcast <{TALLEST_TILE} x i1> {differs} to i{TALLEST_TILE}")
        used = self.value(f"and i{TALLEST_TILE} {bits}, {2**pairs - 1}")
        return self.value(f"icmp ne i{TALLEST_TILE} {used}, 0")

    def _slide(self, table: str) -> None:
        taps, rows = range(self.tile.window), range(self._height)
        entries = [*rows, *(tap * TALLEST_TILE + rows[-1] for tap in taps[1:])]
        panel_rows = [self._next_panel_row(0) for _ in taps]
        for column in range(self._vectors):
            # Otherwise LLVM keeps every address and loads far ahead, until registers spill.
            self.line('call void asm sideeffect "", "~{memory}"()')
            weights = [self._vector(row, column, "sext") for row in panel_rows]
            for place, entry in enumerate(entries):
                start = self.load("ptr", self.word(table, entry))
                pixel = self._row_vector(self.at(start, "%skipped"), column)
                for row in (row for row in rows if place - row in taps):
                    self.multiply_add(self._totals[row, column], pixel, weights[place - row])
