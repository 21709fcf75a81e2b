"""What the pipeline needs of the CPU target."""

from collections.abc import Callable, Sequence
from functools import partial

from onnxc.codegen.cache import Cache
from onnxc.codegen.host import HostProgram
from onnxc.codegen.kernel import Function
from onnxc.ir.dims import Shape
from onnxc.ir.graph import Graph
from onnxc.targets.cpu.arch import find_arch
from onnxc.targets.cpu.objects import Compiler
from onnxc.targets.cpu.schedule import schedule


class CpuTarget:
    name = "cpu"

    def __init__(self, arch: str | None, cache: Cache) -> None:
        self.arch = self.host_arch = find_arch(arch)
        self._compiler = Compiler(self.arch, cache)

    def program(self, graph: Graph, shapes: Sequence[Shape]) -> HostProgram:
        return HostProgram(graph, shapes, partial(schedule, machine=self.arch.machine))

    def jobs(self, program: HostProgram) -> list[Callable[[], bytes]]:
        """Return what makes each of the artifact's objects."""
        compiler, functions = (
            self._compiler,
            dict.fromkeys(s.kernel.function for s in program.steps),
        )
        libraries = dict.fromkeys(name for function in functions for name in function.libraries)
        return [
            *(partial(compiler.kernel, function) for function in functions),
            *(partial(compiler.module, library, optimize=True) for library in libraries),
            partial(compiler.module, program.source, optimize=False),
        ]

    def device(self, program: HostProgram) -> None:
        """Return the artifact's description of an accelerator's code."""

    def listings(self, function: Function) -> dict[str, str]:
        """Return a kernel's code at each later stage, by file extension."""
        return dict(zip(("ll", "s"), self._compiler.listings(self._compiler.lowered(function))))
