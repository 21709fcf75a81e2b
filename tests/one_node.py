"""Runs a single operator, with fixed and with dynamic sizes, beside ONNX Runtime.

The NumPy evaluator runs it, unless ONNXC_TEST_ENGINE=compiled is set.
"""

import os
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from conformance.node_tests import ENGINES
from support import assert_same, reference

engine = ENGINES[os.environ.get("ONNXC_TEST_ENGINE", "evaluator")]


@dataclass
class Weight:
    """An operand that is an initializer."""

    data: np.ndarray


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def codes(dtype, *shape, seed=0):
    """Return integers from the whole range of a type."""
    limits = np.iinfo(dtype)
    generator = np.random.default_rng([seed, *shape])
    return np.asarray(generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def build(op, *operands, opset=21, ml_opset=3, outputs=1, dynamic=False, attributes=(), **more):
    """Return the model and its feed. `op` may start with a domain."""
    domain, _, op_type = op.rpartition(".")
    names = ["" if x is None else f"x{number}" for number, x in enumerate(operands)]
    weights = {name: x.data for name, x in zip(names, operands) if isinstance(x, Weight)}
    feed = {name: np.asarray(x) for name, x in zip(names, operands) if name and name not in weights}
    results = [f"y{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **dict(attributes), **more)],
        "g",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None] * x.ndim if dynamic else x.shape,
            )
            for name, x in feed.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(np.asarray(data), name) for name, data in weights.items()],
    )
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": ml_opset}
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def run(op, *operands, **settings):
    model, feed = build(op, *operands, **settings)
    return engine(model)(feed)


def check(op, *operands, expected=None, tolerance=2e-5, steps=0, **settings):
    """Quantized results may differ by `steps`, in a few elements."""
    if expected is None:
        expected = reference(*build(op, *operands, **settings))
    for dynamic in False, True:
        actual = run(op, *operands, dynamic=dynamic, **settings)
        if not steps:
            assert_same(actual, expected, tolerance)
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            errors = np.abs(ours.astype(np.int64) - theirs)
            assert errors.max() <= steps and errors.mean() < 0.05


def check_model(model, *feeds):
    """One import must serve every feed."""
    ours = engine(model)
    for feed in feeds:
        assert_same(ours(feed), reference(model, feed))
