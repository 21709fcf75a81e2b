"""How the host program has Python run a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxc.codegen.program.assembler import Assembler
from onnxc.ir.expr import load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.primitives import Map, PythonCall
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.symbolic.polynomial import as_atom
from onnxc.ir.values import Value
from onnxc.runtime.abi import Call, Status
from onnxc.runtime.python_steps.steps import PythonStep
from onnxc.runtime.tensors import MAPS, containers, is_numeric


def without_first_steps(
    graph: Graph, shapes: Sequence[Shape]
) -> tuple[Graph, list[Shape], list[PythonStep]]:
    """Take out the steps that only turn a map into a numeric tensor, and take that tensor.

    The caller runs them beforehand. Also return the new inputs' shapes.
    """
    nodes, inputs, new_shapes, steps = list(graph), list(graph.inputs), list(shapes), []
    for position, value in enumerate(graph.inputs):
        if len(graph.readers(value)) != 1 or value in graph.outputs:
            continue
        [node] = graph.readers(value)
        if isinstance(node.op, PythonCall) and _is_unpacking(node.op):
            inputs[position] = given = Value(node.output.dtype, node.output.shape)
            new_shapes[position] = given.shape
            steps.append(replace(node.op.step, takes_input=position))
            nodes[nodes.index(node)] = replace(node, op=Map(load(given, dims.indices(given.shape))))
    return graph.with_nodes(nodes, inputs=tuple(inputs)) if steps else graph, new_shapes, steps


def _is_unpacking(op: PythonCall) -> bool:
    step = op.step
    if not step.is_builtin or len(step.inputs) != 1 or len(step.outputs) != 1 or op.symbols:
        return False
    [given], [result] = step.inputs, step.outputs
    is_map = given is not None and not set(containers(given)[:1]).isdisjoint(MAPS)
    return is_map and is_numeric(result)


def without_final_steps(graph: Graph) -> tuple[Graph, dict[int, PythonStep]]:
    """Take out the steps that only turn a numeric tensor into an output, and return that tensor.

    The caller runs them afterwards, which costs far less than calling back into Python.
    """
    nodes, outputs, steps = list(graph), list(graph.outputs), {}
    for position, output in enumerate(graph.outputs):
        node = graph.producers[output]
        if isinstance(node.op, PythonCall) and _is_packaging(node.op) and not graph.readers(output):
            [operand] = node.op.operands
            outputs[position], steps[position] = Value(operand.dtype, operand.shape), node.op.step
            copy = Map(load(operand, dims.indices(operand.shape)))
            nodes[nodes.index(node)] = Node(copy, (outputs[position],), node.origins)
    return graph.with_nodes(nodes, outputs=tuple(outputs)) if steps else graph, steps


def _is_packaging(op: PythonCall) -> bool:
    step = op.step
    is_numbers = [info is not None and is_numeric(info) for info in (*step.inputs, *step.outputs)]
    return (
        step.is_builtin and len(op.operands) == 1 and is_numbers == [True, False] and not op.symbols
    )


def call_step(
    code: Assembler,
    number: int,
    op: PythonCall,
    outputs: Sequence[Value],
    address: Callable[[Value], str],
) -> list[str]:
    """Run a step and bind its symbols. Return where its results are, until the next step."""
    inputs, _ = _tensors(code, [(address(value), value.shape) for value in op.operands])
    results, shapes = _tensors(code, [("null", op.expected(value)) for value in outputs])
    service = code.value(f"call ptr @service(ptr %call, i64 {Call.python_step.offset})")
    stop = code.value(f"call i32 {service}(ptr %call, i64 {number}, ptr {inputs}, ptr {results})")
    code.leave_if(code.value(f"icmp ne i32 {stop}, 0"), Status.STOPPED.name)
    for value, shape in zip(outputs, shapes):
        for axis, size in enumerate(value.shape):
            if (symbol := as_atom(size)) in op.symbols:
                code.known[symbol] = code.value(f"load i64, ptr {code.word(shape, axis)}")
    return [code.value(f"load ptr, ptr {code.word(results, 2 * n)}") for n in range(len(outputs))]


def _tensors(code: Assembler, tensors: Sequence[tuple[str, Shape]]) -> tuple[str, list[str]]:
    """Return an array of the ABI's tensors, and the array that holds each one's shape."""
    array = code.cell(f"[{2 * len(tensors)} x ptr]")
    shapes = [code.cell(f"[{len(shape)} x i64]") for _, shape in tensors]
    for number, ((data, shape), sizes) in enumerate(zip(tensors, shapes)):
        code.line(f"store ptr {data}, ptr {code.word(array, 2 * number)}")
        code.line(f"store ptr {sizes}, ptr {code.word(array, 2 * number + 1)}")
        for axis, size in enumerate(shape):
            code.line(f"store i64 {code.size(size)}, ptr {code.word(sizes, axis)}")
    return array, shapes
