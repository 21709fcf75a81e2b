"""The CUDA target and its emulator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnxc.codegen.cache import Cache
from onnxc.codegen.jobs import Job
from onnxc.codegen.kernels.kernel import Function, Kernel, Schedule
from onnxc.codegen.kernels.reuse import reusing
from onnxc.codegen.target import Code
from onnxc.errors import TargetError
from onnxc.ir.graph import Graph, Node
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import EMULATOR, PTX
from onnxc.targets.cuda.arch import find_arch
from onnxc.targets.cuda.host import DeviceProgram
from onnxc.targets.cuda.lowering.linking import for_gpu
from onnxc.targets.cuda.lowering.objects import Compiler
from onnxc.targets.cuda.lowering.toolkit import assemble
from onnxc.targets.cuda.schedules.schedule import by_estimate, schedule
from onnxc.targets.cuda.schedules.source import BlockFunction
from onnxc.targets.cuda.tuning import Tuner


class CudaTarget:
    """The objects are the host program, and then for each of the formats, all the kernels.

    In that order, neighbouring jobs do not lower the same kernel at once.
    """

    def __init__(
        self,
        name: str,
        arch: str | None,
        cache: Cache,
        device: int = 0,
        *,
        tune: bool = False,
        tf32: bool = False,
        keep_float: Iterable[str] = (),
    ) -> None:
        self.name, self._arch = name, replace(find_arch(name, arch, device), rounds_to_tf32=tf32)
        if tf32 and not self._arch.has_tensor_cores:
            raise TargetError(f"precision='tf32' needs sm_80 or later, and not {self._arch.name}")
        self.machine, self._keep_float = self._arch.machine, set(keep_float)
        self._compiler = compiler = Compiler(self._arch, cache)
        cubins = {f"sm_{c}": partial(compiler.cubin, capability=c) for c in self._arch.capabilities}
        self._formats: dict[str, Callable[[BlockFunction], bytes]] = (
            {EMULATOR: compiler.emulated}
            if self._arch.is_emulated
            else {PTX: compiler.ptx, **cubins}
        )
        self._choose = Tuner(self._formats, cache, device) if tune else by_estimate

    def _schedule(self) -> Schedule:
        """The nodes that `keep_float` names are not rounded to TensorFloat-32."""
        usual, exact = (
            reusing(partial(schedule, arch=arch, choose=self._choose))
            for arch in (self._arch, replace(self._arch, rounds_to_tf32=False))
        )

        def either(node: Node, overwrites: Mapping[Value, Value]) -> Kernel:
            names = (name for origin in node.origins for name in (origin.name, origin.output))
            return (usual if self._keep_float.isdisjoint(names) else exact)(node, overwrites)

        return either

    def generate(self, graph: Graph, shapes: Sequence[Shape], start: Callable[[Job], None]) -> Code:
        arch = self._arch
        program = DeviceProgram(graph, shapes, self._schedule())
        functions = [x for x in program.functions if isinstance(x, BlockFunction)]
        jobs = [
            Job(self._compiler.host.program, program.source),
            *(Job(make, function) for make in self._formats.values() for function in functions),
        ]
        device = {
            "formats": list(self._formats),
            "kernels": [vars(function.info) for function in functions],
            "can_fault": any(k.faults for step in program.steps for k in step.kernel.stages),
        }
        host = arch.host
        return Code(program, jobs, arch.name, arch.runs_on, host.triple, host.features, device)

    def listings(self, function: Function) -> dict[str, str]:
        assert isinstance(function, BlockFunction)
        ptx = self._compiler.ptx(function)
        return {
            "ll": for_gpu(self._compiler.lowered(function), function),
            "ptx": ptx.decode(),
            "txt": "".join(assemble(ptx, capability)[1] for capability in self._arch.capabilities),
        }
