"""From an ONNX model to an artifact: import, run the passes, generate code."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import onnxc
from onnxc.codegen.cache import Cache
from onnxc.codegen.host import HostProgram
from onnxc.errors import TargetError
from onnxc.frontend.importer import Imported, import_model
from onnxc.frontend.protos import Source, read_model
from onnxc.frontend.signature import Constants, Shapes
from onnxc.ir.graph import Graph
from onnxc.passes.order import HIGHEST_LEVEL, selected_passes
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.model import Model, thread_count
from onnxc.targets.cpu.arch import Arch, find_arch
from onnxc.targets.cpu.objects import Compiler
from onnxc.targets.cpu.schedule import schedule

Progress = Callable[[str, int, int], None]  # what is being done, and how much of how much is done


def compile(
    source: Source,
    target: str = "cpu",
    *,
    arch: str | None = None,
    opt_level: int = HIGHEST_LEVEL,
    disable_passes: Iterable[str] = (),
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    threads: int | None = None,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    Args:
        arch: The CPUs to compile for, such as "x86-64-v3" or "aarch64". By default, this one.
        opt_level: 0 for no optimization, 1 to fold and simplify, 2 to fuse, 3 to choose layouts.
        disable_passes: The names of passes to leave out.
        shapes: Fixed shapes for inputs, by name.
        constants: Fixed values for inputs, by name, or "initializers" for all that have a default.
        threads: The most threads that one call uses. By default, one for each core.
    """
    thread_count(threads)
    options = Options(target, arch, opt_level, disable_passes, shapes, constants)
    return Model(build(source, options).artifact, threads)


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    arch: str | None = None
    opt_level: int = HIGHEST_LEVEL
    disable_passes: Iterable[str] = ()
    shapes: Shapes | None = None
    constants: Constants | None = None


@dataclass(frozen=True)
class Stage:
    """The graph after the import, or after a pass."""

    name: str
    graph: Graph
    seconds: float


@dataclass(frozen=True)
class Build:
    """An artifact, with all that led to it. `compiled` counts the objects that were not cached."""

    imported: Imported
    stages: Sequence[Stage]
    arch: Arch
    program: HostProgram
    artifact: Artifact
    compiled: int


def build(source: Source, options: Options, progress: Progress = lambda *_: None) -> Build:
    if options.target != "cpu":
        raise TargetError(f"unknown target {options.target!r}: choose cpu")
    arch = find_arch(options.arch)
    passes = selected_passes(options.opt_level, options.disable_passes)
    progress("import", 0, len(passes) + 1)
    start = time.perf_counter()
    imported = import_model(read_model(source), options.shapes, options.constants)
    stages = [Stage("import", imported.graph, time.perf_counter() - start)]
    for entry in passes:
        progress(entry.name, len(stages), len(passes) + 1)
        start = time.perf_counter()
        graph = entry(stages[-1].graph, arch.machine)
        stages.append(Stage(entry.name, graph, time.perf_counter() - start))

    shapes = [entry.shape for entry in imported.inputs]
    program = HostProgram(stages[-1].graph, shapes, partial(schedule, machine=arch.machine))
    cache = Cache()
    objects = _objects(program, Compiler(arch, cache), progress)
    if cache.misses:
        cache.trim()
    return Build(
        imported, stages, arch, program, _artifact(imported, arch, program, objects), cache.misses
    )


def _objects(program: HostProgram, compiler: Compiler, progress: Progress) -> list[bytes]:
    functions = dict.fromkeys(step.kernel.function for step in program.steps)
    libraries = dict.fromkeys(library for function in functions for library in function.libraries)
    jobs = [
        *(partial(compiler.kernel, function) for function in functions),
        *(partial(compiler.module, library, optimize=True) for library in libraries),
        partial(compiler.module, program.source, optimize=False),
    ]
    objects = []
    for number, job in enumerate(jobs):
        progress("kernels", number, len(jobs))
        objects.append(job())
    return objects


def _artifact(
    imported: Imported, arch: Arch, program: HostProgram, objects: list[bytes]
) -> Artifact:
    defaults = {
        entry.name: (program.weights.offset(entry.default), entry.default.shape)
        for entry in imported.inputs
        if entry.default is not None
    }
    steps = [
        {"kernel": step.kernel.function.symbol, "nodes": list(map(vars, step.node.origins))}
        for step in program.steps
    ]
    return Artifact(
        target="cpu",
        arch=arch.name,
        triple=arch.triple,
        features=arch.features,
        inputs=[entry.info for entry in imported.inputs],
        outputs=imported.outputs,
        defaults=defaults,
        slots=program.slots,
        failures=program.failures,
        notes={"onnxc": onnxc.__version__, "steps": steps},
        objects=objects,
        weights=program.weights.block(),
    )
