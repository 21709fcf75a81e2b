"""The rules of memory plans: each buffer has a place, which is its own while it lives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxc.ir.graph import Graph, Node
from onnxc.ir.memory import ALIGNMENT, MemoryPlan, Placement
from onnxc.ir.primitives import Fused, If, Loop, Map, Update, View
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.polynomial import terms_of, variables_of
from onnxc.ir.values import Value
from onnxc.ir.verifier.claims import Sample, expect, expect_equal, fault, is_surely_at_most, samples
from onnxc.ir.verifier.fusion import expect_elementwise


@dataclass(eq=False)
class _Buffer:
    """A placed value. The graph, and not the plan, says that it lives from `first` to `last`."""

    value: Value
    maker: Node
    place: Placement
    first: int
    last: int

    def __post_init__(self) -> None:
        self.start, self.size = self.place.offset, self.value.nbytes
        self.end = self.start + self.size


def verify_plans(graph: Graph, is_branch: bool = False) -> None:
    """Check a graph's plan, and those of its branches and loop bodies."""
    if (plan := graph.plan) is None:
        raise fault("a nested graph", "has no memory plan")
    _verify_outputs(graph, [x for x in graph.outputs if not is_branch or x.data is None])
    owners = _owners(graph)
    buffers = _buffers(graph, plan, owners)
    for new, old in plan.overwrites.items():
        expect(new in buffers and old in buffers, "the plan", "overwrites outside its arenas")
        _verify_overwrite(buffers[new], buffers[old], owners)
    for number, size in enumerate(plan.arenas):
        if own := [buffer for buffer in buffers.values() if buffer.place.arena == number]:
            _verify_symbols(graph, size, own)
            _verify_arena(size, own, plan.overwrites)
    for node in graph:
        for body in node.op.graphs() if isinstance(node.op, If | Loop) else ():
            verify_plans(body, isinstance(node.op, If))


def _needs_memory(node: Node) -> bool:
    """Views and updates lie in their sources, and control flow keeps what its bodies return."""
    return not isinstance(node.op, View | Update | If | Loop)


def _verify_outputs(graph: Graph, outputs: list[Value]) -> None:
    """Outputs outlive the arenas, so each must be written to memory of its own."""
    fresh = {value for node in graph if _needs_memory(node) for value in node.outputs}
    expect(fresh.issuperset(outputs), "the graph", "returns memory that is not its own")
    expect(len(set(outputs)) == len(outputs), "the graph", "returns a buffer twice")


def _owners(graph: Graph) -> dict[Value, Value]:
    """Return, for each view, the value whose memory it lies in."""
    owners: dict[Value, Value] = {}
    for node in graph:
        if isinstance(op := node.op, View):
            view, end = node.output, op.start + node.output.size
            # Whether a slice fits may rest on the graph's checks, so only a proof counts here.
            leaves = is_surely_at_most(op.start, -1) or is_surely_at_most(op.source.size + 1, end)
            expect(not (leaves and is_surely_at_most(1, view.size)), node, "leaves what it views")
            expect(view.dtype == op.source.dtype, node, "views a tensor of another type")
            owners[view] = owners.get(op.source, op.source)
    return owners


def _buffers(graph: Graph, plan: MemoryPlan, owners: Mapping[Value, Value]) -> dict[Value, _Buffer]:
    """Return the buffers in the order of their births."""
    buffers: dict[Value, _Buffer] = {}
    results = set(graph.outputs)
    for position, node in enumerate(graph):
        for value in node.inputs:  # which include what its nested graphs capture
            if buffer := buffers.get(owners.get(value, value)):
                buffer.last = position
        for value in node.outputs:
            if _needs_memory(node) and value not in results:
                if (place := plan.placements.get(value)) is None:
                    raise fault(node, f"has no place for {_name(value)}")
                expect(place.arena in range(len(plan.arenas)), node, "writes to an unknown arena")
                buffers[value] = _Buffer(value, node, place, position, position)
    expect(len(plan.placements) == len(buffers), "the plan", "places a value that needs no place")
    for buffer in buffers.values():
        is_held = buffer.place.first <= buffer.first and buffer.last <= buffer.place.last
        expect(is_held, buffer.maker, f"does not hold {_name(buffer.value)} while it lives")
    return buffers


def _verify_overwrite(new: _Buffer, old: _Buffer, owners: Mapping[Value, Value]) -> None:
    """Each element must be read for the last time where the one that replaces it is computed."""
    node, overwrites = new.maker, f"overwrites {_name(old.value)}"
    expect(old.value in node.inputs, node, f"{overwrites}, which is not its input")
    expect(old.last == new.first, node, f"{overwrites}, which is read later")
    is_viewed = any(owners.get(value) is old.value for value in node.inputs)
    expect(not is_viewed, node, f"{overwrites}, which it also reads through a view")
    is_alike = (new.value.dtype, new.place.arena) == (old.value.dtype, old.place.arena)
    expect(is_alike, node, f"{overwrites}, which has another type or arena")
    expect_equal(new.size, old.size, (), node, f"{overwrites}, which has another size")
    expect_equal(new.start, old.start, (), node, f"{overwrites}, which lies elsewhere")
    op = node.op
    for member in op.body if isinstance(op, Fused) and op.kind == "epilogue" else [node]:
        if old.value in member.inputs:
            expect(isinstance(member.op, Map), member, f"{overwrites}, but is not a map")
            expect_elementwise(member, {old.value}, f"{overwrites}, but reads other elements")


def _verify_symbols(graph: Graph, size: Size, buffers: Sequence[_Buffer]) -> None:
    """An arena is reserved for its first buffer, so its layout must be known by then."""
    first = buffers[0]
    later = (symbol for node in graph.nodes[first.first + 1 :] for symbol in node.op.binds())
    is_known = variables_of(size, *(buffer.start for buffer in buffers)).isdisjoint(later)
    expect(is_known, first.maker, "needs an arena whose size is not known yet")


def _verify_arena(
    size: Size, buffers: Sequence[_Buffer], overwrites: Mapping[Value, Value]
) -> None:
    doubtful = [buffer for buffer in buffers if not _surely_fits(buffer, size)]
    pairs = [
        (old, new)
        for old, new in _living_together(buffers)
        if overwrites.get(new.value) is not old.value
        and not (is_surely_at_most(old.end, new.start) or is_surely_at_most(new.end, old.start))
    ]
    for sample in samples() if doubtful or pairs else ():
        spans = {buffer: range(sample(buffer.start), sample(buffer.end)) for buffer in buffers}
        if any(span.stop < span.start for span in spans.values()):
            continue  # no call gets here with a negative size
        for buffer in doubtful:
            if spans[buffer].start % ALIGNMENT:
                raise _misplaced(buffer, "at an offset that is not aligned", sample)
            if spans[buffer].start < 0 or spans[buffer].stop > sample(size):
                raise _misplaced(buffer, "outside its arena", sample, size)
        for old, new in pairs:
            if max(spans[old].start, spans[new].start) < min(spans[old].stop, spans[new].stop):
                raise _misplaced(new, f"over {_name(old.value)}, which is alive", sample, old.end)


def _surely_fits(buffer: _Buffer, size: Size) -> bool:
    is_aligned = all(factor % ALIGNMENT == 0 for _, factor in terms_of(buffer.start))
    return is_aligned and is_surely_at_most(0, buffer.start) and is_surely_at_most(buffer.end, size)


def _living_together(buffers: Sequence[_Buffer]) -> Iterator[tuple[_Buffer, _Buffer]]:
    alive: list[_Buffer] = []
    for buffer in buffers:
        alive = [other for other in alive if other.last >= buffer.first]
        yield from ((other, buffer) for other in alive)
        alive.append(buffer)


def _misplaced(buffer: _Buffer, how: str, sample: Sample, *sizes: Size) -> Exception:
    where = sample.where(buffer.end, *sizes)
    return fault(buffer.maker, f"puts {_name(buffer.value)} {how}{where}")


def _name(value: Value) -> str:
    return repr(value.name) if value.name else "an unnamed tensor"
