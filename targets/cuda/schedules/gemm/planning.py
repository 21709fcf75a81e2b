"""The heuristics: which plans a GEMM might have, and an estimate of the time that each takes.

The constants are rough figures for a data-centre GPU. `tune=True` measures the best few plans.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxc.codegen.kernels.nests import extent_of
from onnxc.ir.expr import subexpressions
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.schedules.gemm.matching import Product
from onnxc.targets.cuda.schedules.gemm.plans import FRAGMENT, REGISTERS, Block, Plan
from onnxc.targets.cuda.schedules.lanes import LANES
from onnxc.targets.cuda.schedules.loops import BUSY_BLOCKS
from onnxc.targets.cuda.schedules.source import parallelism
from onnxc.targets.cuda.schedules.splits import MOST_SPLIT_BLOCKS, split_count

_TILES = {  # for each shape of a warp's sums, and then of a thread's, the tiles to try
    (64, 64): [(128, 256), (256, 128), (128, 128)],
    (64, 32): [(128, 128), (128, 64)],
    (32, 32): [(128, 64), (64, 128), (64, 64), (32, 64), (64, 32), (32, 32)],
    (16, 32): [(32, 64), (16, 64), (16, 32)],
    (16, 16): [(32, 32), (16, 64), (16, 32)],
    (8, 8): [(128, 128), (128, 64), (64, 64)],
    (8, 4): [(128, 64), (64, 64), (32, 64), (64, 32), (32, 32)],
    (4, 4): [(64, 64), (32, 64), (16, 64), (32, 32), (16, 32)],
}
_THREADS = 128, 256
_DEPTH_BYTES = 64, 128, 256, 512
_SPLITS = 1, 2, 3, 4, 6, 8, 12, 16
_MOST_RANKED = 32
_GROWTHS = 2, 4, 8, 16, 32, 64

# Of one multiprocessor. Rates are for a cycle.
_SCHEDULERS = 4  # each issues one warp's instruction
_SHARED_BYTES = 164 << 10
_SHARED_RATE, _L2_RATE = 128, 32  # in bytes
_TENSOR_RATE = 2048  # multiplications, times the bytes of a factor
_FETCH_CYCLES = 600
_BARRIER_CYCLES = 80
_JOIN_CYCLES = 1200


def problems(product: Product, shared_bytes: int) -> list[tuple[Problem, Size]]:
    """Return the sizes to plan for, each with a size that is 1 when its plan is the one to take.

    What fills a GPU at batch 1 wastes it on large inputs, so dynamic sizes may get one for each.
    """
    extents = {"batch": product.batch, "rows": product.rows, "columns": product.columns}
    sizes = {name: extent_of(loops) for name, loops in extents.items()}
    guesses = {name: parallelism(size) for name, size in sizes.items()}
    guesses["batch"] = dims.evaluate(sizes["batch"], lambda _: 1) or 1
    guesses["depth"] = dims.typical(product.depth)
    small = Problem(product, _candidates(product, shared_bytes), **guesses)
    if dynamic := [name for name, size in sizes.items() if not isinstance(size, int)]:
        dynamic += ["depth"] * (not isinstance(product.depth, int))
        grown = [small.grown(["batch"] if "batch" in dynamic else dynamic, n) for n in _GROWTHS]
        first, second = small.ranked[0], grown[-1].ranked[0]
        if turn := next((p for p in grown if p.cycles(second) < 0.85 * p.cycles(first)), None):
            is_small = dims.is_less(dims.product(sizes.values()), turn.points)
            return [(small, is_small), (grown[-1], 1 - is_small)]
    return [(small, 1)]


def band_plan(product: Product, rows: int, columns: int, threads: int) -> Plan:
    """Return a plan with little shared memory, for a block that has other work too."""
    depth = max(_DEPTH_BYTES[0] // product.left.dtype.itemsize, product.turn)
    if product.mma:
        return Plan(rows, columns, depth, FRAGMENT, rows * columns * WARP // threads // FRAGMENT)
    return Plan(rows, columns, depth, rows * columns // threads // LANES, LANES)


@dataclass(frozen=True)
class _Costs:
    """The cycles for which a block holds a multiprocessor, and how many blocks fit one at once.

    For each slab, a block keeps it `busy`, and alone would need at least its `latency`.
    """

    busy: float
    latency: float
    epilogue: float
    resident: int


def _candidates(product: Product, shared_bytes: int) -> dict[Plan, _Costs]:
    """Return the legal plans without split-K. Each has as many stages as will help."""
    legal: list[Block] = []
    depths = [size // product.left.dtype.itemsize for size in _DEPTH_BYTES]
    stagings = (4, 3) if product.left.copy or product.right.copy else (2,)
    for (part, tiles), slices in itertools.product(_TILES.items(), (1, 2, 4, 8)):
        for tile in tiles if (part[0] >= FRAGMENT) == bool(product.mma) else ():
            if Block(product, Plan(*tile, 0, *part, slices)).threads not in _THREADS:
                continue
            for depth in depths:
                blocks = (Block(product, Plan(*tile, depth, *part, slices, n)) for n in stagings)
                legal += itertools.islice((x for x in blocks if x.is_legal(shared_bytes)), 1)
    lean = [x for x in legal if not x.may_spill] or [min(legal, key=lambda x: x.registers)]
    return {block.plan: _costs(block) for block in lean}


def _costs(block: Block) -> _Costs:
    product, plan, warps = block.product, block.plan, block.threads // WARP
    itemsize, steps = product.left.dtype.itemsize, plan.depth // plan.slices
    moved = sum(slab.bytes for slab in block.slabs)
    loaded = (plan.height * len(product.left.parts) + plan.width) * steps * itemsize
    if product.mma:
        products = plan.rows * plan.columns * plan.depth * len(product.left.parts)
        tensor, shared = products * itemsize / _TENSOR_RATE, warps * loaded
        instructions = products * itemsize / (warps * 4096) + loaded / 512
        instructions += block.sums * block.additions * bool(product.span)
    else:  # neighbouring threads share what they load
        tensor, shared = 0, warps * loaded * WARP // 2
        instructions = block.sums * steps * itemsize / 4 + loaded / 16
    for slab in block.slabs:
        operand = slab.operand
        arithmetic = 0 if operand.copy else operand.run * len(subexpressions(*operand.parts)) // 2
        instructions += block.pieces(slab) * (4 + 3 * len(operand.lines) + arithmetic)
    issue = warps * (instructions + 20) / _SCHEDULERS
    units = tensor, issue, (shared + moved) / _SHARED_RATE, moved / _L2_RATE
    busy = 0.8 * max(units) + 0.2 * sum(units)  # they never overlap perfectly
    ahead = min(block.stages(slab.operand) for slab in block.slabs) - 1
    room = _SHARED_BYTES // block.shared_bytes, REGISTERS // (block.threads * block.registers)
    return _Costs(
        busy,
        latency=max(_FETCH_CYCLES / ahead, busy + _BARRIER_CYCLES),
        epilogue=warps * block.sums * 8 / _SCHEDULERS,
        resident=max(min(room), 1),
    )


@dataclass(frozen=True)
class Problem:
    """A product at certain sizes."""

    product: Product
    candidates: dict[Plan, _Costs]
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def points(self) -> int:
        return self.batch * self.rows * self.columns

    def grown(self, names: Sequence[str], factor: int) -> Problem:
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    @cached_property
    def ranked(self) -> list[Plan]:
        """The best plans, from the fastest by the estimate."""
        times = {
            (plan, splits): self._cycles(plan, costs, splits)
            for plan, costs in self.candidates.items()
            for splits in self._splits(plan)
        }
        best = sorted(times, key=times.__getitem__)[:_MOST_RANKED]
        return [replace(plan, splits=splits) for plan, splits in best]

    def contenders(self, count: int) -> list[Plan]:
        """Return the best plans that differ in more than the estimate is likely to get right."""
        kinds: dict[tuple[int, ...], Plan] = {}
        for plan in self.ranked:
            kinds.setdefault((plan.rows, plan.columns, plan.workers, plan.splits > 1), plan)
        return list(kinds.values())[:count]

    def _splits(self, plan: Plan) -> list[int]:
        """Only small tiles are split, so all their sums fit shared memory at once."""
        if (tiles := self._tiles(plan)) >= BUSY_BLOCKS or plan.rows * plan.columns > 64 * 64:
            return [1]
        most = max(min(MOST_SPLIT_BLOCKS // max(tiles, 1), self._slabs(plan) // 2), 1)
        return [n for n in _SPLITS if n <= most]

    def _tiles(self, plan: Plan) -> int:
        return self.batch * -(-self.rows // plan.rows) * -(-self.columns // plan.columns)

    def _slabs(self, plan: Plan) -> int:
        return -(-self.depth // plan.depth)

    def cycles(self, plan: Plan) -> float:
        splits = dims.typical(split_count(self._tiles(plan), plan.splits))
        return self._cycles(plan, self.candidates[replace(plan, splits=1)], splits)

    def _cycles(self, plan: Plan, costs: _Costs, splits: int) -> float:
        """Blocks that share a multiprocessor hide each other's waits, and compete for the rest."""
        blocks = -(-self._tiles(plan) * splits // BUSY_BLOCKS)
        slabs = -(-self._slabs(plan) // splits)
        work = blocks * (slabs * costs.busy + costs.epilogue)
        waves = -(-blocks // costs.resident)
        waits = waves * (2 * _FETCH_CYCLES + slabs * costs.latency + costs.epilogue)
        partials = splits * plan.rows * plan.columns * self.product.dtype.itemsize
        join = _JOIN_CYCLES + partials / _L2_RATE if splits > 1 else 0
        return 0.8 * max(work, waits) + 0.2 * (work + waits) + join
