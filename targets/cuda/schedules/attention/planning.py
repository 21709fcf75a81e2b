"""Sort an attention's loops, and choose how many queries, keys and features a block has at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.nests import Store, extent_of
from onnxc.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxc.ir.expr import Expr, lookups_in, subexpressions
from onnxc.ir.patterns import stored_as
from onnxc.ir.primitives import WholeAttention
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import Flattener, Loops, loop_variables, own_offset
from onnxc.ir.symbolic.polynomial import bounds
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.arch import WIDEST_ACCESS, Arch
from onnxc.targets.cuda.schedules.loops import BUSY_BLOCKS
from onnxc.targets.cuda.schedules.source import power_of_two

_WARPS, _KEYS = 4, 32
_WIDEST, _DEEPEST_BYTES = 128, 512  # larger heads go in slices, or they would not fit a block
_DYNAMIC_SLICE = 64
_FEW_BANDS = 4  # up to this many warps of queries, the keys are split
_FEWEST_SPLIT_KEYS = 256
_MOST_SPLITS, _SPLIT_BLOCKS = 64, 8 * BUSY_BLOCKS


@dataclass(frozen=True)
class Heads:
    """An attention over flat buffers. Its `rows` share their keys, and its `columns` their weights.

    The operands are in the types that they are stored in. `store` is that of the result.
    """

    op: WholeAttention
    store: Store
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]

    @staticmethod
    def of(op: WholeAttention, output: Value, flatten: Flattener) -> Heads:
        axes = tuple(loop_variables(dims.indices(output.shape)))
        # Splitting the heads into their groups shows which of them have the same keys.
        loops = Loops((axes,), tuple(map(flatten, op.exprs())), (own_offset(output.shape),)).split()
        (axes,), (result, score, *operands) = loops.groups, loops.exprs
        query, key, value = map(_as_stored, operands)
        scoring = score.variables | query.variables | key.variables
        columns = tuple(x for x in axes if x not in scoring)
        batch = tuple(x for x in axes if x in scoring & (key.variables | value.variables))
        rows = tuple(x for x in axes if x not in batch + columns)
        store = Store(flatten.twin(output), loops.offsets[0], result)
        op = replace(op, result=result, score=score, query=query, key=key, value=value)
        return Heads(op, store, batch, rows, columns)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.op.query, self.op.key, self.op.value


def _as_stored(operand: Expr) -> Expr:
    halves = (stored_as(operand, dtype) for dtype in (FLOAT16, BFLOAT16))
    return next((half for half in halves if half is not None), operand)


@dataclass(frozen=True)
class Plan:
    """A block takes `rows` queries through `keys` keys at a time.

    It holds `depth` features of those, and `width` of the values. `factors` is the type that tensor
    cores multiply, if they do. With `splits`, so many blocks share the keys, and a second kernel
    joins their accumulators.
    """

    factors: str | None
    warps: int
    warp_rows: int
    keys: int
    depth: int
    width: int
    copies_async: bool
    splits: Size | None = None

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def __str__(self) -> str:
        return (
            f"{self.rows} queries x {self.keys} keys on {self.threads} threads"
            + f"; tensor cores in {self.factors}" * bool(self.factors)
            + "; keys split among blocks" * (self.splits is not None)
        )


def plans(heads: Heads, arch: Arch) -> Iterator[tuple[Plan, Size]]:
    """Yield plans, each with a size that is 1 when it is the one to take.

    Neither that nor a grid depends on the number of keys, so a growing cache keeps its launches.
    """
    batch, rows = extent_of(heads.batch), extent_of(heads.rows)
    tall = _tallest(heads, arch)
    is_few: Size = 0
    if _may_have_many_keys(heads):
        least = dims.evaluate(rows, lambda _: 1)
        height = tall.warp_rows if tall.factors else power_of_two(least, 4, tall.warp_rows)
        is_few = dims.is_less(rows, _FEW_BANDS * height + 1)
        most = int(min(_MOST_SPLITS, bounds(heads.op.length)[1] / (2 * _KEYS)))
        splits = dims.clamp(_SPLIT_BLOCKS // (batch * dims.ceil_div(rows, height)), 1, most)
        splits = dims.choose(is_few, splits, 0)  # so that other plans need no scratch memory
        if is_few != 0:
            yield replace(tall, warps=1, warp_rows=height, keys=_KEYS, splits=splits), is_few
    is_small: Size = dims.is_less(batch * rows, BUSY_BLOCKS * tall.rows)
    if tall.factors or not (isinstance(is_few, int) or isinstance(is_small, int)):
        is_small = 0  # a third kernel would not repay its time to compile
    for plan, suits in (replace(tall, warp_rows=4), is_small), (tall, 1 - is_small):
        if (when := (1 - is_few) * suits) != 0:
            yield plan, when


def _may_have_many_keys(heads: Heads) -> bool:
    """A sequence that attends only to itself has few keys whenever it has few queries."""
    length, rows = heads.op.length, extent_of(heads.rows)
    tokens = max(
        (typical(x.extent) for x in heads.rows if not isinstance(x.extent, int)), default=0
    )
    is_own = dims.are_related(length, rows) and typical(length) <= tokens
    return not is_own and not dims.at_most(length, _FEWEST_SPLIT_KEYS)


def _tallest(heads: Heads, arch: Arch) -> Plan:
    factors, sizes = _factors(heads, arch), [x.dtype.itemsize for x in heads.operands]
    depth = _slice(heads.op.depth, _DEEPEST_BYTES // max(sizes[:2]), 32 // min(sizes[:2]))
    width = _slice(extent_of(heads.columns), _WIDEST, 16 if factors else 32)
    keys = 2 * _KEYS if factors in ("f16", "bf16") else _KEYS
    height = 16 if factors or width <= _WIDEST // 2 else 8  # or the sums would spill
    plan = Plan(factors, _WARPS, height, keys, depth, width, arch.has_tensor_cores)
    tiles = (plan.rows, depth), (keys, depth), (keys, width)
    needed = sum(lines * (n * size + WIDEST_ACCESS) for (lines, n), size in zip(tiles, sizes))
    weights = 0 if factors else keys * (plan.rows + 4) * FLOAT32.itemsize
    return plan if needed + weights <= arch.shared_bytes else replace(plan, warps=_WARPS // 2)


def _slice(extent: Size, most: int, grain: int) -> int:
    """Return the size of the fewest equal slices."""
    if not isinstance(extent, int):
        return _DYNAMIC_SLICE
    return -(-extent // (-(-extent // most) * grain)) * grain


def _factors(heads: Heads, arch: Arch) -> str | None:
    # A thread that meets a bad index leaves, and tensor cores need the whole warp.
    sizes = (size for x in subexpressions(heads.op.score, *heads.operands) for size in x.sizes)
    can_fault = any(found.blame for found in lookups_in(*sizes))
    dtype, *others = {x.dtype for x in heads.operands}
    if can_fault or others or not arch.has_tensor_cores:
        return None
    return {FLOAT16: "f16", BFLOAT16: "bf16"}.get(dtype, "tf32" if arch.rounds_to_tf32 else None)
