"""Microkernels: the inner loops of every matrix product, each over one tile of sums in registers.

They are LLVM functions, compiled once and shared by all kernels, which call them as

    multiply_tile(name, (sums, at, height, width, resume, others),
                  (table, at, taps, depth), (skipped, row_step),
                  (panel, at, panel_step), (ahead, ahead_step))

For each tap the table has the addresses of `TALLEST_TILE` rows. From `skipped` bytes into each,
`depth` elements multiply as many rows of the panel. Steps are in bytes. If `resume` is set, the
result is added to the sums that are there. Meanwhile the memory from `ahead` on is prefetched.
`others` counts the product's rows in other tiles. Equal rows must get equal sums, so only where
there are none does a low tile add its terms in an order of its own.

A tile that `has_marks` also takes `(marks, at, number)`. Of the tiles that pass over a panel,
number 0 must come first and be the tallest: it notes there what the others must know of the panel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxc.ir.dtypes import DType
from onnxc.ir.machine import Packing
from onnxc.ir.printer import short_type
from onnxc.ir.symbolic.dims import Size

PREFIX = "onnxc_tile_"
TALLEST_TILE = 8  # each row of a tile keeps a pointer in a general register
SUMS_IN_FLIGHT = 8  # two multiply-adds start in each cycle, and take four
FEWEST_AMX_ROWS = 3
FEWEST_MARKED_ROWS = 3  # for fewer, marking costs more than it saves
MASK_BYTES, ENTRY_BYTES = 4, 8  # in the marks of `large_pairs`
MATRIX_SIDE = 16  # an AMX register has this many rows, of this many words
_PARAMETERS = (
    "ptr noalias %sums, i64 %height, i64 %width, i64 %resume, i64 %others, ptr %table, i64 %taps,"
    " i64 %depth, i64 %skipped, i64 %row_step, ptr %panel, i64 %panel_step, i64 %ahead,"
    " i64 %ahead_step"
)

# How a tile multiplies a row's word with a vector of its panel.
Method = Literal[
    "native",  # by the instruction for its types
    "widened",  # after making bytes wider
    "saturating",  # by x86's instruction for bytes without VNNI: see `large_pairs`
    "signed",  # by Arm's dot product of signed bytes: see `neon`
    "2x2",  # by Arm's matrix instructions, two rows at a time: see `neon`
]


@dataclass(frozen=True)
class Registers:
    """The vector registers of a family of processors, each with `lanes` sums."""

    family: str
    count: int
    lanes: int

    @property
    def is_arm(self) -> bool:
        return self.family == "aarch64"


@dataclass(frozen=True)
class Tile:
    """Rows of type `stored` are summed as `dtype`. Narrow ones go a 32-bit word at a time.

    A dense tile's operands have no gaps, and a depthwise one reads vectors from its rows.
    """

    registers: Registers
    stored: DType
    dtype: DType
    vectors: int
    method: Method
    form: Literal["dense", "strided", "depthwise", "depthwise_masked", "amx"] = "dense"
    window: int = 1  # the taps that a depthwise tile takes at once: see `sliding`

    @property
    def is_narrow(self) -> bool:
        return self.stored != self.dtype

    @property
    def group(self) -> int:
        """How many products go into each sum at one step. A depthwise tile has no words."""
        return 1 if self.is_depthwise else self.dtype.itemsize // self.stored.itemsize

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def packing(self) -> Packing:
        return Packing(self.width, self.group)

    @property
    def is_depthwise(self) -> bool:
        return self.form.startswith("depthwise")

    @property
    def has_marks(self) -> bool:
        return self.method in ("saturating", "signed")

    def reads_marks(self, height: int) -> bool:
        return self.has_marks and height >= FEWEST_MARKED_ROWS

    def marks_bytes(self, steps: Size) -> Size:
        if self.method == "signed":
            return self.row_bytes
        return (steps + 1) * self.vectors * (MASK_BYTES + ENTRY_BYTES)

    @property
    def height(self) -> int:
        if self.form == "amx":
            return MATRIX_SIDE
        temporaries = {"saturating": 2, "widened": self.vectors + 3}.get(self.method, 0)
        spare = self.registers.count - self.vectors - 1 - temporaries  # a panel's row, a broadcast
        per_row = self.vectors + (self.method == "signed")  # which holds a few words of each row
        return min(spare // per_row, TALLEST_TILE)

    @property
    def lanes(self) -> int:
        return self.registers.lanes

    @property
    def vector_bytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    @property
    def steps(self) -> tuple[int | str, int | str]:
        """The bytes from one step to the next, in a row and in the panel."""
        is_dense = self.form == "dense" or self.window > 1  # only packed panels slide
        return (self.dtype.itemsize, self.row_bytes) if is_dense else ("%row_step", "%panel_step")

    @property
    def parameters(self) -> str:
        return _PARAMETERS + (", ptr noalias %marks, i64 %number" if self.has_marks else "")

    @property
    def arguments(self) -> str:
        """The parameters, as they are passed on."""
        return self.parameters.replace(" noalias", "")

    @property
    def name(self) -> str:
        size = f"{self.height}x{self.width}"
        form = f"_{self.form}" * (self.form != "dense") + f"_by{self.window}" * (self.window > 1)
        return f"{short_type(self.stored)}_{size}{form}"


@dataclass(frozen=True)
class Variants:
    """The loops of a microkernel that are needed: one for each height and number of vectors."""

    tile: Tile
    heights: frozenset[int]
    widths: frozenset[int]

    @staticmethod
    def all_of(tile: Tile) -> Variants:
        return Variants(tile, *(frozenset(range(1, n + 1)) for n in (tile.height, tile.vectors)))

    def __or__(self, other: Variants) -> Variants:
        return Variants(self.tile, self.heights | other.heights, self.widths | other.widths)
