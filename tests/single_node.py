"""Runs a model of one node, with fixed and with dynamic sizes."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from support import assert_same, evaluate, reference


class Fixed(NamedTuple):
    """An operand that is an initializer."""

    data: np.ndarray


def fixed(data, dtype=None):
    return Fixed(np.asarray(data, dtype))


def node_model(op_type, operands, *, opset=22, outputs=1, dynamic=False, **attributes):
    """Return a model and its feed. `outputs` is a count, or says of each whether it is wanted."""
    domain, _, op_type = op_type.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{n}" if is_wanted else "" for n, is_wanted in enumerate(wanted)]
    given = {name: x for name, x in zip(names, operands) if name}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None] * x.ndim if dynamic else x.shape,
            )
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x.data, name) for name, x in given.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


def run(op_type, *operands, **options):
    return evaluate(*node_model(op_type, operands, **options))


def check(op_type, *operands, expected=None, tolerance=2e-5, **options):
    """Compare with `expected`, or else with ONNX Runtime."""
    if expected is None:
        expected = reference(*node_model(op_type, operands, **options))
    for dynamic in False, True:
        assert_same(run(op_type, *operands, dynamic=dynamic, **options), expected, tolerance)
