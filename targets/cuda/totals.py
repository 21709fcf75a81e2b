"""The accumulators of a reduction in one thread, and how a team of threads joins theirs."""

from collections.abc import Sequence

from onnxc.codegen.expressions import Emitter
from onnxc.ir.primitives import Reduce, accumulator, incoming
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.source import BlockSource


class Totals:
    """They start at the identity. Expressions that follow read them as the accumulators."""

    def __init__(
        self, source: BlockSource, op: Reduce, lanes: int = 1, stem: str = "total"
    ) -> None:
        self._source, self._op, self._lanes = source, op, lanes
        texts = Emitter(source).values(op.identity)
        spread = (f"spread({text}, {lanes})" if lanes > 1 else text for text in texts)
        self.names = [source.assign(stem, text) for text in spread]
        self._bind(self.names)

    def _bind(self, names: Sequence[str]) -> None:
        for number, (identity, name) in enumerate(zip(self._op.identity, names)):
            self._source.remember(accumulator(number, identity.dtype), name)

    def add(self, terms: Sequence[str], totals: Sequence[str] = ()) -> None:
        """Become some totals, by default these, combined with the terms."""
        source = self._source
        with source.scope():  # what is computed from the totals is stale once they change
            self._bind(totals or self.names)
            for number, (term, text) in enumerate(zip(self._op.terms, terms)):
                name = text if text.isidentifier() else source.assign("term", text)
                source.remember(incoming(number, term.dtype), name)
            updates = Emitter(source).values(self._op.combine)
            source.line(f"{', '.join(self.names)} = {', '.join(updates)}")

    def of_all_lanes(self) -> "Totals":
        whole = Totals(self._source, self._op)
        with self._source.block(f"for each in range({self._lanes})"):
            whole.add([f"part({name}, each, 1)" for name in self.names])
        return whole

    def join(self, team: int, spacing: int) -> None:
        """Give the first of a team the total of all. Its threads are `spacing` apart.

        Every thread of the block must come here.
        """
        source, lanes, span = self._source, self._lanes, team * spacing
        if (rounds := (min(span, WARP) // spacing).bit_length() - 1) > 0:
            with source.block(f"for bit in range({rounds})"):
                self.add([f"shuffle({name}, thread ^ ({spacing} << bit))" for name in self.names])
        gap = max(spacing, WARP)
        if span <= gap:
            return
        sizes = ((term.dtype, source.threads * lanes) for term in self._op.terms)
        posted = [source.buffer(source.shared("posted", dtype, size)) for dtype, size in sizes]
        for buffer, name in zip(posted, self.names):
            source.line(f"store({buffer}, thread * {lanes}, {lanes}, {name})")
        source.barrier()
        with (
            source.block(f"if thread & {span - 1} < {spacing}"),
            source.block(f"for other in range(1, {span // gap})"),
        ):
            self.add([f"load({b}, (thread + other * {gap}) * {lanes}, {lanes})" for b in posted])
