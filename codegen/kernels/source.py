"""Write one kernel's Python source: its blocks, its names and its integer arithmetic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from onnxc.codegen.kernels.kernel import Function, Kernel
from onnxc.ir.dtypes import DType
from onnxc.ir.expr import binding
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Call, Index, Size, Symbol
from onnxc.ir.symbolic.indexing import Flattener, unravel
from onnxc.ir.symbolic.polynomial import (
    Atom,
    Monomial,
    atoms_of,
    bounds,
    format_size,
    polynomial,
    replace_atoms,
    terms_of,
)
from onnxc.ir.values import Origin, Value

_FEWEST_HOISTED_TERMS = 3


class Local(Atom):
    """An integer variable of the kernel."""

    def __init__(self, name: str, size: Size) -> None:
        super().__init__(name, max(bounds(size)[0], 0), bounds(size)[1], [self])
        self.typical = max(dims.typical(size), 0)


class _Passed(Atom):
    """A size that the host program computes, and passes to the kernel."""

    def __init__(self, name: str, size: Size) -> None:
        super().__init__(name, *bounds(size), [])


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    names: dict[Hashable, str] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    is_loop: bool = False


class Source:
    """Names are remembered for as long as their block is open, so nothing is computed twice.

    No name comes from the model. `overwrites` maps outputs to the inputs that they replace.
    """

    task_parameters: tuple[str, ...] = ("first", "last")

    def __init__(self, outputs: Sequence[Value], overwrites: Mapping[Value, Value]) -> None:
        self.flatten = Flattener()
        self.needs: list[Hashable] = []
        self.plans: list[str] = []
        self._outputs, self._overwrites = outputs, overwrites
        self._blocks = [_Block()]
        self._counts: Counter[str] = Counter()
        self._buffers: dict[Value, str] = {}
        self._scratch: dict[Value, str] = {}
        self._passed: dict[Size, _Passed] = {}
        self._faults: dict[Origin, int] = {}

    def sibling(self, outputs: Sequence[Value] = ()) -> Source:
        """Return the source of another kernel of this node, by default with the same outputs."""
        other = Source(outputs, {}) if outputs else Source(self._outputs, self._overwrites)
        other.flatten = self.flatten
        return other

    def line(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def comment(self, text: str) -> None:
        self.line(f"# {text}")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._blocks.append(_Block(is_loop=header.startswith("for ")))
        yield
        lines = self._blocks.pop().lines
        lines += ["pass"] * all(line.startswith("#") for line in lines)
        self._blocks[-1].lines += [f"{header}:", *(f"    {line}" for line in lines)]

    @contextmanager
    def loop(self, variable: Size, *limits: Size | str) -> Iterator[None]:
        """Loop over `range(*limits)`, by default the variable's extent. One step needs no loop."""
        if isinstance(variable, int):
            with self.scope():
                yield
            return
        [index] = variable.atoms()
        assert isinstance(index, Index)
        texts = [n if isinstance(n, str) else self.size(n) for n in limits or [index.extent]]
        if all(map(str.isdigit, texts)) and len(steps := range(*map(int, texts))) == 1:
            with self.scope():
                self.remember(index, str(steps[0]))
                yield
            return
        name = self._unused(index.text)
        with self.block(f"for {name} in range({', '.join(texts)})"):
            self.remember(index, name)
            yield

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards the names that are defined within."""
        self._blocks.append(_Block())
        yield
        lines = self._blocks.pop().lines
        self._blocks[-1].lines += lines

    @contextmanager
    def branches(self, test: str) -> Iterator[list[AbstractContextManager[None]]]:
        """Yield the blocks of an `if` and its `else`. Nothing is hoisted to between them."""
        with self.scope():
            yield [self.block(f"if {test}"), self.block("else")]

    @contextmanager
    def tasks(self, *variables: Size) -> Iterator[None]:
        """Loop over this call's tasks, which number the points of the variables."""
        indices = [index for index in binding(variables, variables) if isinstance(index, Index)]
        extents = tuple(index.extent for index in indices)
        task = indices[0] if len(indices) == 1 else Index("task", dims.product(extents))
        with self.loop(task.dim if indices else 0, "first", "last"):
            if len(indices) > 1:
                for index, position in zip(indices, unravel(task.dim, extents)):
                    self.define(index, position)
            yield

    def define(self, variable: Atom, size: Size) -> None:
        text = self._sum(size)
        if not text.isdigit():
            self.line(f"{(name := self._unused(variable.text))} = {text}")
            text = name
        self.remember(variable, text)

    def let(self, name: str, size: Size) -> Size:
        """Name a size that is not negative."""
        if isinstance(size, int):
            return size
        local = Local(name, size)
        self.define(local, size)
        return local.dim

    def assign(self, stem: str, text: str) -> str:
        name = self.fresh(stem)
        self.line(f"{name} = {text}")
        return name

    def declare(self, stem: str, initial: str) -> str:
        """Return a variable that lasts from task to task."""
        name = self.fresh(stem)
        self._blocks[0].lines.append(f"{name} = {initial}")
        return name

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def remember(self, key: Hashable, name: str) -> str:
        self._blocks[-1].names[key] = name
        self._blocks[-1].taken.add(name)
        return name

    def recall(self, key: Hashable) -> str | None:
        return next((b.names[key] for b in reversed(self._blocks) if key in b.names), None)

    def _unused(self, name: str) -> str:
        while any(name in block.taken for block in self._blocks):
            name += "_"
        return name

    def buffer(self, twin: Value) -> str:
        if twin in self._scratch:
            return self._scratch[twin]
        value = self.flatten.originals[twin]
        value = self._overwrites.get(value, value)
        if value not in self._buffers:
            is_written = value in self._outputs or value in self._overwrites.values()
            stem = "out" if is_written else "x" if value.data is None else "w"
            self._buffers[value] = self.fresh(stem)
        return self._buffers[value]

    def parameter(self, value: Value, name: str) -> Value:
        """Say what a tensor's parameter is called. Return its flat twin."""
        self._buffers[value] = name
        return self.flatten.twin(value)

    def size_parameter(self, size: Size, name: str) -> Size:
        """Say what the parameter of a size, which is not negative, is called. Return a stand-in."""
        if isinstance(size, int):
            return size
        local = Local(name, size)
        self.remember(local, self._passed.setdefault(size, _Passed(name, size)).text)
        return local.dim

    def scratch(self, stem: str, dtype: DType, size: Size) -> Value:
        """Return a flat buffer that each thread has for itself."""
        buffer = Value(dtype, (size,))
        self._scratch[buffer] = self.fresh(stem)
        return buffer

    def fault(self, blame: Origin) -> int:
        return self._faults.setdefault(blame, len(self._faults) + 1)

    def size(self, size: Size) -> str:
        """Return a size as an expression, once its variables are defined."""
        if isinstance(size, int):
            return str(size)
        size = self.factored(replace_atoms(size, self._as_number))
        names = {atom: self.atom(atom) for atom in atoms_of(size)}
        return self._hoisted(size, names, len(self._blocks))

    def _as_number(self, atom: Atom) -> Size:
        name = self.recall(atom)
        return int(name) if name and name.isdigit() else atom.dim

    def factored(self, size: Size) -> Size:
        """Leave it to the host program to multiply and add the sizes that it passes in."""
        factors: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, number in terms_of(size):
            fixed = tuple(filter(_is_fixed, monomial))
            if monomial:
                varying = tuple(atom for atom in monomial if atom not in fixed)
                factors.setdefault(varying, {})[fixed] = number
        total: Size = dict(terms_of(size)).get((), 0)
        for varying, terms in factors.items():
            common = math.gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
            factor = polynomial({fixed: number // common for fixed, number in terms.items()})
            if not isinstance(factor, int):
                if factor not in self._passed:
                    self._passed[factor] = _Passed(f"size{len(self._passed)}", factor)
                factor = self._passed[factor].dim
            total += polynomial({varying: common}) * factor
        return total

    def _hoisted(self, size: Size, names: Mapping[Atom, str], depth: int) -> str:
        """Write the terms that do not change in the innermost loop once, before it."""
        loop = next((n for n in reversed(range(depth)) if self._blocks[n].is_loop), 0)
        if not loop or len(terms_of(size)) < _FEWEST_HOISTED_TERMS:
            return format_size(size, names.__getitem__)
        homes = {atom: self._home(atom) for atom in atoms_of(size)}
        fixed = polynomial({m: f for m, f in terms_of(size) if all(homes[a] < loop for a in m)})
        if len(terms_of(fixed)) < _FEWEST_HOISTED_TERMS:
            return format_size(size, names.__getitem__)
        home = max(homes[atom] for atom in atoms_of(fixed))
        key, block = ("base", format_size(fixed, names.__getitem__)), self._blocks[home]
        if key not in block.names:
            text = self._hoisted(fixed, names, home + 1)
            block.names[key] = self.fresh("base")
            block.lines.append(f"{block.names[key]} = {text}")
        rest = format_size(size - fixed, names.__getitem__)
        sign = " - " if rest.startswith("-") else " + "
        return block.names[key] + (sign + rest.removeprefix("-") if rest != "0" else "")

    def _home(self, atom: Atom) -> int:
        """Return the depth of the block that defines an atom."""
        depths = reversed(range(len(self._blocks)))
        return next((depth for depth in depths if atom in self._blocks[depth].names), 0)

    def _sum(self, size: Size) -> str:
        call = dims.as_call(size, *dims.FUNCTIONS)
        is_new = call and not _is_fixed(call) and not self.recall(call)
        return self._call(call) if call and is_new else self.size(size)

    def atom(self, atom: Atom) -> str:
        if _is_fixed(atom):
            return atom.text if isinstance(atom, _Passed) else self.size(atom.dim)
        if name := self.recall(atom):
            return name
        assert isinstance(atom, Call), f"{atom} is not defined here"
        # LLVM will not move a division out of a loop, as it might trap.
        variables = [v for v in atom.variables if not isinstance(v, Symbol)]
        block = next(b for b in reversed(self._blocks) if any(v in b.names for v in variables))
        text = self._call(atom)
        block.names[atom] = self.fresh("j")
        block.lines.append(f"{block.names[atom]} = {text}")
        return block.names[atom]

    def _call(self, call: Call) -> str:
        arguments = [self.size(argument) for argument in call.arguments]
        if call.function in ("//", "%"):
            return dims.format_call(call.function, arguments)[1:-1]
        first, *others = arguments
        if call.function == "choose":
            return f"choose({', '.join(arguments)})"
        if call.function == "stretch":
            return f"choose({others[0]} != 1, {first}, 0)"
        for other in others:
            if call.function == "broadcast":
                first = f"choose({other} == 1, {first}, {other})"
            else:
                first = f"{call.function}imum({first}, {other})"
        return first

    def finish(self, name: str, tasks: Size, cycles: Size) -> Kernel:
        buffers = {**self._buffers, **self._scratch}
        parameters = ", ".join(
            [*buffers.values(), *(x.text for x in self._passed.values()), *self.task_parameters]
        )
        body = "".join(f"    {line}\n" for line in [*self._blocks[0].lines, "return 0"])
        function = Function(
            name,
            f"def {name}({parameters}):\n{body}",
            tuple(buffer.dtype for buffer in buffers),
            len(self._scratch),
            len(self._passed),
        )
        sizes = tuple(self._passed)
        shared, scratch = tuple(self._buffers), tuple(self._scratch)
        details = tuple(self._faults), tuple(self.needs), tuple(self.plans)
        return Kernel(function, shared, scratch, sizes, tasks, cycles, *details)


def _is_fixed(atom: Atom) -> bool:
    """The host program computes such an atom."""
    return all(isinstance(variable, Symbol) for variable in atom.variables)
