"""A warp's two products, queries @ keys and weights @ values, on tensor cores or by plain FMAs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from onnxc.ir.dtypes import FLOAT32
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.schedules.attention.operands import Operand
from onnxc.targets.cuda.schedules.attention.planning import Plan
from onnxc.targets.cuda.schedules.source import BlockSource


def joined(vectors: Iterable[str]) -> str:
    return f"joined({', '.join(vectors)})"


class Core(ABC):
    """A `team` of neighbouring threads shares some `rows`. Each `member` has `keys` of a tile.

    Each of the `sums` holds a `span` of features for each of the rows. Members take turns at
    those spans, as they do at each `run` of slots in the tiles of keys and values.
    """

    team: ClassVar[int]
    run: ClassVar[int]
    span: ClassVar[int]
    exp: ClassVar[str]

    def __init__(self, source: BlockSource, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self.member, self.keys = source.thread % self.team, plan.keys // self.team
        self.rows = self._own_rows()
        count = plan.width // (self.team * self.span)
        self.sums = [self._zeros("sums", len(self.rows) * self.span) for _ in range(count)]
        self.products: list[str] = []

    def _zeros(self, stem: str, lanes: int) -> str:
        return self._source.assign(stem, f"spread(f32(0), {lanes})")

    def slot_of(self, key: Size) -> Size:
        """The order of a tile's keys is free. This one gives a thread neighbours, for its masks."""
        member, own = key // self.keys, key % self.keys
        return (own // self.run * self.team + member) * self.run + own % self.run

    def feature_of(self, number: int) -> Size:
        """Return the first feature of one of the sums."""
        return (number * self.team + self.member) * self.span

    @abstractmethod
    def _own_rows(self) -> list[Size]: ...

    @abstractmethod
    def clear_products(self) -> None: ...

    @abstractmethod
    def multiply(self, queries: Operand, keys: Operand) -> None:
        """Add to the `products`."""

    @abstractmethod
    def products_of(self, row: int) -> str:
        """Return a vector of a row's products with this thread's keys."""

    @abstractmethod
    def hold(self, weights: Sequence[str]) -> None:
        """Take the weights of each row. A barrier must come before `mix`."""

    @abstractmethod
    def mix(self, values: Operand) -> None:
        """Add to the `sums`."""


class TensorCores(Core):
    """The products are fragments of `mma`, whose layout lets them be its next left operand."""

    team, run, span, exp = 4, 2, 2, "quick_exp"

    def _own_rows(self) -> list[Size]:
        thread = self._source.thread
        return [thread // WARP * 16 + thread % WARP // 4 + down for down in (0, 8)]

    def _rounded(self, words: str) -> str:
        return f"tf32({words})" if self._plan.factors == "tf32" else words

    def _mma(self, sums: str, left: str, right: str) -> None:
        factors = self._plan.factors
        self._source.line(f'{sums} = mma("{factors}_{factors}", {left}, {right}, {sums})')

    def _mma_twice(self, sums: Sequence[str], left: str, matrices: str) -> None:
        right = self._source.assign("b", matrices)
        for half in range(2):
            self._mma(sums[half], left, f"part({right}, {half}, 2)")

    def clear_products(self) -> None:
        self.products = [self._zeros("products", 4) for _ in range(self._plan.keys // 8)]

    def multiply(self, queries: Operand, keys: Operand) -> None:
        source, run = self._source, keys.run
        warp, lane = source.thread // WARP, source.thread % WARP
        query = queries.corner(warp * 16 + lane % 16, lane // 16 * run)
        key = keys.corner(lane // 16 * 8 + lane % 8, lane // 8 % 2 * run)
        with source.loop(step := dims.index("step", self._plan.depth // (2 * run))):
            place = queries.at(0, 2 * run * step, query)
            left = source.assign("a", self._rounded(f"load_matrices({place})"))
            for n in range(0, len(self.products), 2):
                place = keys.at(8 * n, 2 * run * step, key)
                self._mma_twice(self.products[n:], left, self._rounded(f"load_matrices({place})"))

    def products_of(self, row: int) -> str:
        return joined(f"part({fragment}, {row}, 2)" for fragment in self.products)

    def hold(self, weights: Sequence[str]) -> None:
        rounded = "tf32" if self._plan.factors == "tf32" else f"{self._plan.factors}_pairs"
        self._words = [self._source.assign("words", f"{rounded}({row})") for row in weights]

    def mix(self, values: Operand) -> None:
        source, lane = self._source, self._source.thread % WARP
        depth, is_wide = 2 * values.run, self._plan.factors == "tf32"
        own = (2 * self.member, lane // 4) if is_wide else (lane % 16, lane // 16 * 8)
        corner = values.corner(*own)
        for step in range(self._plan.keys // depth):
            words = (f"part({row}, {2 * step + n}, 1)" for n in range(2) for row in self._words)
            left = source.assign("a", joined(words))
            for n in range(0, len(self.sums), 1 if is_wide else 2):
                place = values.at(step * depth, 8 * n, corner)
                if is_wide:  # `ldmatrix` transposes only elements of 16 bits
                    self._mma(self.sums[n], left, f"tf32(load_strided({place}, {values.pitch}, 2))")
                else:
                    self._mma_twice(self.sums[n:], left, f"load_matrices_transposed({place})")


class OuterProducts(Core):
    """Exact float32. The weights pass through shared memory, where a team finds all of its own."""

    team, run, span, exp = 8, 1, 4, "exp"

    def __init__(self, source: BlockSource, plan: Plan) -> None:
        super().__init__(source, plan)
        self._pitch = plan.rows | 4
        self._weights = source.buffer(source.shared("posted", FLOAT32, plan.keys * self._pitch))

    def _own_rows(self) -> list[Size]:
        count = self._plan.warp_rows * self.team // WARP
        return [self._source.thread // self.team * count + n for n in range(count)]

    def _weights_at(self, slot: Size) -> str:
        place = self._source.size(slot * self._pitch + self.rows[0])
        return f"{self._weights}, {place}, {len(self.rows)}"

    def clear_products(self) -> None:
        self.products = [self._zeros("products", len(self.rows) * self.keys)]

    def multiply(self, queries: Operand, keys: Operand) -> None:
        source, [products] = self._source, self.products
        slots = [n * self.team + self.member for n in range(self.keys)]
        with source.loop(step := dims.index("step", self._plan.depth // 4)):
            sides = [
                [source.assign(stem, f"f32(load({tile.at(x, 4 * step)}, 4))") for x in lines]
                for stem, tile, lines in (("q", queries, self.rows), ("k", keys, slots))
            ]
            for n in range(4):
                column, row = (joined(f"part({x}, {n}, 1)" for x in side) for side in sides)
                source.line(f"{products} = add_outer({products}, {column}, {row})")

    def products_of(self, row: int) -> str:
        return f"part({self.products[0]}, {row}, {self.keys})"

    def hold(self, weights: Sequence[str]) -> None:
        for n in range(self.keys):
            column = joined(f"part({row}, {n}, 1)" for row in weights)
            self._source.line(f"store({self._weights_at(n * self.team + self.member)}, {column})")

    def mix(self, values: Operand) -> None:
        source = self._source
        with source.loop(slot := dims.index("slot", self._plan.keys)):
            column = source.assign("w", f"load({self._weights_at(slot)})")
            for n, sums in enumerate(self.sums):
                row = f"f32(load({values.at(slot, self.feature_of(n))}, 4))"
                source.line(f"{sums} = add_outer({sums}, {column}, {row})")
