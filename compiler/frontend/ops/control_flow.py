"""Operators that run nested graphs."""

from collections.abc import Sequence

from onnxc.frontend.ops.rearranging import flipped, moved
from onnxc.frontend.ops.slicing import narrowed
from onnxc.frontend.registry import operator
from onnxc.frontend.scope import Subgraph
from onnxc.ir.builder import current
from onnxc.ir.control import branch, loop
from onnxc.ir.dims import LONGEST_AXIS, Size
from onnxc.ir.dtypes import BOOL, INT64
from onnxc.ir.expr import guard, scalar
from onnxc.ir.tensor import Tensor, constant, full, tabulate


@operator("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    [taken] = condition.reshape(()).sizes()
    return branch(taken, then_branch, else_branch)


@operator("Loop")
def loop_(
    trips: Tensor | None, condition: Tensor | None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    """The body can end a loop that was given no condition: exporters write `break` that way."""
    [limit] = [LONGEST_AXIS] if trips is None else trips.reshape(()).sizes()
    going = constant(True, BOOL) if condition is None else condition.reshape(())
    # Some exporters declare the body's first two inputs as vectors of one element.
    counter_shape, going_shape = (
        (1,) * len(info.type.tensor_type.shape.dim) for info in body.graph.input[:2]
    )

    def step(iteration: Size, carried: list[Tensor]) -> list[Tensor]:
        counter = full(counter_shape, iteration, INT64)
        going, *results = body(counter, carried[0].reshape(going_shape), *carried[1:])
        return [going.reshape(()), *results]

    return loop(limit, [going, *initial], step, conditional=True)[1:]


@operator("Scan", since=9)
def scan_(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None,
    scan_input_directions: list[int] | None,
    scan_output_axes: list[int] | None,
    scan_output_directions: list[int] | None,
) -> list[Tensor]:
    count = _state_count(operands, num_scan_inputs)
    sequences = _each(operands[count:], scan_input_axes)
    results = _scanned(
        body, operands[:count], [moved(x, axis, 0) for x, axis in sequences], scan_input_directions
    )
    stacks = _each(results[count:], scan_output_directions)
    ordered = [flipped(stack, 0) if is_backward else stack for stack, is_backward in stacks]
    return results[:count] + [moved(x, 0, axis) for x, axis in _each(ordered, scan_output_axes)]


@operator("Scan", since=8)
def scan_batches(
    lengths: Tensor | None,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: list[int] | None,
) -> list[Tensor]:
    """Every operand starts with a batch axis, and each sequence may stop early."""
    count = _state_count(operands, num_scan_inputs)
    batch = _common_size([x for x in (lengths, *operands) if x is not None], 0)
    longest = _common_size(operands[count:], 1)

    def padded(x: Tensor) -> Tensor:
        shape = (longest, *x.shape[1:])
        return tabulate(shape, lambda i: guard(scalar(i[0]) < x.shape[0], x[i], 0))

    def one_sample(sample: Size, _: list[Tensor]) -> list[Tensor]:
        [length] = [longest] if lengths is None else _row(lengths, sample).sizes()
        current().require(length, "<=", longest, "a sequence's length")
        rows = [_row(x, sample) for x in operands]
        sequences = [narrowed(x, 0, 0, length) for x in rows[count:]]
        results = _scanned(body, rows[:count], sequences, directions)
        return results[:count] + list(map(padded, results[count:]))

    return loop(batch, [], one_sample)


def _scanned(
    body: Subgraph, states: Sequence[Tensor], sequences: list[Tensor], backward: list[int] | None
) -> list[Tensor]:
    length = _common_size(sequences, 0)

    def step(iteration: Size, carried: list[Tensor]) -> list[Tensor]:
        rows = (
            _row(x, length - 1 - iteration if is_backward else iteration)
            for x, is_backward in _each(sequences, backward)
        )
        return body(*carried, *rows)

    return loop(length, states, step)


def _state_count(operands: Sequence[Tensor], sequence_count: int) -> int:
    if not 1 <= sequence_count <= len(operands):
        raise ValueError(f"it cannot scan {sequence_count} of its inputs")
    return len(operands) - sequence_count


def _each(tensors: Sequence[Tensor], settings: list[int] | None) -> list[tuple[Tensor, int]]:
    return list(zip(tensors, settings or [0] * len(tensors), strict=True))


def _common_size(tensors: Sequence[Tensor], axis: int) -> Size:
    size = tensors[0].shape[axis]
    for x in tensors[1:]:
        size = current().equal(x.shape[axis], size, "the scanned inputs differ in length")
    return size


def _row(x: Tensor, position: Size) -> Tensor:
    return tabulate(x.shape[1:], lambda i: x[position, *i])
