"""The host program: one function that binds sizes, finds memory, and runs kernels in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxc.codegen.kernels.kernel import CYCLES_PER_THREAD, THREADS, Kernel, Schedule
from onnxc.codegen.program.assembler import SIZE_FUNCTIONS, Assembler
from onnxc.codegen.program.python_steps import call_step, without_final_steps, without_first_steps
from onnxc.codegen.program.weights import Weights
from onnxc.ir.graph import Check, Graph, Node
from onnxc.ir.memory import ALIGNMENT
from onnxc.ir.primitives import Bind, Entropy, If, Loop, PythonCall, Update, View
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size, Symbol
from onnxc.ir.symbolic.polynomial import as_atom
from onnxc.ir.values import Value
from onnxc.runtime.abi import ENTRY, Call, Status

_UNREPORTED = -1  # the step of a kernel that is not its node's last

_SUPPORT = f"""
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i32 @getentropy(ptr, i64)

define internal ptr @service(ptr %call, i64 %offset) alwaysinline {{
  %at = getelementptr i8, ptr %call, i64 %offset
  %service = load ptr, ptr %at
  ret ptr %service
}}

; Run a kernel, on as many threads as its cycles are worth. Return whether to stop, with a status.
define internal i1 @launch(ptr %call, ptr %status, ptr %kernel, ptr %arguments,
                           i64 %tasks, i64 %cycles, i64 %step, i32 %failures) {{
entry:
  %has_tasks = icmp sgt i64 %tasks, 0
  br i1 %has_tasks, label %weigh, label %finished
weigh:
  %worth = sdiv i64 %cycles, {CYCLES_PER_THREAD}
  %is_short = icmp slt i64 %worth, 2
  br i1 %is_short, label %alone, label %together
alone:
  %own = call i32 %kernel(ptr %arguments, i64 0, i64 %tasks, i64 0)
  br label %ran
together:
  %parallel_for = call ptr @service(ptr %call, i64 {Call.parallel_for.offset})
  %threads.at = getelementptr i8, ptr %call, i64 {Call.threads.offset}
  %allowed = load i64, ptr %threads.at
  %is_small = icmp slt i64 %worth, %allowed
  %threads = select i1 %is_small, i64 %worth, i64 %allowed
  store i64 %threads, ptr %threads.at
  %shared = call i32 %parallel_for(ptr %call, ptr %kernel, ptr %arguments, i64 %tasks)
  store i64 %allowed, ptr %threads.at
  br label %ran
ran:
  %fault = phi i32 [%own, %alone], [%shared, %together]
  %is_fine = icmp eq i32 %fault, 0
  br i1 %is_fine, label %finished, label %failed
failed:
  %failure = add i32 %fault, %failures
  store i32 %failure, ptr %status
  ret i1 true
finished:
  store i32 {Status.STOPPED:d}, ptr %status
  %stop = call i1 @report(ptr %call, i64 %step, ptr %arguments)
  ret i1 %stop
}}

; Tell the observer, if there is one, that a step is done. Return whether to stop.
define internal i1 @report(ptr %call, i64 %step, ptr %arguments) {{
entry:
  %observe = call ptr @service(ptr %call, i64 {Call.observe.offset})
  %is_observed = icmp ne ptr %observe, null
  %is_step = icmp ne i64 %step, {_UNREPORTED}
  %is_due = and i1 %is_observed, %is_step
  br i1 %is_due, label %report, label %done
report:
  %answer = call i32 %observe(ptr %call, i64 %step, ptr %arguments)
  %stop = icmp ne i32 %answer, 0
  ret i1 %stop
done:
  ret i1 false
}}

define internal i1 @is_cancelled(ptr %call) {{
entry:
  %cancelled = call ptr @service(ptr %call, i64 {Call.cancelled.offset})
  %can_ask = icmp ne ptr %cancelled, null
  br i1 %can_ask, label %ask, label %done
ask:
  %answer = call i32 %cancelled(ptr %call)
  %stop = icmp ne i32 %answer, 0
  ret i1 %stop
done:
  ret i1 false
}}
"""
_EXITS = "\n".join(
    [
        *(f"{status.name}:\n  ret i32 {status:d}" for status in Status),
        "FAILED:\n  %reason = load i32, ptr %status\n  ret i32 %reason",
    ]
)


@dataclass(frozen=True)
class Step:
    node: Node
    kernel: Kernel


class HostProgram:
    """Its LLVM IR is `source`. `shapes` are the inputs', whose axes bind the graph's symbols."""

    def __init__(self, graph: Graph, shapes: Sequence[Shape], schedule: Schedule) -> None:
        self.weights = Weights()
        self.failures: list[str] = []
        self.steps: list[Step] = []
        graph, shapes, self.python_steps = without_first_steps(graph, shapes)
        graph, self.final_steps = without_final_steps(graph)
        self.slots = len(graph.outputs)
        self._schedule = schedule
        self._code = Assembler()
        self._pending: list[Check] = []
        self._scratch_slot = self._new_slots()
        self._words = 1

        self._read_inputs(graph, shapes)
        self._graph(graph, [str(slot) for slot in range(len(graph.outputs))])
        self._write_outputs(graph)
        lines = [
            *self._declarations(),
            SIZE_FUNCTIONS + _SUPPORT,
            f"define i32 @{ENTRY}(ptr %call, ptr %weights, ptr %inputs, ptr %outputs) {{",
            f"  %arguments = alloca [{self._words} x i64], align 64\n  %status = alloca i32",
            f"  %reserve = call ptr @service(ptr %call, i64 {Call.reserve.offset})",
            f"{self._code.body()}\n  ret i32 0\n{_EXITS}\n}}\n",
        ]
        self.source = "\n".join(lines)

    @property
    def kernels(self) -> list[Kernel]:
        return [stage for step in self.steps for stage in step.kernel.stages]

    def _declarations(self) -> list[str]:
        symbols = dict.fromkeys(kernel.function.symbol for kernel in self.kernels)
        return [f"declare i32 @{symbol}(ptr, i64, i64, i64)" for symbol in symbols]

    def _new_slots(self, count: int = 1) -> int:
        self.slots += count
        return self.slots - count

    def _read_inputs(self, graph: Graph, shapes: Sequence[Shape]) -> None:
        code = self._code
        code.known[THREADS] = self._load("%call", Call.threads.offset // 8)
        implied: list[tuple[str, Size]] = []  # the axes whose sizes follow from the others'
        for number, (value, shape) in enumerate(zip(graph.inputs, shapes, strict=True)):
            code.known[value] = self._load("%inputs", 2 * number, "ptr")
            sizes = self._load("%inputs", 2 * number + 1, "ptr")
            for axis, size in enumerate(shape):
                given = self._load(sizes, axis)
                if (symbol := as_atom(size)) and symbol not in code.known:
                    code.known[symbol] = given
                    is_absurd = code.compare("ugt", given, dims.LONGEST_AXIS)
                    code.leave_if(is_absurd, Status.WRONG_SHAPE.name)
                else:
                    implied.append((given, size))
        for given, size in implied:
            code.leave_if(code.compare("ne", given, code.size(size)), Status.WRONG_SHAPE.name)

    def _write_outputs(self, graph: Graph) -> None:
        code = self._code
        for number, value in enumerate(graph.outputs):
            code.line(f"store ptr {self._address(value)}, ptr {code.word('%outputs', 2 * number)}")
            sizes = self._load("%outputs", 2 * number + 1, "ptr")
            for axis, size in enumerate(value.shape):
                code.line(f"store i64 {code.size(size)}, ptr {code.word(sizes, axis)}")

    def _load(self, base: str, position: int = 0, kind: str = "i64") -> str:
        address = self._code.word(base, position) if position else base
        return self._code.value(f"load {kind}, ptr {address}")

    def _offset(self, base: str, offset: Size) -> str:
        return self._code.value(f"getelementptr i8, ptr {base}, i64 {self._code.size(offset)}")

    def _address(self, value: Value) -> str:
        if value.data is not None:
            return self._offset("%weights", self.weights.offset(value.data))
        return self._code.known[value]

    def _reserve(self, slot: int | str, size: str, kept: str = "0") -> str:
        code = self._code
        memory = code.value(f"call ptr %reserve(ptr %call, i64 {slot}, i64 {size}, i64 {kept})")
        code.leave_if(code.value(f"icmp eq ptr {memory}, null"), Status.OUT_OF_MEMORY.name)
        return memory

    def _copy(self, target: str, value: Value) -> None:
        self._fill(target, self._address(value), value.nbytes)

    def _fill(self, target: str, source: str, size: Size) -> None:
        """Copy to a tensor from the host's memory."""
        operands = f"ptr {target}, ptr {source}, i64 {self._code.size(size)}"
        self._code.line(f"call void @llvm.memcpy.p0.p0.i64({operands}, i1 false)")

    def _readable(self, value: Value) -> str:
        """Return an address at which the host can read a tensor."""
        return self._address(value)

    def _require(self, holds: str, message: str, *details: str) -> None:
        code, failing, following = self._code, self._code.label(), self._code.label()
        self.failures.append(message)
        code.line(f"br i1 {holds}, label %{following}, label %{failing}")
        code.start(failing)
        for position, detail in enumerate(details, Call.details.offset // 8):
            code.line(f"store i64 {detail}, ptr {code.word('%call', position)}")
        code.line(f"ret i32 {len(self.failures)}")
        code.start(following)

    def _run_checks(self) -> None:
        code = self._code
        checks, self._pending = self._pending, []
        for check in checks:
            if not all(symbol in code.known for symbol in check.symbols):
                self._pending.append(check)
                continue
            left, right = code.size(check.left), code.size(check.right)
            holds = code.compare("sle" if check.relation == "<=" else "eq", left, right)
            if check.relation == "broadcasts to":
                holds = code.value(f"or i1 {holds}, {code.compare('eq', left, 1)}")
            self._require(holds, check.explanation, left, right)

    def _graph(self, graph: Graph, output_slots: Sequence[str]) -> None:
        code, plan = self._code, graph.plan
        assert plan is not None
        enclosing, self._pending = self._pending, list(graph.checks)
        self._run_checks()
        slots = dict(zip(graph.outputs, output_slots, strict=True))
        arenas: dict[int, str] = {}
        for node in graph:
            results = self._ask_python(node)  # first, since that decides the outputs' sizes
            for value in node.outputs:
                if value in slots:
                    code.known[value] = self._reserve(slots[value], code.size(value.nbytes))
                elif place := plan.placements.get(value):
                    if place.arena not in arenas:
                        size = code.size(plan.arenas[place.arena])
                        arenas[place.arena] = self._reserve(self._new_slots(), size)
                    code.known[value] = self._offset(arenas[place.arena], place.offset)
            for value, result in zip(node.outputs, results):
                self._fill(self._address(value), result, value.nbytes)
            self._node(node, {v: plan.overwrites[v] for v in node.outputs if v in plan.overwrites})
            if node.op.binds():
                self._run_checks()
        self._pending = enclosing

    def _node(self, node: Node, overwrites: Mapping[Value, Value]) -> None:
        op, known = node.op, self._code.known
        if isinstance(op, View):
            start = op.start * op.source.dtype.itemsize
            known[node.output] = self._offset(self._address(op.source), start)
        elif isinstance(op, Update):
            known[node.output] = self._address(op.state)
            self._launch(node, self._schedule(node, overwrites))
        elif isinstance(op, Bind):
            known[op.symbol] = self._load(self._readable(op.source), op.position)
        elif isinstance(op, Entropy):
            self._draw(op, self._address(node.output))
        elif isinstance(op, If):
            self._if(op, node.outputs)
        elif isinstance(op, Loop):
            self._loop(op, node.outputs)
        elif not isinstance(op, PythonCall) and any(value.size != 0 for value in node.outputs):
            self._launch(node, self._schedule(node, overwrites))

    def _ask_python(self, node: Node) -> list[str]:
        if not isinstance(node.op, PythonCall):
            return []
        self.python_steps.append(node.op.step)
        return call_step(
            self._code, len(self.python_steps) - 1, node.op, node.outputs, self._readable
        )

    def _launch(self, node: Node, kernel: Kernel) -> None:
        code = self._code
        for buffer in kernel.partials:
            code.known[buffer] = self._reserve(self._new_slots(), code.size(buffer.nbytes))
        for stage in kernel.earlier:
            self._launch_stage(stage, _UNREPORTED)
        self._launch_stage(kernel, len(self.steps))
        self.steps.append(Step(node, kernel))

    def _launch_stage(self, kernel: Kernel, step: int) -> None:
        code = self._code
        arguments = [f"ptr {self._address(buffer)}" for buffer in kernel.buffers]
        starts: list[Size] = [0]
        for buffer in kernel.scratch:
            starts.append(starts[-1] + dims.round_up(buffer.nbytes, 2 * ALIGNMENT))
        if kernel.scratch:
            workers = dims.minimum(kernel.tasks, THREADS.dim)
            scratch = self._reserve(self._scratch_slot, code.size(starts[-1] * workers))
            arguments += [f"ptr {self._offset(scratch, start)}" for start in starts[:-1]]
        self._pass([*arguments, *(f"i64 {code.size(n)}" for n in (*kernel.sizes, starts[-1]))])
        failed = code.value(
            f"call i1 @launch(ptr %call, ptr %status, ptr @{kernel.function.symbol},"
            f" ptr %arguments, i64 {code.size(kernel.tasks)}, i64 {code.size(kernel.cycles)},"
            f" i64 {step}, i32 {len(self.failures)})"
        )
        code.leave_if(failed, "FAILED")
        self._add_faults(kernel)

    def _pass(self, arguments: Sequence[str]) -> None:
        for position, argument in enumerate(arguments):
            self._code.line(f"store {argument}, ptr {self._code.word('%arguments', position)}")
        self._words = max(self._words, len(arguments))

    def _add_faults(self, kernel: Kernel) -> None:
        messages = map(str, kernel.faults)
        self.failures += [text.replace("{", "{{").replace("}", "}}") for text in messages]

    def _draw(self, op: Entropy, target: str) -> None:
        """The system is asked each time, so that forked processes differ."""
        code = self._code
        drawn = code.cell()
        if op.reproducible:
            counter = self._load("%call", Call.draws.offset // 8, "ptr")
            count = code.value(f"atomicrmw add ptr {counter}, i64 1 monotonic")
            code.line(f"store i64 {count}, ptr {drawn}")
        else:
            error = code.value(f"call i32 @getentropy(ptr {drawn}, i64 8)")
            self._require(code.value(f"icmp eq i32 {error}, 0"), "the system gave no random bytes")
        self._fill(target, drawn, 8)

    def _if(self, op: If, outputs: Sequence[Value]) -> None:
        code = self._code
        results = _Variables(code, outputs, op.symbols)
        first = self._new_slots(len(outputs))
        *labels, end = (code.label() for _ in range(3))
        taken = code.compare("ne", code.size(op.condition), 0)
        code.line(f"br i1 {taken}, label %{labels[0]}, label %{labels[1]}")
        for label, branch in zip(labels, op.graphs()):
            code.start(label)
            with code.scope():
                self._graph(branch, [str(first + number) for number in range(len(outputs))])
                results.set(map(self._address, branch.outputs), (v.shape for v in branch.outputs))
            code.line(f"br label %{end}")
        code.start(end)
        results.bind(outputs)

    def _loop(self, op: Loop, outputs: Sequence[Value]) -> None:
        """A carried value has two slots, which the iterations write in turn."""
        code, body, count = self._code, op.body, len(op.initial)
        iteration, *axes = body.parameters
        pairs = [self._new_slots(2) for _ in op.initial]
        stacks = [self._new_slots(2) for _ in outputs[count:]]
        carried = _Variables(code, body.inputs, axes)
        stacked = _Variables(code, outputs[count:], op.symbols)
        copies = [self._reserve(n + 1, code.size(v.nbytes)) for n, v in zip(pairs, op.initial)]
        for copy, value in zip(copies, op.initial):
            self._copy(copy, value)
        carried.set(copies, (value.shape for value in op.initial))
        empty = [(0,) * len(value.shape) for value in outputs[count:]]
        stacked.set([self._reserve(slot, "0") for slot in stacks], empty)
        limit, counter, test, end = code.size(op.limit), code.cell(), code.label(), code.label()
        code.line(f"store i64 0, ptr {counter}")
        code.line(f"br label %{test}")

        code.start(test)
        with code.scope():
            done = code.known[iteration] = self._load(counter)
            code.leave_if(code.compare("sge", done, limit), end)
            carried.bind(body.inputs)
            if op.conditional:
                flag = self._load(self._readable(body.inputs[0]), kind="i8")
                code.leave_if(code.value(f"icmp eq i8 {flag}, 0"), end)
            code.leave_if(code.value("call i1 @is_cancelled(ptr %call)"), Status.STOPPED.name)
            parity = code.value(f"and i64 {done}, 1")
            turns = [code.value(f"add i64 {parity}, {slot}") for slot in pairs]
            self._graph(body, [*turns, *(str(slot + 1) for slot in stacks)])
            successors, layers = body.outputs[:count], body.outputs[count:]
            carried.set(map(self._address, successors), (value.shape for value in successors))
            self._append(stacked, stacks, layers, iteration.dim)
            code.line(f"store i64 {code.value(f'add i64 {done}, 1')}, ptr {counter}")
        code.line(f"br label %{test}")

        code.start(end)
        carried.bind(outputs[:count])
        stacked.bind(outputs[count:])

    def _append(
        self, stacked: _Variables, slots: Sequence[int], layers: Sequence[Value], done: Size
    ) -> None:
        code = self._code
        for (number, axis), cell in stacked.sizes.items():
            if axis:
                size = code.size(layers[number].shape[axis - 1])
                is_first = code.compare("eq", code.size(done), 0)
                is_same = code.compare("eq", size, self._load(cell))
                message = "a loop's stacked output changed shape between iterations"
                self._require(code.value(f"or i1 {is_first}, {is_same}"), message)
        memories = []
        for slot, layer in zip(slots, layers):
            used = done * layer.nbytes
            memories.append(self._reserve(slot, code.size(used + layer.nbytes), code.size(used)))
            self._copy(self._offset(memories[-1], used), layer)
        stacked.set(memories, ((done + 1, *layer.shape) for layer in layers))


class _Variables:
    """Tensors that control flow assigns: an address for each, and the sizes that are `symbols`."""

    def __init__(self, code: Assembler, values: Sequence[Value], symbols: Iterable[Symbol]) -> None:
        self._code, wanted = code, set(symbols)
        self._addresses = [code.cell("ptr") for _ in values]
        self.sizes = {
            (number, axis): code.cell()
            for number, value in enumerate(values)
            for axis, size in enumerate(value.shape)
            if as_atom(size) in wanted
        }

    def set(self, addresses: Iterable[str], shapes: Iterable[Shape]) -> None:
        for address, cell in zip(addresses, self._addresses, strict=True):
            self._code.line(f"store ptr {address}, ptr {cell}")
        listed = list(shapes)
        for (number, axis), cell in self.sizes.items():
            self._code.line(f"store i64 {self._code.size(listed[number][axis])}, ptr {cell}")

    def bind(self, values: Sequence[Value]) -> None:
        code = self._code
        for value, cell in zip(values, self._addresses, strict=True):
            code.known[value] = code.value(f"load ptr, ptr {cell}")
        for (number, axis), cell in self.sizes.items():
            code.known[as_atom(values[number].shape[axis])] = code.value(f"load i64, ptr {cell}")
