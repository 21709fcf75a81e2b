"""The pieces that a product is cut into, as its kernel runs."""

from dataclasses import dataclass

from onnxc.ir.symbolic.dims import Size
from onnxc.ir.values import Value


@dataclass(frozen=True)
class Block:
    """`count` of the `total` rows, from `top`. No block has more than `most`."""

    top: Size
    count: Size
    most: Size
    total: Size


@dataclass(frozen=True)
class TileCall:
    """One tile's pass over `length` of the outermost step, from `start`.

    Its rows begin at `top` within the block, and its sums begin `at`.
    """

    block: Block
    tile: Size
    tiles: Size
    top: Size
    start: Size
    length: Size
    height: Size
    width: Size
    sums: Value
    at: Size
