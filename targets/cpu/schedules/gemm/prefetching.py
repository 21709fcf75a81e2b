"""Which memory a microkernel prefetches while it multiplies."""

from onnxc.codegen.kernels.nests import extent_of
from onnxc.codegen.kernels.source import Source
from onnxc.ir.expr import Load, Rewriter
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.values import Value
from onnxc.targets.cpu.schedules.gemm.blocks import TileCall
from onnxc.targets.cpu.schedules.gemm.matching import Product
from onnxc.targets.cpu.schedules.gemm.planning import Plan
from onnxc.targets.cpu.schedules.gemm.streaming import CACHE_LINE


def fetch_ahead(
    source: Source, plan: Plan, call: TileCall, panels: Value, start: Size, steps: Size
) -> list[str]:
    """Return where a tile fetches ahead, and how many bytes at each step.

    That is its share of the next panels or, once those stay in the cache, of the next results.
    """
    size, product = source.size, plan.product
    originals, item = source.flatten.originals, product.panel_operand.dtype.itemsize
    step_items = product.width * product.group
    most = min(CACHE_LINE, step_items * item // 4)
    choices = []
    if plan.panels == "decoded" and plan.panel_load is not None:
        return _next_codes(source, product, call, plan.panel_load, steps)
    is_weight = panels in originals and originals[panels].data is not None
    # Fused blocks copy all their panels at once, and the keys of a long sequence leave the cache.
    has_all = (
        plan.panels == "copied" and panels.size == product.panels * product.depth * product.width
    )
    if is_weight or (has_all and plan.bands != 1 and not product.member):
        share = dims.minimum(dims.ceil_div(step_items, call.tiles), most // item)
        at = start + steps * (step_items * plan.band + call.tile * share)
        choices.append([f"address({source.buffer(panels)}, {size(at)})", size(share * item)])
    store = product.nest.stores[0]
    if plan.resident and store.buffer in originals and product.rows:
        following = product.at_row(call.block.top + call.block.most) | {product.column: 0}
        at = dims.recombined(Rewriter(following).size(store.offset))
        area = product.tile.height * product.width
        at += (product.panel * call.tiles + call.tile) * area
        pace = dims.minimum(dims.ceil_div(area * store.buffer.dtype.itemsize, steps), most)
        choices.append([f"address({source.buffer(store.buffer)}, {size(at)})", size(pace)])
    if len(choices) == 2 and call.block.top != 0:
        return [f"choose({size(call.block.top)}, {b}, {a})" for a, b in zip(*choices)]
    return choices[-1] if choices else [f"address({source.buffer(call.sums)}, 0)", "0"]


def _next_codes(
    source: Source, product: Product, call: TileCall, coded: Load, steps: Size
) -> list[str]:
    """While a decoded panel is used, fetch what the next one will be decoded from."""
    item = coded.dtype.itemsize
    first = Rewriter(dict.fromkeys((*product.steps, product.lane), 0)).size(coded.indices[0])
    length = coded.source.size // (extent_of(product.batch) * product.panels)
    pace = dims.ceil_div(length * item, product.depth * call.tiles)
    done = call.start * extent_of(product.steps[1:]) * call.tiles + call.tile * steps
    pace = dims.minimum(pace, CACHE_LINE // 4)
    at = source.size(first + length + done * pace // item)
    return [f"address({source.buffer(coded.source)}, {at})", source.size(pace)]
