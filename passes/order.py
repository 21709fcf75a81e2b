"""The passes, in the order that they run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial, update_wrapper, wraps

from onnxc.errors import InputError
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import If, Loop
from onnxc.passes.fusion.fuse_attention import fuse_attention
from onnxc.passes.fusion.fuse_blocks import fuse_blocks
from onnxc.passes.fusion.fuse_epilogues import fuse_epilogues
from onnxc.passes.fusion.fuse_rows import fuse_rows
from onnxc.passes.generation.keep_last_logits import keep_last_logits
from onnxc.passes.generation.share_sources import share_sources
from onnxc.passes.generation.step import DecoderStep
from onnxc.passes.generation.stream_attention import stream_attention
from onnxc.passes.generation.update_in_place import update_in_place
from onnxc.passes.layout.choose_layouts import choose_layouts
from onnxc.passes.layout.halve_weights import halve_weights
from onnxc.passes.layout.pack_weights import pack_weights
from onnxc.passes.layout.pad_planes import pad_planes
from onnxc.passes.layout.use_winograd import use_winograd
from onnxc.passes.lower import lower
from onnxc.passes.plan_memory import plan_memory
from onnxc.passes.portable.fold_affine import fold_affine
from onnxc.passes.portable.fold_shapes import fold_shapes
from onnxc.passes.portable.merge_moves import merge_moves
from onnxc.passes.precision.fold_scales import fold_scales
from onnxc.passes.precision.reduce_precision import Precision, reduce_precision
from onnxc.passes.precision.tabulate_bytes import tabulate_bytes
from onnxc.passes.precision.use_integers import use_integers
from onnxc.passes.precision.widen_halves import widen_halves
from onnxc.passes.simplification.fold_constants import fold_constants
from onnxc.passes.simplification.hoist_slices import hoist_slices
from onnxc.passes.simplification.inline_maps import inline_maps
from onnxc.passes.simplification.simplify import simplify
from onnxc.passes.simplification.use_reciprocals import use_reciprocals
from onnxc.passes.sparsity.skip_zeros import skip_zeros

HIGHEST_LEVEL = 3


@dataclass(frozen=True)
class Pass:
    """It runs from `level` up. One of level 0 is required, and the others only optimize."""

    function: Callable[[Graph, Machine], Graph]
    level: int

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def purpose(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    def __call__(self, graph: Graph, machine: Machine) -> Graph:
        """Apply the pass to the graph, and then to each branch and loop body."""

        def nested(node: Node) -> Node:
            if not isinstance(node.op, If | Loop):
                return node
            return replace(node, op=node.op.with_graphs(lambda body: self(body, machine)))

        graph = self.function(graph, machine)
        has_bodies = any(isinstance(node.op, If | Loop) for node in graph)
        return graph.with_nodes(map(nested, graph)) if has_bodies else graph


class _WholeModelPass(Pass):
    """Its function sees to branches and loop bodies itself."""

    def __call__(self, graph: Graph, machine: Machine) -> Graph:
        return self.function(graph, machine)


PASSES = (
    Pass(fold_constants, 1),
    Pass(simplify, 1),
    Pass(lower, 0),
    Pass(fold_constants, 1),
    Pass(simplify, 1),
    Pass(hoist_slices, 2),
    Pass(skip_zeros, 2),
    Pass(widen_halves, 2),
    Pass(use_integers, 2),
    Pass(fuse_attention, 2),
    Pass(inline_maps, 2),
    Pass(choose_layouts, 3),
    Pass(pad_planes, 3),
    Pass(use_winograd, 3),
    Pass(pack_weights, 3),
    Pass(halve_weights, 3),
    Pass(tabulate_bytes, 3),
    Pass(fold_scales, 3),
    Pass(use_reciprocals, 3),
    Pass(fuse_epilogues, 2),
    Pass(fuse_blocks, 2),
    Pass(fuse_rows, 2),
    _WholeModelPass(plan_memory, 0),
)
# `onnxc optimize` repeats these on operators, which stay standard ONNX. None sees nested graphs.
PORTABLE_PASSES = (fold_constants, fold_shapes, merge_moves, simplify, fold_affine)


def selected_passes(opt_level: int, disabled: Iterable[str]) -> list[Pass]:
    if opt_level not in range(HIGHEST_LEVEL + 1):
        raise InputError(f"opt_level must be from 0 to {HIGHEST_LEVEL}, got {opt_level!r}")
    names = [disabled] if isinstance(disabled, str) else list(disabled)
    optional = list(dict.fromkeys(entry.name for entry in PASSES if entry.level))
    for name in names:
        if any(entry.name == name and not entry.level for entry in PASSES):
            raise InputError(f"the pass {name!r} is required, so it cannot be turned off")
        if name not in optional:
            choices = get_close_matches(str(name), optional) or optional
            raise InputError(f"there is no pass {name!r}: did you mean {' or '.join(choices)}?")
    return [entry for entry in PASSES if entry.level <= opt_level and entry.name not in names]


def with_precision(passes: Sequence[Pass], precision: Precision | None) -> list[Pass]:
    """Add the pass that reduces precision, once the primitives are folded and before they fuse."""
    if precision is None:
        return list(passes)

    @wraps(reduce_precision)
    def function(graph: Graph, machine: Machine) -> Graph:
        return reduce_precision(graph, precision)

    return _before_fusion(passes, [function])


def with_decoding(passes: Sequence[Pass], step: DecoderStep | None) -> list[Pass]:
    """Add the passes that make a model one step of a generator."""
    if step is None:
        return list(passes)
    functions = share_sources, update_in_place, stream_attention, keep_last_logits
    return _before_fusion(passes, [update_wrapper(partial(x, step=step), x) for x in functions])


def _before_fusion(
    passes: Sequence[Pass], functions: Iterable[Callable[[Graph, Machine], Graph]]
) -> list[Pass]:
    lowered = [entry.name for entry in passes].index(lower.__name__)
    place = next(n for n, entry in enumerate(passes) if n > lowered and entry.level != 1)
    return [*passes[:place], *(_WholeModelPass(x, 0) for x in functions), *passes[place:]]
