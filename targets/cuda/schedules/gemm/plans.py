"""A GEMM's plan, as data, and what makes one legal. `planning.py` has the heuristics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from onnxc.codegen.kernels.totals import is_long_sum
from onnxc.ir.symbolic import dims
from onnxc.runtime.cuda.device import MOST_THREADS, WARP
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.gemm.matching import Product
from onnxc.targets.cuda.schedules.gemm.operands import WORD, Operand

FRAGMENT = 16  # the rows or the columns that one `ldmatrix` loads
REGISTERS = 1 << 16  # of a multiprocessor
_MOST_REGISTERS = 255
_OTHER_REGISTERS = 40  # for addresses, counters, and the assembler's freedom to schedule
_MOST_PIECES = 16  # the assembler would start them all at once


@dataclass(frozen=True)
class Plan:
    """A block computes a tile of `rows` by `columns`, from slabs of `depth` steps.

    A worker, which is a warp on tensor cores and otherwise a thread, has `height` by `width` of the
    sums. The workers come in `slices`, which each take a part of every slab. Up to `splits` blocks
    share a tile's slabs, as in split-K. `stages` slabs are in shared memory or on their way there.
    """

    rows: int
    columns: int
    depth: int
    height: int
    width: int
    slices: int = 1
    stages: int = 2
    splits: int = 1

    @property
    def workers(self) -> int:
        """How many there are in one slice."""
        return self.rows // self.height * (self.columns // self.width)

    def __str__(self) -> str:
        return (
            f"tile {self.rows}x{self.columns}x{self.depth} in parts of {self.height}x{self.width}"
            f"; {self.stages} stages"
            + f"; {self.slices} slices" * (self.slices > 1)
            + f"; split-K {self.splits}" * (self.splits > 1)
        )


@dataclass(frozen=True)
class SlabShape:
    """What a block has of an operand at a time."""

    operand: Operand
    lines: int
    depth: int

    @property
    def runs(self) -> int:
        return self.lines * self.depth // self.operand.run

    @property
    def bytes(self) -> int:
        return self.lines * self.depth * self.operand.dtype.itemsize * len(self.operand.parts)


@dataclass(frozen=True)
class Block:
    """What follows from a plan, for a block that computes a product."""

    product: Product
    plan: Plan

    @cached_property
    def threads(self) -> int:
        return self.plan.workers * self.plan.slices * (WARP if self.product.mma else 1)

    @property
    def sums(self) -> int:
        """How many each thread has."""
        return self.plan.height * self.plan.width // (WARP if self.product.mma else 1)

    @property
    def additions(self) -> int:
        """How many each sum has in one slab."""
        return self.plan.depth // self.plan.slices // self.product.steps_per_addition

    @cached_property
    def sides(self) -> list[list[SlabShape]]:
        """The slab of the left operand and then of its scales, if any, and those of the right."""
        product, plan, sides = self.product, self.plan, []
        operands = product.left, product.right
        for operand, scale, lines in zip(operands, product.scales, (plan.rows, plan.columns)):
            scales = [SlabShape(scale, lines, plan.depth // product.span)] if scale else []
            sides.append([SlabShape(operand, lines, plan.depth), *scales])
        return sides

    @cached_property
    def slabs(self) -> list[SlabShape]:
        return [slab for side in self.sides for slab in side]

    def pieces(self, slab: SlabShape) -> int:
        """Return how many runs of a slab each thread moves."""
        return -(-slab.runs // self.threads)

    def stages(self, operand: Operand) -> int:
        """What passes through registers is only one slab ahead."""
        return self.plan.stages if operand.copy else 2

    @property
    def band(self) -> int:
        """How many rows of sums leave at a time, through the shared memory that the slabs had."""
        plan = self.plan
        is_whole = plan.slices * plan.splits > 1 or not self.product.mma
        return plan.rows if is_whole or self._results(plan.rows) <= self._staged else plan.height

    @cached_property
    def _staged(self) -> int:
        return sum(slab.bytes * self.stages(slab.operand) for slab in self.slabs)

    def _results(self, rows: int) -> int:
        return self.plan.slices * rows * self.plan.columns * self.product.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        return max(self._staged, self._results(self.band) + WIDEST_ACCESS * (self.plan.splits > 1))

    @cached_property
    def registers(self) -> int:
        """About how many a thread needs."""
        product, plan = self.product, self.plan
        additions = dims.ceil_div(product.depth, plan.depth) * self.additions
        copies = 2 if is_long_sum(product.dtype, additions) else 1  # as `BlockedSums` keeps
        total = copies * self.sums * product.dtype.itemsize // WORD
        lines = plan.height + plan.width
        fragments = lines // 4 if product.mma else lines * 3
        total += fragments * 3 * min(self.additions, 2) if product.span else fragments
        for slab in self.slabs:
            operand = slab.operand
            held = (-(-operand.lanes_of(x) * x.dtype.itemsize // WORD) for x in operand.fetched)
            place = 2 * len(operand.lines if operand.along_steps else operand.steps)
            stored = 0 if operand.copy else min(operand.run, 4) * len(operand.parts)
            total += self.pieces(slab) * (place + sum(held) + stored)
        return total + _OTHER_REGISTERS

    @property
    def may_spill(self) -> bool:
        is_long = any(self.pieces(slab) > _MOST_PIECES for slab in self.slabs)
        return is_long or self.registers > min(_MOST_REGISTERS, REGISTERS // self.threads)

    def is_legal(self, shared_bytes: int) -> bool:
        """Return whether the block can be written and launched."""
        product, plan = self.product, self.plan
        if product.mma:
            has_workers = plan.height % FRAGMENT == 0 and plan.width % FRAGMENT == 0
        else:  # threads come in squares of four, and a warp is within one slice
            is_square = 2 * plan.height <= plan.rows and 2 * plan.width <= plan.columns
            has_workers = is_square and plan.workers % WARP == 0
        return (
            has_workers
            and plan.depth % (plan.slices * product.turn) == 0
            and self.threads <= MOST_THREADS
            and self.shared_bytes <= shared_bytes
        )
