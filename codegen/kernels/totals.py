"""The variables that hold a reduction's totals, and the lines that update them."""

from collections.abc import Sequence

from onnxc.codegen.kernels.expressions import Emitter
from onnxc.codegen.kernels.nests import Nest
from onnxc.codegen.kernels.source import Source
from onnxc.ir.dtypes import DType, is_float
from onnxc.ir.primitives import Contract, Reduce, accumulator, incoming
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.polynomial import bounds

_LONGEST_PLAIN_SUM = 1024
_BLOCK = 128


def is_long_sum(dtype: DType, terms: Size) -> bool:
    return is_float(dtype) and bounds(terms)[1] > _LONGEST_PLAIN_SUM


class BlockedSums:
    """Keeps the error of a long sum from growing with its length, at little cost in each step.

    The variables in `parts` start at zero, and sum one block of terms. After each block a part
    moves into its bulk, and keeps what that addition rounded away, as in Kahan's summation. There
    are at most `additions` to each part, of `terms` terms each. A short sum is left as it is.
    """

    def __init__(
        self, source: Source, parts: Sequence[str], dtype: DType, additions: Size, terms: int = 1
    ) -> None:
        is_long = is_long_sum(dtype, additions * terms)
        self._source, self._period = source, max(_BLOCK // terms, 1)
        self._bulks = {part: source.assign("bulk", part) for part in parts if is_long}
        self._due = source.assign("due", str(self._period)) if self._bulks else ""

    def count_addition(self) -> None:
        source = self._source
        if not self._bulks:
            return
        source.line(f"{self._due} -= 1")
        with source.block(f"if {self._due} == 0"):
            source.line(f"{self._due} = {self._period}")
            for part, bulk in self._bulks.items():
                both = source.assign("t", f"{bulk} + {part}")
                lost = f"{part} - ({both} - {bulk})"
                source.line(f"{part} = where(absolute({both}) < inf, {lost}, 0.0)")
                source.line(f"{bulk} = {both}")

    def scale(self, part: str, factor: str) -> None:
        """Multiply a sum so far. The variable need not be one of the parts."""
        for name in filter(None, (part, self._bulks.get(part))):
            self._source.line(f"{name} *= {factor}")

    def whole(self, part: str) -> str:
        """Return a variable with the whole sum so far."""
        bulk = self._bulks.get(part)
        return self._source.assign("t", f"{bulk} + {part}") if bulk else part

    def finish(self) -> None:
        """Leave the whole sums in the parts."""
        for part, bulk in self._bulks.items():
            self._source.line(f"{part} = {bulk} + {part}")
        self._bulks = {}


class Totals:
    """They start at the identity. Expressions that follow read them as the accumulators.

    If there may be many `steps`, `finish` must follow the last of them.
    """

    def __init__(
        self, source: Source, op: Reduce, lanes: int = 1, stem: str = "total", steps: Size = 1
    ) -> None:
        self._source, self._op, self._lanes = source, op, lanes
        texts = Emitter(source).values(op.identity)
        spread = (f"spread({text}, {lanes})" if lanes > 1 else text for text in texts)
        self.names = [source.assign(stem, text) for text in spread]
        self._bind(self.names)
        self._sums = {
            name: BlockedSums(source, [name], x.dtype, steps)
            for number, (name, x) in enumerate(zip(self.names, op.combine))
            if is_float(x.dtype) and x is accumulator(number, x.dtype) + incoming(number, x.dtype)
        }

    def _bind(self, names: Sequence[str]) -> None:
        for number, (identity, name) in enumerate(zip(self._op.identity, names)):
            self._source.remember(accumulator(number, identity.dtype), name)

    def take_step(self, nest: Nest, emitter: Emitter, mask: str | None = None) -> None:
        """Compute the nest's terms and add them. In a running nest, also store the totals."""
        if isinstance(nest.fold, Contract):  # the one multiply and add that may round only once
            [total], [left, right] = self.names, emitter.values(nest.terms)
            self._update([f"fma({left}, {right}, {total})"], mask)
        else:
            self.add(emitter.values([*nest.terms, *(x.value for x in nest.riders)]), mask=mask)
            emitter.store(nest.riders)
        if nest.running:
            self._bind(self.so_far())
            emitter.store(nest.stores)

    def add(
        self, terms: Sequence[str], totals: Sequence[str] = (), mask: str | None = None
    ) -> None:
        """Become some totals, by default these, combined with the terms in the lanes of `mask`."""
        source = self._source
        with source.scope():  # what is computed from the totals is stale once they change
            self._bind(totals or self.names)
            for number, (term, text) in enumerate(zip(self._op.terms, terms)):
                name = text if text.isidentifier() else source.assign("term", text)
                source.remember(incoming(number, term.dtype), name)
            self._update(Emitter(source).values(self._op.combine), mask)

    def _update(self, updates: Sequence[str], mask: str | None) -> None:
        source = self._source
        if mask:
            updates = [f"where({mask}, {new}, {old})" for new, old in zip(updates, self.names)]
        if len(updates) > 1:  # each may read the old value of another
            updates = [source.assign("t", update) for update in updates]
        for name, update in zip(self.names, updates):
            source.line(f"{name} = {update}")
        for sums in self._sums.values():
            sums.count_addition()

    def so_far(self) -> list[str]:
        """Return variables with the totals of the steps up to here."""
        return [self._sums[x].whole(x) if x in self._sums else x for x in self.names]

    def finish(self) -> None:
        for sums in self._sums.values():
            sums.finish()
