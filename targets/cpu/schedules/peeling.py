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
from onnxc.ir.symbolic.polynomial import linear_in

_LONGEST_CUT = 4096  # in a longer loop, few vectors straddle a change
_MOST_PIECES = 20


def pieces_of(nest: Nest) -> list[Nest]:
    """Return a nest for each piece, over that and the next loop out. Most nests have no pieces."""
    if nest.fold or not nest.axes:
        return []
    *outer, loop = nest.axes
    if not isinstance(loop.extent, int) or loop.extent > _LONGEST_CUT:
        return []
    changes = {_change(part, loop) for part in subexpressions(*nest.values)}
    cuts = sorted(at for at in changes if 0 < at < loop.extent)
    if not 0 < len(cuts) < _MOST_PIECES:
        return []
    pieces = []
    for start, stop in pairwise([0, *cuts, loop.extent]):
        place = dims.index(loop.text, stop - start)
        piece = nest.rewritten(Rewriter({loop: start + place}))
        pieces.append(replace(piece, axes=(*outer[-1:], *loop_variables([place]))))
    return pieces


def _change(test: Expr, loop: Index) -> int:
    """Return the first step at which a comparison of the loop with a number changes, or else 0."""
    if not isinstance(test, Apply) or test.op not in ("lt", "le") or test.variables != {loop}:
        return 0
    left, right = map(as_size, test.operands)
    if left is None or right is None:
        return 0
    slope, excess = linear_in(left - right + (test.op == "lt"), loop) or (0, 0)
    if not isinstance(slope, int) or not isinstance(excess, int) or slope == 0:
        return 0
    # The test holds where slope * step + excess <= 0.
    return -excess // slope + 1 if slope > 0 else -(excess // slope)
