"""Streaming attention against NumPy in float64: on the emulator or a GPU, and as PTX."""

import re

import ml_dtypes
import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.targets.cuda.lowering.toolkit import assemble

from support.gpus import TARGET, needs_cuda
from support.models import assert_same, floats, parse
from support.ptx import interpreting

pytestmark = needs_cuda
LOWEST = np.finfo(np.float32).min


def attention(dtype, queries, keys, depth, width, heads=(1, 1)):
    """There are `heads[1]` heads of queries for each of `heads[0]` heads of keys and values."""
    kind, (shared, group) = np.dtype(dtype).name.replace("32", ""), heads
    return parse(
        f"""({kind}[{shared}, {group}, {queries}, {depth}] q,
             {kind}[{shared}, 1, {keys}, {depth}] k, {kind}[{shared}, 1, {keys}, {width}] v,
             {kind}[{queries}, {keys}] mask) => (y) {{
            kt = Transpose<perm=[0, 1, 3, 2]>(k)  products = MatMul(q, kt)
            scores = Add(products, mask)  weights = Softmax(scores)  y = MatMul(weights, v)
        }}"""
    )


def feed_of(dtype, queries, keys, depth, width, heads=(1, 1)):
    feed = {
        "q": floats(*heads, queries, depth) / depth**0.5,
        "k": floats(heads[0], 1, keys, depth, seed=1),
        "v": floats(heads[0], 1, keys, width, seed=2),
        "mask": np.where(floats(queries, keys, seed=3) > 1, -np.inf, floats(queries, keys)),
    }
    feed["mask"][:, -1:] = 0
    return {name: x.astype(dtype) for name, x in feed.items()}


def expect(model, feed, tolerance):
    with np.errstate(invalid="ignore"):
        q, k, v, mask = (x.astype(np.float64) for x in feed.values())
        scores = q @ k.swapaxes(2, 3) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        y = np.einsum("...qk,...kf->...qf", weights / weights.sum(-1, keepdims=True), v)
    assert_same([model(**feed)], [y.astype(feed["q"].dtype)], tolerance)


@pytest.fixture(scope="module")
def exact():
    return onnxc.compile(attention(np.float32, "s", "t", 20, 12, (2, 3)), TARGET)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(0, 3), (2, 0), (1, 1), (2, 700), (23, 70), (1400, 33)]
)
def test_any_length(exact, monkeypatch, queries, keys, backwards):
    monkeypatch.setattr(Emulator, "runs_backwards", backwards)
    expect(exact, feed_of(np.float32, queries, keys, 20, 12, (2, 3)), 2e-6)


@pytest.mark.parametrize("queries", [5, 40])
def test_what_is_not_finite_reaches_only_its_own_results(exact, queries):
    feed = feed_of(np.float32, queries, 100, 20, 12, (2, 3))
    q, k, v, mask = feed.values()
    mask[0], mask[1], mask[2, :70], mask[3, 80] = -np.inf, LOWEST, -np.inf, np.inf
    q[0, 1, 4, 2], v[0, 0, 99, 3], v[0, 0, 50, 5], k[1, 0, 64, 0] = np.nan, np.inf, np.nan, np.nan
    expect(exact, feed, 2e-6)


def test_the_error_does_not_grow_with_the_length(exact):
    feed = feed_of(np.float32, 6, 9000, 20, 12, (2, 3))
    feed["q"][:], feed["mask"][:], feed["v"][:] = 0, 0, 0.7
    expect(exact, feed, 2e-6)


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "options", "tolerance"),
    [
        (ml_dtypes.bfloat16, 19, 9, {}, 2e-2),  # no line is aligned
        (np.float32, 24, 16, {"precision": "tf32"}, 2e-3),
        (np.float32, 136, 132, {"arch": "sm_75"}, 2e-6),  # in slices, with no asynchronous copies
    ],
)
def test_types_and_head_sizes(dtype, depth, width, options, tolerance):
    sizes = dtype, 18, 70, depth, width
    expect(onnxc.compile(attention(*sizes), TARGET, **options), feed_of(*sizes), tolerance)


def test_the_ptx_of_halves():
    model = attention(np.float16, "s", "t", 64, 32, (1, 2))
    with interpreting() as launches:
        compiled = onnxc.compile(model, "cuda", arch="sm_80")
        for queries, keys in (40, 150), (1, 200), (1, 70):
            expect(compiled, feed_of(np.float16, queries, keys, 64, 32, (1, 2)), 2e-3)
    whole, split, join, *shorter = launches
    assert [x.blocks for x in shorter] == [split.blocks, join.blocks] and split.blocks > 4
    for launch in whole, split:
        assert b"mma.sync.aligned.m16n8k16" in launch.ptx and b"cp.async.cg" in launch.ptx
        assert not any("ldmatrix" in text for text in launch.conflicts)
    for report in (assemble(whole.ptx, capability)[1] for capability in (80, 90)):
        assert re.findall(r"(\d+) bytes (?:spill|stack)", report) == ["0"] * 3, report


def test_long_attention_keeps_no_scores_in_global_memory():
    result = build(attention(np.float16, 4096, 4096, 16, 16), Options("cuda-emulator"))
    [step] = result.program.steps
    [kernel] = step.kernel.stages
    assert not kernel.scratch and not result.stages[-1].graph.plan.placements
