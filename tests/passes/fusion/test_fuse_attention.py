"""Which spellings of attention become one node for a GPU, and that it computes what they did."""

from dataclasses import replace

import numpy as np
import pytest

from onnxc.frontend.importer import import_model
from onnxc.ir.primitives import Contract, WholeAttention
from onnxc.ir.verifier import verify_graph
from onnxc.passes.order import selected_passes
from onnxc.targets.cuda.arch import Gpu

from support.models import assert_same, floats, parse, reference

INPUTS = "(@[n, 4, s, 8] q, @[n, 4, t, 8] k, @[n, 4, t, 8] v, @[n, 1, s, t] mask)"
PRODUCT = "kt = Transpose<perm=[0, 1, 3, 2]>(k)  raw = MatMul(q, kt)"
MASKED = f"{PRODUCT}  scaled = Div(raw, root)  x = Add(scaled, mask)"
FLAT = " ".join(
    f"{x}t = Transpose<perm=[0, 2, 1, 3]>({x})  {x}f = Reshape({x}t, flat)" for x in "qkv"
)
STREAMED = {
    "eager": f"{MASKED}  p = Softmax(x)  y = MatMul(p, v)",
    "sdpa": """kt = Transpose<perm=[0, 1, 3, 2]>(k)  qs = Mul(q, root)  ks = Mul(root, kt)
        raw = MatMul(qs, ks)  x = Add(raw, mask)  p = Softmax(x)
        bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v)""",
    "spelled-out": f"""{MASKED}  top = ReduceMax(x, last)  less = Sub(x, top)  e = Exp(less)
        total = ReduceSum(e, last)  p = Div(e, total)  y = MatMul(p, v)""",
    "tested-peak": f"""{MASKED}  top = ReduceMax(x, last)  blind = IsInf(top)
        shift = Where(blind, zero, top)  less = Sub(x, shift)  e = Exp(less)
        total = ReduceSum(e, last)  safe = Where(blind, root, total)  p = Div(e, safe)
        y = MatMul(p, v)""",
    "einsum": """raw = Einsum<equation="bhqd,bhkd->bhqk">(q, k)  p = Softmax(raw)
        y = Einsum<equation="bhqk,bhkd->bqhd">(p, v)""",
    "transposed": """qt = Transpose<perm=[0, 1, 3, 2]>(q)  raw = MatMul(k, qt)
        p = Softmax<axis=2>(raw)  vt = Transpose<perm=[0, 1, 3, 2]>(v)  y = MatMul(vt, p)""",
    "standard": "y = Attention<softcap=3.0, is_causal=1>(q, k, v)",
    "microsoft": f"{FLAT}  y = com.microsoft.MultiHeadAttention<num_heads=4>(qf, kf, vf, , , mask)",
}
KEPT = {
    "read-weights": f"{MASKED}  p = Softmax(x)  z = MatMul(p, v)  m = ReduceMax(p)  y = Add(z, m)",
    "other-axis": f"{PRODUCT}  p = Softmax<axis=2>(raw)  y = MatMul(p, v)",
    "masked-later": f"{PRODUCT}  p = Softmax(raw)  m = Exp(mask)  w = Mul(p, m)  y = MatMul(w, v)",
    "rounded": f"""{PRODUCT}  p = Softmax(raw)  h = Cast<to=16>(p)  w = Cast<to=1>(h)
        y = MatMul(w, v)""",
    "padded": f"""{PRODUCT}  x = Pad(raw, one_more, , last)  p = Softmax(x)
        w = Pad(v, one_more, , keys)  y = MatMul(p, w)""",
}


def model_of(body, dtype=np.float32):
    inputs = INPUTS.replace("@", "float" if dtype == np.float32 else "float16")
    numbers = {"last": [-1], "keys": [2], "one_more": [0, 1], "flat": [0, 0, 32]}
    return parse(f"{inputs} => (y) {{ {body} }}", 23, root=dtype(0.7), zero=dtype(0), **numbers)


def fused(model):
    imported = import_model(model)
    graph = imported.graph
    for entry in selected_passes(3, ()):
        graph = entry(graph, Gpu())
    verify_graph(graph)
    return replace(imported, graph=graph)


def feed_of(keys, dtype=np.float32):
    """One query sees no key, and another only keys that are masked by a finite amount."""
    mask = floats(2, 1, 5, keys).astype(dtype)
    mask[0, 0, 1], mask[1, 0, 2, :2] = -np.inf, -np.inf
    mask[1, 0, 3] = np.finfo(dtype).min if dtype == np.float32 else -100
    tensors = {
        "q": floats(2, 4, 5, 8),
        "k": floats(2, 4, keys, 8),
        "v": floats(2, 4, keys, 8, seed=1),
    }
    return {name: x.astype(dtype) for name, x in tensors.items()} | {"mask": mask}


@pytest.mark.parametrize("name", STREAMED)
def test_attention_becomes_one_node(name):
    imported, feed = fused(model := model_of(STREAMED[name])), feed_of(7)
    kinds = [type(node.op) for node in imported.graph.walk()]
    assert kinds.count(WholeAttention) == 1 and len(kinds) <= 1 + (name == "microsoft")
    assert_same(imported.evaluate(feed), reference(model, feed))


@pytest.mark.parametrize("name", ["eager", "sdpa", "standard"])
def test_halves_are_read_and_written_as_they_are(name):
    imported, feed = fused(model := model_of(STREAMED[name], np.float16)), feed_of(7, np.float16)
    [node] = imported.graph
    assert {x.dtype for x in (*node.inputs, node.output)} == {np.dtype(np.float16)}
    assert_same(imported.evaluate(feed), reference(model, feed), 4e-3)


def test_no_keys_give_zeros():
    [y] = fused(model_of(STREAMED["eager"])).evaluate(feed_of(0))
    assert y.shape == (2, 4, 5, 8) and not y.any()


@pytest.mark.parametrize("name", KEPT)
def test_what_streaming_would_change_is_kept(name):
    assert [type(node.op) for node in fused(model_of(KEPT[name])).graph.walk()].count(Contract) == 2
