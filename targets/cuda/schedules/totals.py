"""How a team of threads joins the totals that each has accumulated."""

from onnxc.codegen.kernels.totals import Totals
from onnxc.ir.symbolic.dims import Size
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.schedules.source import BlockSource
from onnxc.targets.cuda.schedules.splits import Split


class TeamTotals(Totals):
    _source: BlockSource

    def of_all_lanes(self) -> "TeamTotals":
        whole = TeamTotals(self._source, self._op)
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

    def join_splits(
        self, split: Split, number: Size, member: Size, team: int, spacing: int
    ) -> None:
        """Go on to join the totals of the teams that have this number in a split's blocks.

        Only the last block to finish comes back from here.
        """
        source, lanes = self._source, self._lanes
        with source.below((1, split.count)):
            size = source.threads // team * lanes
            partials = [split.partials(source, term.dtype, size) for term in self._op.terms]
            with source.below((member, 1)):
                for at, name in zip(partials, self.names):
                    source.line(f"store({at(split.part, number * lanes)}, {lanes}, {name})")
            split.leave_unless_last(source)
            whole = TeamTotals(source, self._op, lanes)
            with source.in_turns("other", split.count, member, team) as other:
                whole.add([f"load({at(other, number * lanes)}, {lanes})" for at in partials])
            whole.join(team, spacing)
            for name, total in zip(self.names, whole.names):
                source.line(f"{name} = {total}")
