"""Changes to a generator's ONNX models, which suit them to its calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx.helper import make_node, make_opsetid

from onnxc.frontend.files.protos import initializers, subgraphs
from onnxc.frontend.files.reader import read_model
from onnxc.frontend.nodes import walk
from onnxc.frontend.registry import OWN_DOMAIN
from onnxc.generation.programs import ports

_INTEGER_PRODUCTS = ("MatMulInteger", "MatMulIntegerToFloat")


def read(path: Path) -> onnx.ModelProto:
    """Weights that are also inputs are frozen, and tensors get the names that Optimum gives."""
    model = read_model(path)
    stored = initializers(model.graph)
    keep(model.graph.input, [x.name for x in model.graph.input if x.name not in stored])
    infos = *model.graph.input, *model.graph.output
    if renamed := {x.name: new for x in infos if (new := ports.usual_name(x.name)) != x.name}:
        for node in walk(model.graph.node):
            for names in node.input, node.output:
                names[:] = [renamed.get(name, name) for name in names]
        for info in infos:
            info.name = renamed.get(info.name, info.name)
    return model


def keep(infos: Any, names: Sequence[str]) -> None:
    by_name = {info.name: info for info in infos}
    del infos[:]
    infos.extend(by_name[name] for name in names)


def keep_all_rows(model: onnx.ModelProto) -> None:
    """Stop GroupQueryAttention from evicting the rows that have left its window.

    It sees the same keys either way. But a cache that keeps them needs no moving, and can go back
    to an earlier token.
    """
    for node in walk(model.graph.node):
        for attribute in node.attribute if node.op_type == "GroupQueryAttention" else ():
            if attribute.name == "sliding_window_cache":
                attribute.i = 0


def quantize_by_tokens(model: onnx.ModelProto) -> None:
    """Give each token its own range of bytes, as it has when it is fed alone.

    With one range for a call, an answer would depend on which tokens happen to share it.
    """
    readers, nodes = _readers(model), list(walk(model.graph.node))
    for node in (node for node in nodes if node.op_type == "DynamicQuantizeLinear"):
        codes = node.output[0]
        if all(x.op_type in _INTEGER_PRODUCTS and x.input[1] != codes for x in readers[codes]):
            node.op_type, node.domain = "DynamicQuantizeRows", OWN_DOMAIN
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        for place, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "DynamicQuantizeMatMul":
                graph.node.insert(place, _without_quantization(node))
    model.opset_import.append(make_opsetid(OWN_DOMAIN, 1))


def _without_quantization(product: onnx.NodeProto) -> onnx.NodeProto:
    """Make a product take codes, and return the node that makes them."""
    x, weights, scales, zeros, bias = [*product.input, "", ""][:5]
    codes, scale, zero = (f"{product.output[0]}/{x}" for x in ("codes", "scale", "zero"))
    product.op_type = "MatMulIntegerToFloat"
    product.input[:] = codes, weights, scale, scales, zero, zeros, bias
    return make_node("DynamicQuantizeRows", [x], [codes, scale, zero], domain=OWN_DOMAIN)


def skip_casts(model: onnx.ModelProto, states: Sequence[str]) -> None:
    """Keep a state in the type that the model converts it to, and at its end back from."""
    readers, inputs = _readers(model), {info.name: info for info in model.graph.input}
    casts = {node.output[0]: node for node in model.graph.node if node.op_type == "Cast"}
    for name, output in zip(states, model.graph.output[1:], strict=True):
        types = {_target(x).i if x.op_type == "Cast" else 0 for x in readers[name]}
        if len(types) == 1 and all(types) and output.name in casts and not readers[output.name]:
            [inner] = types
            _target(casts[output.name]).i = inner
            inputs[name].type.tensor_type.elem_type = output.type.tensor_type.elem_type = inner


def _target(cast: onnx.NodeProto) -> onnx.AttributeProto:
    return next((x for x in cast.attribute if x.name == "to"), onnx.AttributeProto())


def _readers(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in walk(model.graph.node):
        for name in node.input:
            readers[name].append(node)
    return readers
