"""Copies whose innermost loop is cut into pieces."""

import numpy as np
import pytest

from onnxc.codegen.kernels.nests import nest_of
from onnxc.ir.symbolic.indexing import Flattener
from onnxc.targets.cpu.schedules.peeling import pieces_of

from support.compiling import ARCHS, check, optimized
from support.models import floats, parse

WIDTHS = 1, 3, 40, 2, 1, 17


def test_a_loop_is_cut_wherever_a_guard_changes():
    text = """(float[n, 9] x) => (y) { wide = Pad(x, pads) y = Slice(wide, a, b, axes, step) }"""
    forward = parse(text, pads=[0, 3, 0, 6], a=[0], b=[18], axes=[1], step=[2])
    backward = parse(text, pads=[0, 3, 0, 6], a=[17], b=[-99], axes=[1], step=[-2])
    for model, extents in (forward, [2, 4, 3]), (backward, [3, 5]):
        [node] = optimized(model)
        pieces = pieces_of(nest_of(node, Flattener()))
        assert [piece.axes[1].extent for piece in pieces if len(piece.axes) > 1] == extents
        assert not any(len(value.operands) for piece in pieces for value in piece.values)


def test_a_last_vector_moves_back_only_if_that_changes_nothing():
    """The last sum overwrites an operand, so an element that is done twice would be wrong."""
    text = """(float[n, 3, 5, 37] x) => (pooled, y) {
        pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
        sums = CumSum(x, axis)
        shifted = Add(sums, line)
        y = CumSum(shifted, axis) }"""
    model = parse(text, axis=np.int64(2), line=floats(37))
    check(model, {"x": floats(2, 3, 5, 37)}, threads=2)


@pytest.mark.parametrize("arch", ARCHS)
def test_pieces_of_every_width_in_any_number_of_rows(arch):
    names = [f"x{n}" for n in range(len(WIDTHS))]
    inputs = ", ".join(f"float[b, n, {width}] {name}" for name, width in zip(names, WIDTHS))
    text = f"""({inputs}, float[5] line) => (joined, padded, long, flat) {{
        joined = Concat<axis=2>({", ".join(names)})
        padded = Pad(x2, pads, fill)
        long = Pad(x1, far)
        flat = Concat<axis=0>(line, line) }}"""
    model = parse(text, pads=[0, 1, 1, 0, 2, 7], fill=np.float32(3), far=[0, 0, 3000, 0, 0, 9])
    feeds = (
        {name: floats(*rows, width) + n for n, (name, width) in enumerate(zip(names, WIDTHS))}
        | {"line": floats(5)}
        for rows in [(1, 1), (2, 7), (3, 101)]
    )
    check(model, *feeds, arch=arch, threads=2)
