"""Write the kernel: for each tile of keys, the scores, a step of the running softmax, and the sums.

The values arrive while the scores are computed, and the next keys while the values are mixed.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxc.codegen.kernels.expressions import Lanes
from onnxc.codegen.kernels.nests import Nest, Store, extent_of
from onnxc.codegen.kernels.totals import BlockedSums
from onnxc.ir.dtypes import FLOAT32
from onnxc.ir.expr import Expr, Rewriter, binding
from onnxc.ir.primitives import StreamingSoftmax
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables, stride_along, unravel
from onnxc.ir.symbolic.polynomial import atoms_of, bounds
from onnxc.targets.cuda.schedules.attention.cores import OuterProducts, TensorCores, joined
from onnxc.targets.cuda.schedules.attention.operands import Operand
from onnxc.targets.cuda.schedules.attention.planning import Heads, Plan
from onnxc.targets.cuda.schedules.lanes import LANES, ThreadEmitter, Widening, offsets_of, widened
from onnxc.targets.cuda.schedules.source import BlockSource
from onnxc.targets.cuda.schedules.splits import Split


def write_attention(
    source: BlockSource, heads: Heads, plan: Plan, split: Split, stores: tuple[Store, ...]
) -> None:
    rows, width = extent_of(heads.rows), extent_of(heads.columns)
    sizes = extent_of(heads.batch), rows, heads.op.length, heads.op.depth, width
    source.plans.append(
        "Attention: batch {}, {} x {}, depth {}, width {}; ".format(*sizes) + str(plan)
    )
    band = dims.index("band", dims.ceil_div(rows, plan.rows))
    column = dims.index("tile_column", dims.ceil_div(width, plan.width))
    source.open_grid(plan.threads, *(x.dim for x in heads.batch), split.part, column, band)
    with source.borrowing():
        block = _Block(source, heads, plan, band * plan.rows, column * plan.width)
        block.stream(split)
    block.store(stores)


class _Block:
    """The queries from `top`, and the features of their results from `left`."""

    def __init__(
        self, source: BlockSource, heads: Heads, plan: Plan, top: Size, left: Size
    ) -> None:
        self._source, self._heads, self._plan, self._top, self._left = (
            source,
            heads,
            plan,
            top,
            left,
        )
        self._op = op = heads.op
        self._core = core = (TensorCores if plan.factors else OuterProducts)(source, plan)
        self._key, feature = dims.indices(op.sizes(), "k")
        keys, features = loop_variables([self._key]), loop_variables([feature])
        self._queries = Operand(
            source, "queries", op.query, (heads.rows, features), (plan.rows, plan.depth)
        )
        self._keys = Operand(
            source, "keys", op.key, (keys, features), (plan.keys, plan.depth), core.slot_of
        )
        self._values = Operand(
            source, "values", op.value, (keys, heads.columns), (plan.keys, plan.width), core.slot_of
        )
        self._slices = dims.ceil_div(op.depth, plan.depth)
        self._peaks = [source.assign("peak", f"f32({op.FLOOR})") for _ in core.rows]
        self._totals = [source.assign("total", "f32(0)") for _ in core.rows]
        self._scores = [self._score_of(top + row) for row in core.rows]

    def _score_of(self, row: Size) -> Expr:
        """A row past the last one repeats it, and is not stored."""
        source, loops = self._source, self._heads.rows
        if self._op.score.variables.isdisjoint(loops):
            return self._op.score
        row = source.let("query", dims.minimum(row, extent_of(loops) - 1))
        places = [source.let("place", x) for x in unravel(row, tuple(x.extent for x in loops))]
        return Rewriter(dict(zip(loops, places)))(self._op.score)

    def _fetch(self, *tiles: tuple[Operand, Size, Size]) -> None:
        for operand, top, left in tiles:
            operand.fetch(top, left, self._plan.copies_async)
        if self._plan.copies_async:
            self._source.line("commit_copies()")

    def _wait(self) -> None:
        if self._plan.copies_async:
            self._source.line("wait_copies(0)")
        self._source.barrier()

    def stream(self, split: Split) -> None:
        """The blocks of a split take turns at the tiles, however many there are."""
        source, core, step = self._source, self._core, self._plan.keys
        tiles = dims.ceil_div(self._op.length, step)
        # Rounded factors hide the error of a plain sum, up to about 100,000 keys.
        long = [*self._totals, *(() if self._plan.factors else core.sums)]
        sums = BlockedSums(source, long, FLOAT32, tiles, step)
        if self._slices == 1:
            self._fetch((self._queries, self._top, 0), (self._keys, split.part * step, 0))
        with source.loop(tile := dims.index("tile", tiles), split.part, tiles, split.count):
            source.comment("products = queries @ keys")
            self._wait()
            self._fetch((self._values, tile * step, self._left))
            self._multiply(tile * step)
            source.comment("a step of the running softmax")
            self._weigh(self._score(tile * step + core.member * core.keys), sums)
            source.comment("sums += weights @ values")
            self._wait()
            if self._slices == 1 and tiles != 1:
                with source.below((tile + split.count, tiles)):
                    self._fetch((self._keys, (tile + split.count) * step, 0))
            core.mix(self._values)
            sums.count_addition()
        sums.finish()
        self._wait()

    def _multiply(self, first_key: Size) -> None:
        source, core, depth = self._source, self._core, self._plan.depth
        core.clear_products()
        sums = BlockedSums(source, core.products, FLOAT32, self._slices, depth)
        with source.loop(part := dims.index("depth_slice", self._slices)):
            if self._slices != 1:
                source.barrier()
                left = part * depth
                self._fetch((self._queries, self._top, left), (self._keys, first_key, left))
                self._wait()
            core.multiply(self._queries, self._keys)
            sums.count_addition()
        sums.finish()

    def _score(self, first: Size) -> list[str]:
        """Return each row's scores, for this thread's keys from the `first`."""
        source, count, length = self._source, self._core.keys, self._op.length
        rows = [
            source.assign("scores", self._core.products_of(n)) for n in range(len(self._scores))
        ]
        lanes = Lanes(Index("lane", count), count)
        widening = Widening((), Rewriter(binding([self._key], [first + lanes.variable.dim])), lanes)
        wide = list(map(widening.rewrite, self._scores))
        if not widening.allows(wide):
            self._score_each(rows, first)
            return rows
        # A stride that broadcasting could make 0 would cost registers for each key's address.
        strides = (stride_along(offset, lanes.variable) for offset in offsets_of(wide))
        factors = (x for stride in strides if stride is not None for x in atoms_of(stride))
        flags = {x: 1 for x in factors if bounds(x.dim) == (0, 1)}
        tests = [source.size(flag.dim) for flag in flags]
        if not dims.at_most(first + count, length):
            tests.append(f"{source.size(first + count)} <= {source.size(length)}")
        with source.branches(" and ".join(tests)) as (usual, other):
            with usual if tests else source.scope():
                for row, score in zip(rows, map(Rewriter(flags), wide)):
                    source.line(f"{row} = {self._value(score, row, lanes)}")
            if tests:
                with other:
                    self._score_each(rows, first)
        return rows

    def _score_each(self, rows: Sequence[str], first: Size) -> None:
        """A key past the last one repeats it, so that no load branches, and is then hidden."""
        source, count, length = self._source, self._core.keys, self._op.length
        with source.loop(each := dims.index("each", count)):
            key = source.let("key", dims.minimum(first + each, length - 1))
            number, here = source.size(each), Rewriter(binding([self._key], [key]))
            for row, score in zip(rows, self._scores):
                value = self._value(here(score), source.assign("t", f"part({row}, {number}, 1)"))
                source.line(f"{row} = with_part({row}, {number}, {value})")
        exists = source.assign("exists", f"lanes_below({source.size(length - first)}, {count})")
        for row in rows:
            source.line(f"{row} = where({exists}, {row}, -inf)")

    def _value(self, score: Expr, product: str, lanes: Lanes | None = None) -> str:
        with self._source.scope():
            self._source.remember(StreamingSoftmax.PRODUCT, product)
            [text] = ThreadEmitter(self._source, lanes).values([score])
        return text

    def _over_team(self, name: str, join: str) -> None:
        for bit in range(self._core.team.bit_length() - 1):
            self._source.line(
                f"{name} = {join.format(name, f'shuffle({name}, thread ^ {1 << bit})')}"
            )

    def _weigh(self, scores: Sequence[str], sums: BlockedSums) -> None:
        """Turn the scores into weights under the new peak. What came before fades to match.

        The peak ignores a NaN, which reaches the result through its own weight.
        """
        source, core = self._source, self._core
        weights, fades = [], []
        for score, peak, total in zip(scores, self._peaks, self._totals):
            new = source.assign("highest", f"highest({peak}, {score})")
            self._over_team(new, "highest({}, {})")
            fades.append(source.assign("fade", f"{core.exp}({peak} - {new})"))
            weights.append(source.assign("weights", f"{core.exp}({score} - {new})"))
            source.line(f"{peak} = {new}")
            sums.scale(total, fades[-1])
            source.line(f"{total} += fold_add({weights[-1]})")
        fade = source.assign("fade", joined(f"spread({x}, {core.span})" for x in fades))
        for name in core.sums:
            sums.scale(name, fade)
        core.hold(weights)

    def store(self, stores: tuple[Store, ...]) -> None:
        """The accumulators pass through shared memory, so that the results are written in order."""
        source, core, plan = self._source, self._core, self._plan
        pitch = plan.width + LANES  # which leaves room for the peak and the total
        results = source.buffer(source.shared("results", FLOAT32, plan.rows * pitch))
        source.comment("epilogue")
        for number, (row, peak, total) in enumerate(zip(core.rows, self._peaks, self._totals)):
            self._over_team(total, "{} + {}")
            place = source.size(row * pitch + plan.width)
            source.line(f"store({results}, {place}, 2, joined({peak}, {total}))")
            for n, sums in enumerate(core.sums):
                place, span = source.size(row * pitch + core.feature_of(n)), core.span
                source.line(f"store({results}, {place}, {span}, part({sums}, {number}, {span}))")
        source.barrier()

        nest, lanes = widened(Nest(self._heads.columns, stores))
        count, rows = lanes.count if lanes else 1, self._heads.rows
        across = plan.width // count
        height = source.let("height", dims.minimum(plan.rows, extent_of(rows) - self._top))
        with source.in_turns("cell", height * across, source.thread, plan.threads) as cell:
            column = source.let("column", self._left // count + cell % across)
            with source.below((column, extent_of(nest.axes))):
                source.locate(rows, source.let("row", self._top + cell // across))
                source.locate(nest.axes, column)
                for stem, accumulator, offset, width in (
                    ("peak", StreamingSoftmax.PEAK, plan.width, 1),
                    ("total", StreamingSoftmax.TOTAL, plan.width + 1, 1),
                    ("sums", StreamingSoftmax.SUM, cell % across * count, count),
                ):
                    at = source.size(cell // across * pitch + offset)
                    source.remember(
                        accumulator, source.assign(stem, f"load({results}, {at}, {width})")
                    )
                ThreadEmitter(source, lanes).store(nest.stores)
