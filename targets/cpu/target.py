"""The CPU target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnxc.codegen.cache import Cache
from onnxc.codegen.jobs import Job
from onnxc.codegen.kernels.kernel import Function, Kernel
from onnxc.codegen.kernels.reuse import reusing
from onnxc.codegen.kernels.templates import Templates
from onnxc.codegen.program.host import HostProgram
from onnxc.codegen.target import Code
from onnxc.ir.graph import Graph, Node
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.values import Value
from onnxc.targets.cpu.arch import find_arch, without_unused_extensions
from onnxc.targets.cpu.lowering.objects import Compiler
from onnxc.targets.cpu.microkernels.tile_loops import libraries
from onnxc.targets.cpu.microkernels.tiles import Variants
from onnxc.targets.cpu.schedules.schedule import schedule


class CpuTarget:
    """Only microkernels use an architecture's extensions.

    An artifact for the host asks for none that it does not use, so that more CPUs can run it.
    """

    name = "cpu"

    def __init__(self, arch: str | None, cache: Cache) -> None:
        self._arch, self._is_detected, self._cache = find_arch(arch), arch is None, cache
        self.machine = self._arch.machine
        self._compiler = Compiler(without_unused_extensions(self._arch, []), cache)

    def generate(self, graph: Graph, shapes: Sequence[Shape], start: Callable[[Job], None]) -> Code:
        def started(node: Node, overwrites: Mapping[Value, Value]) -> Kernel:
            stages = list(map(templates.shared, schedule(node, overwrites, self.machine).stages))
            for stage in stages:
                start(job(stage.function))
            return replace(stages[-1], earlier=tuple(stages[:-1]))

        job, templates = partial(Job, self._compiler.kernel), Templates()
        program = HostProgram(graph, shapes, reusing(started))
        kernels = program.kernels
        microkernels = libraries(x for k in kernels for x in k.needs if isinstance(x, Variants))
        least = without_unused_extensions(self._arch, microkernels)
        jobs = [
            *map(job, dict.fromkeys(kernel.function for kernel in kernels)),
            *map(partial(Job, Compiler(least, self._cache).microkernel), microkernels),
            Job(self._compiler.program, program.source),
        ]
        arch = least if self._is_detected else self._arch
        return Code(program, jobs, arch.name, arch.runs_on, arch.triple, arch.features)

    def listings(self, function: Function) -> dict[str, str]:
        return dict(zip(("ll", "s"), self._compiler.listings(self._compiler.lowered(function))))
