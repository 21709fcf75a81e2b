"""A CPU as passes and schedules see it, and the one place that chooses its microkernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxc.ir.codes import BYTES
from onnxc.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from onnxc.ir.expr import Expr, Load
from onnxc.ir.machine import Machine, Packing
from onnxc.ir.patterns import stored_as
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.targets.cpu.microkernels.blocked import BlockedTile
from onnxc.targets.cpu.microkernels.tiles import (
    FEWEST_AMX_ROWS,
    MATRIX_SIDE,
    Method,
    Registers,
    Tile,
)

_BRIEF_TILE = 128  # multiply-adds, beside which a call and its epilogue cost as much again
_COST_OF_FOLDING = 8  # the lanes of a dot product into one
_MOST_RELOADED_BYTES = 16 << 10  # half of a first-level cache


@dataclass(frozen=True, kw_only=True)
class Cpu(Machine):
    """`dot_types` name the narrow types of rows that have a dot-product instruction.

    `matrix_types` name those that AMX multiplies.
    """

    registers: int
    family: str = ""
    dot_types: tuple[str, ...] = ()
    matrix_types: tuple[str, ...] = ()
    has_microkernels: bool = True

    def narrow_operands(self, left: Expr, right: Expr) -> tuple[Expr, Expr] | None:
        """Bytes gain even without the instruction, but bfloat16 is then better widened."""
        types = {INT32: (UINT8, INT8)}
        if BFLOAT16.name in self.dot_types:
            types[FLOAT32] = BFLOAT16, BFLOAT16
        if left.dtype not in types:
            return None
        a, b = map(stored_as, (left, right), types[left.dtype])
        return None if a is None or b is None else (a, b)

    def packing(self, left: Expr, right: Expr, column: Index, steps: Sequence[Index]) -> Packing:
        tile = self.microkernel(left, right, column, 1, steps)
        if tile.is_depthwise and not self.suits_depthwise(tile, column, steps):
            return Packing(max(dims.typical(column.extent), 1))
        if isinstance(right, Load) and not tile.is_depthwise and prefers_dots(tile, column, steps):
            return Packing(1)
        return tile.packing

    def suits_depthwise(self, tile: Tile, column: Index, steps: Sequence[Index]) -> bool:
        """Return whether a depthwise tile beats plain loops, which go pixel by pixel.

        Those load each weight anew, but read the image in order and make no calls.
        """
        if tile.form == "depthwise_masked" and not self.has_masks:
            return False
        taps = dims.typical(dims.product(k.extent for k in steps))
        is_brief = taps * tile.height * tile.vectors <= _BRIEF_TILE
        weight_bytes = taps * dims.typical(column.extent) * tile.dtype.itemsize
        return tile.is_narrow or not is_brief or weight_bytes > _MOST_RELOADED_BYTES

    def microkernel(
        self, left: Expr, right: Expr, column: Index, rows: Size, steps: Sequence[Index]
    ) -> Tile:
        """Return the microkernel for dense operands. Its packing does not depend on the rows."""
        dtype, is_depthwise = left.dtype, column in left.variables
        narrow = self.narrow_operands(left, right)
        stored = narrow[0].dtype if narrow else dtype
        words = dims.product(k.extent for k in steps[:-1]) * dims.ceil_div(
            steps[-1].extent if steps else 1, dtype.itemsize // stored.itemsize
        )
        if words == 1 or (is_depthwise and stored != UINT8):  # that one widens bytes as it loads
            stored = dtype
        registers = Registers(self.family, self.registers, self.lanes(dtype))
        method = "native" if stored == dtype else self._narrow_method(stored, is_depthwise)
        shape = registers, stored, dtype, self._vectors(column.extent, dtype), method
        if is_depthwise:
            fills_vectors = column.extent % self.lanes(dtype) == 0
            return Tile(*shape, "depthwise" if fills_vectors else "depthwise_masked")
        is_small = dims.at_most(rows, FEWEST_AMX_ROWS - 1) or dims.at_most(words, MATRIX_SIDE - 1)
        return Tile(*shape, "amx" if stored.name in self.matrix_types and not is_small else "dense")

    def blocked_microkernel(self, stored: DType, span: int, column: Index) -> BlockedTile:
        """Return the microkernel for quantized blocks. Its panels are as wide as for floats."""
        registers = Registers(self.family, self.registers, self.lanes(FLOAT32))
        method: Method = "widened"
        if (INT8 if registers.is_arm else UINT8).name in self.dot_types:
            method = "signed" if registers.is_arm else "native"
        elif stored not in BYTES and not registers.is_arm:
            method = "saturating"
        vectors = self._vectors(column.extent, FLOAT32)
        return BlockedTile(registers, stored, FLOAT32, vectors, method, span=span)

    def _narrow_method(self, stored: DType, is_depthwise: bool) -> Method:
        is_arm = self.family == "aarch64"
        if is_arm and is_depthwise:
            return "widened"
        if stored.name in self.dot_types:
            return "2x2" if is_arm else "native"
        if INT8.name in self.dot_types:
            return "signed"
        return "widened" if is_arm or is_depthwise else "saturating"

    def _vectors(self, columns: Size, dtype: DType) -> int:
        """Return how many registers one row of a tile takes."""
        widest = self.registers // 8
        if not isinstance(columns, int):
            return widest
        vectors = max(-(-columns // self.lanes(dtype)), 1)
        if vectors <= max(widest, 3):  # three fit even 16 registers, in a shorter tile
            return vectors
        # A last panel of one vector would spend more time on loads than on arithmetic.
        return widest - 1 if vectors % widest == 1 and widest > 2 else widest


def prefers_dots(tile: Tile, column: Index, steps: Sequence[Index]) -> bool:
    """Return whether so few columns are better as dot products, with vectors along the sum.

    The costs are in loads. A tile has one for each step, however empty its vectors are.
    """
    if tile.is_narrow or not steps or not isinstance(column.extent, int):
        return False
    depth = dims.typical(dims.product(k.extent for k in steps))
    cost = column.extent * (2 * depth // tile.lanes + _COST_OF_FOLDING)
    return steps[-1].extent % tile.lanes == 0 and cost <= depth
