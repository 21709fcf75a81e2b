"""The LLVM module of a microkernel, with a loop for each height and width of its tile."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import product

from onnxc.ir.dtypes import is_float
from onnxc.targets.cpu.microkernels import amx, large_pairs, neon
from onnxc.targets.cpu.microkernels.blocked import BlockedTile, blocked_library
from onnxc.targets.cpu.microkernels.inner_loop import Loop
from onnxc.targets.cpu.microkernels.sliding import SlidingLoop
from onnxc.targets.cpu.microkernels.tile_routines import Routine
from onnxc.targets.cpu.microkernels.tiles import PREFIX, TALLEST_TILE, Method, Tile, Variants

_LONGEST_RUN = 1024  # of steps that go into one accumulator
_LOOPS: dict[Method, type[Loop]] = {"signed": neon.SignedLoop, "2x2": neon.MatrixLoop}


def libraries(needs: Iterable[Variants]) -> list[str]:
    """Return a module for each microkernel, with the loops that any of its callers needs."""
    merged: dict[Tile, Variants] = {}
    for need in needs:
        fallback = [Variants.all_of(amx.of_vectors(need.tile))] if need.tile.form == "amx" else []
        for each in need, *fallback:
            merged[each.tile] = merged.get(each.tile, each) | each
    return list(map(_module, merged.values()))


def _module(variants: Variants) -> str:
    if isinstance(tile := variants.tile, BlockedTile):
        return blocked_library(tile, variants.heights)
    return amx.amx_library(tile) if tile.form == "amx" else _library(variants)


@cache
def _library(variants: Variants) -> str:
    """Return a module whose one function runs the loop for the height and width that it gets."""
    tile, heights, widths = variants.tile, sorted(variants.heights), sorted(variants.widths)
    shapes = list(product(heights, widths))
    declarations: dict[str, None] = {}
    functions = [_loop(tile, h)(tile, h, v, declarations).written() for h, v in shapes]
    for vectors in widths if tile.has_marks else ():
        write = neon.write_column_sums if tile.method == "signed" else large_pairs.write_marking
        write(routine := Routine(tile, declarations), vectors)
        functions.append(routine.function(f"mark{vectors}"))
    for height in (h for h in heights if _skips_odd_bytes(tile, h)):
        large_pairs.write_odd_bytes(routine := Routine(tile, declarations), height, "%column")
        functions.append(routine.function(f"add_odd{height}", "i64 %column"))
    if is_float(tile.dtype):
        functions.append(_halves(tile))
    cases = " ".join(f"i64 {h * 8 + v}, label %tile{h}x{v}" for h, v in shapes)
    lines = [
        *declarations,
        *functions,
        f"define void @{PREFIX}{tile.name}({tile.parameters}) {{",
        *(_unless_deep(tile) if is_float(tile.dtype) else ()),
        f"  %rounded = add i64 %width, {tile.lanes - 1}",
        f"  %vectors = udiv i64 %rounded, {tile.lanes}",
        "  %scaled = mul i64 %height, 8",
        "  %shape = add i64 %scaled, %vectors",
        f"  switch i64 %shape, label %empty [{cases}]",
        "empty:\n  ret void",
        *(_case(tile, *shape) for shape in shapes),
        "}",
    ]
    return "\n".join(lines)


def _loop(tile: Tile, height: int) -> type[Loop]:
    """Lower tiles are rare, and not worth the time to compile a sliding loop."""
    slides = tile.window > 1 and height == tile.height
    return SlidingLoop if slides else _LOOPS.get(tile.method, Loop)


def _unless_deep(tile: Tile) -> list[str]:
    return [
        "  %steps = mul i64 %taps, %depth",
        f"  %is_deep = icmp sgt i64 %steps, {_LONGEST_RUN}",
        "  br i1 %is_deep, label %deep, label %shallow",
        f"deep:\n  call void @halves({tile.arguments})\n  ret void\nshallow:",
    ]


def _halves(tile: Tile) -> str:
    """Return a function that sums a deep product pairwise, so that its error stays small.

    It halves the taps, or else the one tap's depth. The second half has sums of its own.
    """
    routine, size = Routine(tile, {}), tile.height * tile.row_bytes
    by_taps = routine.compare("sgt", "%taps", 1)
    half = routine.value(f"lshr i64 {routine.select(by_taps, '%taps', '%depth')}, 1")
    first = {
        "%taps": routine.select(by_taps, half, 1),
        "%depth": routine.select(by_taps, "%depth", half),
    }
    taps, depth = routine.select(by_taps, half, 0), routine.select(by_taps, 0, half)
    steps = routine.value(f"mul i64 {first['%taps']}, {first['%depth']}")

    def advanced(start: str, count: str, step: int | str) -> str:
        return routine.value(f"add i64 {start}, {routine.value(f'mul i64 {count}, {step}')}")

    second = {
        "%sums": routine.cell(f"[{size} x i8], align 64"),
        "%resume": "0",
        "%table": routine.at("%table", taps, 8 * TALLEST_TILE),
        "%taps": advanced("%taps", taps, -1),
        "%depth": advanced("%depth", depth, -1),
        "%skipped": advanced("%skipped", depth, tile.steps[0]),
        "%panel": routine.at("%panel", steps, tile.steps[1]),
        "%ahead": advanced("%ahead", steps, "%ahead_step"),
    }
    routine.store(f"<{size} x i8>", second["%sums"], "zeroinitializer")
    for changed in first, second:
        words = (word.split() for word in tile.arguments.split(", "))
        arguments = ", ".join(f"{kind} {changed.get(name, name)}" for kind, name in words)
        routine.line(f"call void @{PREFIX}{tile.name}({arguments})")
    with routine.counting(routine.value(f"mul i64 %height, {tile.vectors}")) as vector:
        places = [routine.at(x, vector, tile.vector_bytes) for x in ("%sums", second["%sums"])]
        halves = (routine.load(routine.sums, place) for place in places)
        routine.store(routine.sums, places[0], routine.plus(*halves))
    return routine.function("halves")


def _skips_odd_bytes(tile: Tile, height: int) -> bool:
    return tile.method == "saturating" and tile.reads_marks(height)


def _case(tile: Tile, height: int, vectors: int) -> str:
    arguments = tile.arguments
    calls = [f"multiply{height}x{vectors}({arguments})"]
    if tile.reads_marks(height):
        calls.insert(0, f"mark{vectors}({arguments})")
    if _skips_odd_bytes(tile, height):
        calls += (f"add_odd{height}({arguments}, i64 {column})" for column in range(vectors))
    lines = [f"tile{height}x{vectors}:", *(f"call void @{call}" for call in calls), "ret void"]
    return "\n  ".join(lines)
