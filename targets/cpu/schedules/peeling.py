"""Index-set splitting: cut a map's innermost loop at the places where its guards change.

Each piece of a concatenation or a padded copy is then a plain loop, without masks or branches.
"""

from dataclasses import replace
from itertools import pairwise

from onnxc.codegen.kernels.nests import Nest
from onnxc.ir.expr import Apply, Expr, Rewriter, as_size, subexpressions
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.symbolic.polynomial import bounds, linear_in, variables_of

_LONGEST_CUT = 4096  # in a longer loop, few vectors straddle a change
_MOST_PIECES = 20


def pieces_of(nest: Nest) -> list[Nest]:
    """Return a nest for each piece, over that and the next loop out. Most nests have no pieces."""
    if nest.fold or not nest.axes:
        return []
    *outer, loop = nest.axes
    if not isinstance(loop.extent, int) or loop.extent > _LONGEST_CUT:
        return []
    changes = {at for part in subexpressions(*nest.values) for at in _changes(part, loop)}
    cuts = sorted(at for at in changes if 0 < at < loop.extent)
    if not 0 < len(cuts) < _MOST_PIECES:
        return []
    pieces = []
    for start, stop in pairwise([0, *cuts, loop.extent]):
        place = dims.index(loop.text, stop - start)
        piece = nest.rewritten(Rewriter({loop: start + place}))
        pieces.append(replace(piece, axes=(*outer[-1:], *loop_variables([place]))))
    return pieces


def _changes(test: Expr, loop: Index) -> list[int]:
    """Return the first and last step at which a comparison of the loop may change."""
    if not isinstance(test, Apply) or test.op not in ("lt", "le") or loop not in test.variables:
        return []
    left, right = map(as_size, test.operands)
    if left is None or right is None:
        return []
    slope, excess = linear_in(left - right + (test.op == "lt"), loop) or (0, 0)
    low, high = bounds(excess)
    if not isinstance(slope, int) or loop in variables_of(excess) or high - low >= abs(slope):
        return []
    # The test holds where slope * step + excess <= 0.
    return [-end // slope + 1 if slope > 0 else -(end // slope) for end in (int(low), int(high))]
