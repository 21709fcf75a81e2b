"""Split-K: several blocks share the steps of a sum, and the last of them to finish joins the parts.

It adds them in a fixed order, so the result does not depend on which block that is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxc.ir.dtypes import BOOL, DType
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import COUNTERS
from onnxc.targets.cuda.schedules.source import BlockSource

MOST_SPLIT_BLOCKS = COUNTERS // 2  # more than fill a GPU, and fewer than would run out of counters


def split_count(groups: Size, most: int) -> Size:
    """Return among how many blocks each group's steps are split. Larger inputs need fewer."""
    return dims.clamp(MOST_SPLIT_BLOCKS // groups, 1, most)


@dataclass(frozen=True)
class Split:
    """This block has the `part`th of `count` splits of the `group`th of some `groups` of sums."""

    part: Size = 0
    count: Size = 1
    group: Size = 0
    groups: Size = 1

    @staticmethod
    def of(group: Size, groups: Size, most: int) -> Split:
        count = split_count(groups, most)
        return Split(dims.index("split", count), count, group, groups)

    def partials(self, source: BlockSource, dtype: DType, size: int) -> Callable[[Size, Size], str]:
        """Make room for each part's totals. Return a function that says where an offset is."""
        blocks = dims.minimum(self.groups * self.count, MOST_SPLIT_BLOCKS)
        name = source.buffer(Value(dtype, (blocks * size,)))
        first = source.let(source.fresh("partials"), self.group * self.count * size)
        return lambda part, offset: f"{name}, {source.size(first + part * size + offset)}"

    def leave_unless_last(self, source: BlockSource) -> None:
        """The block that stays can read what all the group's blocks have stored."""
        is_last = source.buffer(source.shared("is_last", BOOL, 1))
        operands = source.counters(), source.size(self.group), source.size(self.count)
        source.barrier()
        with source.block("if thread == 0"):
            source.line(f"{is_last}[0] = arrives_last({', '.join(operands)})")
        source.barrier()
        with source.block(f"if some(~{is_last}[0])"):
            source.line("return 0")


WHOLE = Split()
