"""The schedule of "rows" and "blocks" kernels: a block takes a band of rows through all the nodes.

A long row has a block to itself, and a short one a warp. Where the nodes include products, as in
attention that could not be streamed, the band is as high as a tile. What only the nodes read is
kept in shared memory where it fits, and else in scratch memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxc.codegen.kernels.nests import Homes, Nest, extent_of, nest_of, relocated
from onnxc.ir.expr import binding
from onnxc.ir.graph import Node
from onnxc.ir.patterns import members, row_axes, sharing_rows
from onnxc.ir.primitives import Contract, Fused
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, typical
from onnxc.ir.symbolic.indexing import Flattener, loop_variables, unravel
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import DEFAULT_SHARED_BYTES, WARP
from onnxc.targets.cuda.arch import WIDEST_ACCESS, Arch
from onnxc.targets.cuda.schedules.gemm.emitting import write_tile
from onnxc.targets.cuda.schedules.gemm.matching import Product, as_product
from onnxc.targets.cuda.schedules.gemm.planning import band_plan
from onnxc.targets.cuda.schedules.gemm.plans import Block
from onnxc.targets.cuda.schedules.lanes import LANES
from onnxc.targets.cuda.schedules.loops import BUSY_BLOCKS, THREADS, write_together
from onnxc.targets.cuda.schedules.source import BlockSource, parallelism, power_of_two

_LOW_BAND, _HIGH_BAND, _COLUMNS, _PRODUCT_THREADS = 16, 32, 64, 128
_SHORT_ROWS = 4
_WORKING_BYTES = 15 << 10  # for a product's slabs or a reduction's totals, of 32 bits
_LONGEST_DYNAMIC_ROW = 512  # room for more would leave fewer blocks running at once


class Rows:
    def __init__(self, op: Fused, flatten: Flattener, arch: Arch) -> None:
        self._op, self._flatten, self._arch = op, flatten, arch
        self._length = sharing_rows([m for node in op.body for m in members(node)], op.rows)
        self._run = dims.index("run", op.rows // self._length)
        self._row = dims.index("row", self._length)
        self._nests = list(map(self._in_row, op.body))
        self._height, self._threads = self._band()
        self._owners = self._find_owners()

    def _in_row(self, node: Node) -> Nest:
        shape = members(node)[0].outputs[0].shape
        leading = shape[: row_axes(shape, self._op.rows)]
        position = unravel(self._run * self._length + self._row, leading)
        return nest_of(node, self._flatten).fixing(binding(dims.indices(leading), position))

    def _band(self) -> tuple[int, int]:
        """Return how many rows a block has, and how many threads."""
        if any(isinstance(nest.fold, Contract) for nest in self._nests):
            runs = dims.evaluate(self._op.rows // self._length, lambda _: 1)
            is_busy = runs * parallelism(self._length) >= BUSY_BLOCKS * _HIGH_BAND
            return _HIGH_BAND if is_busy else _LOW_BAND, _PRODUCT_THREADS
        longest = max(typical(extent_of(nest.axes + nest.steps)) for nest in self._nests)
        if longest <= WARP * LANES:
            return _SHORT_ROWS, _SHORT_ROWS * WARP
        return 1, power_of_two(longest // LANES, WARP, THREADS)

    def _size(self, value: Value) -> Size:
        return dims.product(value.shape[row_axes(value.shape, self._op.rows) :])

    def _find_owners(self) -> dict[Value, Value]:
        """Map each kept tensor to the first one that has the same memory."""
        body = self._op.body
        last_readers = {value: node for node in body for value in node.inputs}
        owners: dict[Value, Value] = {}
        spare: list[Value] = []
        for node in body:
            for value in (value for value in node.outputs if value not in body.outputs):
                alike = (v for v in spare if (v.dtype, v.size) == (value.dtype, value.size))
                owners[value] = next(alike, value)
                spare = [v for v in spare if v is not owners[value]]
            spare += [owners[v] for v in node.inputs if v in owners and last_readers[v] is node]
        return owners

    def alternatives(self) -> Iterator[tuple[list[Callable[[BlockSource], None]], Size]]:
        """Rows whose sizes are only known at run time get a kernel for short, and one for long."""
        sizes = {owner: self._size(owner) for owner in self._owners.values()}
        fixed = {owner: size for owner, size in sizes.items() if isinstance(size, int)}
        widest = max(
            (term.dtype.itemsize for nest in self._nests for term in nest.terms), default=4
        )
        room = (
            DEFAULT_SHARED_BYTES - _WORKING_BYTES * max(widest // 4, 1) - WIDEST_ACCESS * len(sizes)
        )
        room -= self._height * sum(size * owner.dtype.itemsize for owner, size in fixed.items())
        dynamic = [owner for owner in sizes if owner not in fixed]
        per_element = self._height * sum(owner.dtype.itemsize for owner in dynamic)
        capacity = min(room // per_element, _LONGEST_DYNAMIC_ROW) if dynamic else 0
        fits: Size = 0
        if capacity > 0:
            fits = dims.is_less(dims.maximum(*(sizes[owner] for owner in dynamic)), capacity + 1)
            yield [partial(self._write, shared=fixed | dict.fromkeys(dynamic, capacity))], fits
        yield [partial(self._write, shared=fixed if room >= 0 else {})], 1 - fits

    def _write(self, source: BlockSource, shared: dict[Value, int]) -> None:
        band = dims.index("band", dims.ceil_div(self._length, self._height))
        source.open_grid(self._threads, self._run, band)
        top = band * self._height
        homes = self._homes(source, shared, self._run * self._length + top)
        for nest in (relocated(nest, homes) for nest in self._nests):
            if product := self._as_product(nest):
                block = Block(product, band_plan(product, self._height, _COLUMNS, self._threads))
                count = dims.ceil_div(extent_of(product.columns), _COLUMNS)
                with source.loop(across := dims.index("tile_column", count)):
                    write_tile(source, block, top, across * _COLUMNS)
                    source.barrier()
            else:
                self._write_loops(source, nest, top)
                source.barrier()

    def _homes(self, source: BlockSource, shared: dict[Value, int], first_row: Size) -> Homes:
        places: Homes = {}
        for owner in dict.fromkeys(self._owners.values()):
            if owner in shared:
                buffer = source.shared("kept", owner.dtype, self._height * shared[owner])
                places[owner] = buffer, first_row * self._size(owner)
            else:
                places[owner] = Value(owner.dtype, (owner.size,)), 0
        return {self._flatten.twin(value): places[owner] for value, owner in self._owners.items()}

    def _as_product(self, nest: Nest) -> Product | None:
        whole = replace(nest, axes=(*loop_variables([self._row]), *nest.axes))
        product = as_product(whole, self._arch, self._flatten.originals)
        is_tiled = product and not product.batch and extent_of(product.rows) == self._length
        return product if is_tiled else None

    def _write_loops(self, source: BlockSource, nest: Nest, top: Size) -> None:
        team, height = self._threads if self._height == 1 else WARP, self._height
        with source.in_turns("own", height, source.thread // team, self._threads // team) as own:
            exists = [] if self._length % height == 0 else [(top + own, self._length)]
            with source.below(*exists):
                source.locate(loop_variables([self._row]), top + own)
                write_together(source, nest.simplified(), team)
