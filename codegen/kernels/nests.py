"""Loop nests: what a primitive computes, with its epilogue, over flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from onnxc.ir.dtypes import is_float
from onnxc.ir.expr import Apply, Expr, Rewriter, binding, load, subexpressions
from onnxc.ir.graph import Node
from onnxc.ir.patterns import members, selectors
from onnxc.ir.primitives import Contract, Fused, Map, Reduce, Scan, Update, accumulator
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Shape, Size
from onnxc.ir.symbolic.indexing import Flattener, Loops, loop_variables, own_offset, ravel, reshaped
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Value

_OPS_IN_A_NAME = 4
_MOST_UNROLLED_STORES = 16

# For a flat value: its scratch buffer, and which of the value's elements that starts with.
Homes = dict[Value, tuple[Value, Size]]


@dataclass(frozen=True)
class Store:
    buffer: Value
    offset: Size
    value: Expr


@dataclass(frozen=True)
class Nest:
    """At each point of `axes`, accumulate over `steps` if there is a `fold`, and then store.

    The stores read the results as accumulators. In a `running` nest they follow every step.
    So do the `riders`, which keep what the terms have computed on the way.
    """

    axes: tuple[Index, ...]
    stores: tuple[Store, ...]
    steps: tuple[Index, ...] = ()
    fold: Reduce | Contract | None = None
    running: bool = False
    riders: tuple[Store, ...] = ()

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.fold.exprs() if self.fold else ()

    @property
    def values(self) -> tuple[Expr, ...]:
        return tuple(store.value for store in self.stores)

    @property
    def reduction(self) -> Reduce | None:
        return self.fold.as_reduce() if isinstance(self.fold, Contract) else self.fold

    @property
    def is_float_product(self) -> bool:
        """Its parts could overflow and underflow, and then make a NaN between them."""
        steps = self.reduction.combine if self.reduction else ()
        return any(isinstance(x, Apply) and x.op == "mul" and is_float(x.dtype) for x in steps)

    @property
    def is_ordered(self) -> bool:
        """Whether the steps of a point cannot be shared out and their totals joined."""
        return self.running or self.is_float_product

    def rewritten(self, rewrite: Rewriter) -> Nest:
        stores = (
            Store(s.buffer, dims.recombined(rewrite.size(s.offset)), rewrite(s.value))
            for s in self.stores
        )
        return replace(self, stores=tuple(stores), fold=self.fold and self.fold.with_exprs(rewrite))

    def fixing(self, values: Mapping[Atom, Size]) -> Nest:
        """Return the nest without some of its axes, which take the given values."""
        axes = tuple(axis for axis in self.axes if axis not in values)
        return replace(self.rewritten(Rewriter(values)), axes=axes)

    def simplified(self, may_split: Callable[[Index], bool] = lambda _: True) -> Nest:
        """Split loops to avoid divisions, and merge those that walk memory as one."""
        offsets = tuple(store.offset for store in self.stores)
        loops = Loops((self.axes, self.steps), (*self.terms, *self.values), offsets)
        loops = loops.split(may_split).merged()
        exprs: Iterator[Expr] = iter(loops.exprs)
        fold = self.fold and self.fold.with_exprs(lambda _: next(exprs))
        stores = map(Store, (store.buffer for store in self.stores), loops.offsets, exprs)
        return Nest(loops.groups[0], tuple(stores), loops.groups[1], fold, self.running)

    def unrolled(self) -> Nest:
        """Write out the short loops that select among expressions, which can then share work."""
        nest = self
        for axis in () if self.fold else self.axes[:-1]:
            count = dims.typical(axis.extent)
            if axis in selectors(*nest.values) and (
                nest is self or count * len(nest.stores) <= _MOST_UNROLLED_STORES
            ):
                copies = [nest.fixing({axis: step}) for step in range(count)]
                nest = replace(copies[0], stores=tuple(s for copy in copies for s in copy.stores))
        return nest

    def carrying(self, earlier: Nest) -> Nest | None:
        """Return this reduction with the map that makes its terms in the same loop, if it can be.

        Neither `rewritten` nor `simplified` may follow.
        """
        if earlier.fold or self.axes or self.running or not isinstance(self.fold, Reduce):
            return None
        if [loop.extent for loop in earlier.axes] != [loop.extent for loop in self.steps]:
            return None
        moved = earlier.fixing({axis: step.dim for axis, step in zip(earlier.axes, self.steps)})
        made = {load(store.buffer, [store.offset]): store.value for store in moved.stores}
        buffers = {store.buffer for store in moved.stores}
        read = {access for term in self.terms for access in term.loads if access.source in buffers}
        if not read or not read <= made.keys():
            return None
        return replace(
            self, fold=self.fold.with_exprs(Rewriter(replaced=made)), riders=moved.stores
        )


def relocated(nest: Nest, homes: Homes) -> Nest:
    def moved(buffer: Value, offset: Size) -> tuple[Value, Size]:
        home, start = homes.get(buffer, (buffer, 0))
        return home, dims.recombined(offset - start)

    def on_load(buffer: Value, at: Shape) -> Expr:
        buffer, offset = moved(buffer, at[0])
        return load(buffer, [offset])

    nest = nest.rewritten(Rewriter(on_load=on_load))
    return replace(
        nest, stores=tuple(Store(*moved(s.buffer, s.offset), s.value) for s in nest.stores)
    )


def extent_of(loops: tuple[Index, ...]) -> Size:
    return dims.product(loop.extent for loop in loops)


def nest_of(node: Node, flatten: Flattener) -> Nest:
    """Return the nest of a map, reduction, contraction, scan, update or epilogue kernel."""
    head, *epilogue = members(node)
    op, shape = head.op, head.outputs[0].shape
    if isinstance(op, Update):
        target = flatten.size(ravel(op.target_indices, shape))
        store = Store(flatten.twin(head.output), target, flatten(op.term))
        return Nest(tuple(loop_variables(dims.indices(op.extents, "k"))), (store,))
    at = dims.indices(shape)
    results = {v: accumulator(number, v.dtype) for number, v in enumerate(head.outputs)}
    if isinstance(op, Map):
        results[head.output] = op.body

    def on_load(source: Value, indices: Shape) -> Expr:
        return results[source] if source in results else load(source, indices)

    for member in epilogue:
        assert isinstance(member.op, Map)
        own = member.output.shape
        here = binding(dims.indices(own), reshaped(at, shape, own))
        results[member.output] = Rewriter(here, on_load)(member.op.body)
    stores = (Store(flatten.twin(v), own_offset(shape), flatten(results[v])) for v in node.outputs)
    nest = Nest(tuple(loop_variables(at)), tuple(stores))
    if isinstance(op, Scan):
        steps = tuple(loop_variables([at[op.axis]]))
        fold = Reduce((), (flatten(op.term),), (op.identity,), (op.combine,))
        return Nest(tuple(a for a in nest.axes if a not in steps), nest.stores, steps, fold, True)
    if isinstance(op, Reduce | Contract):
        steps = tuple(loop_variables(dims.indices(op.extents, "k")))
        return replace(nest, steps=steps, fold=op.with_exprs(flatten))
    return nest


def kernel_name(node: Node) -> str:
    primitives = members(node)
    kind = type(primitives[0].op).__name__
    if isinstance(node.op, Fused) and node.op.kind != "epilogue":
        kind = node.op.kind
    ops = operations(*(expr for member in primitives for expr in member.op.exprs()))
    return "_".join([kind.lower(), *ops])


def operations(*exprs: Expr) -> list[str]:
    """Return the names of the first few operations on data, to say what a kernel does."""
    parts = (x for x in subexpressions(*exprs) if isinstance(x, Apply))
    return list(dict.fromkeys(x.op for x in parts if x.loads and x.op != "guard"))[:_OPS_IN_A_NAME]
