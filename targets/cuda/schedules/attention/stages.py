"""The kernels of an attention node. Where blocks share the keys, a second one joins them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxc.codegen.kernels.nests import Nest, Store
from onnxc.ir.arithmetic import exp, larger
from onnxc.ir.dtypes import FLOAT32
from onnxc.ir.expr import const, load
from onnxc.ir.primitives import Reduce, StreamingSoftmax, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import loop_variables, ravel
from onnxc.ir.values import Value
from onnxc.targets.cuda.arch import Arch
from onnxc.targets.cuda.schedules.attention.emitting import write_attention
from onnxc.targets.cuda.schedules.attention.planning import Heads, plans
from onnxc.targets.cuda.schedules.loops import THREADS, plan_nest, write_grid
from onnxc.targets.cuda.schedules.source import BlockSource
from onnxc.targets.cuda.schedules.splits import WHOLE, Split

_ACCUMULATORS = StreamingSoftmax.PEAK, StreamingSoftmax.TOTAL, StreamingSoftmax.SUM
_JOINING_TEAM = 8  # the threads that share the splits of one result


def attention_stages(
    heads: Heads, arch: Arch
) -> Iterator[tuple[list[Callable[[BlockSource], None]], Size]]:
    """Yield each way to run it, with a size that is 1 when it is the one to take."""
    for plan, when in plans(heads, arch):
        write = partial(write_attention, heads=heads, plan=plan)
        if plan.splits is None:
            yield [partial(write, split=WHOLE, stores=(heads.store,))], when
            continue
        split = Split(dims.index("split", plan.splits), plan.splits)
        partials, nest = _joining(heads, split)
        joining = replace(plan_nest(nest.simplified()), team=_JOINING_TEAM, threads=THREADS)
        first = partial(write, split=split, stores=partials)
        yield [first, partial(write_grid, plan=joining)], when


def _joining(heads: Heads, split: Split) -> tuple[tuple[Store, ...], Nest]:
    """Return the stores of one split's accumulators, and the nest that makes the result of all."""
    axes = heads.batch + heads.rows + heads.columns
    shape = split.count, *(axis.extent for axis in axes)
    offset = ravel((split.part, *(axis.dim for axis in axes)), shape)
    stores = tuple(Store(Value(FLOAT32, (dims.product(shape),)), offset, x) for x in _ACCUMULATORS)

    own, other = _ACCUMULATORS, [incoming(number, FLOAT32) for number in range(3)]
    peak = larger(own[0], other[0])
    sums = (own[n] * exp(own[0] - peak) + other[n] * exp(other[0] - peak) for n in (1, 2))
    terms = tuple(load(store.buffer, [offset]) for store in stores)
    identity = tuple(const(x, FLOAT32) for x in (StreamingSoftmax.FLOOR, 0, 0))
    fold = Reduce((split.count,), terms, identity, (peak, *sums))
    return stores, Nest(axes, (heads.store,), tuple(loop_variables([split.part])), fold)
