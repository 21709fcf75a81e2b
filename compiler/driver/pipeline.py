"""From an ONNX model to an artifact: import, run the passes, generate code."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx

import onnxc
from onnxc.codegen.cache import Cache
from onnxc.codegen.jobs import shared_workers
from onnxc.codegen.program.host import HostProgram
from onnxc.codegen.target import Code, Target
from onnxc.collector import collecting_rarely
from onnxc.driver.dumps import Dump
from onnxc.driver.options import Options
from onnxc.driver.precision import TF32, Feed, read_precision
from onnxc.driver.progress import Progress, progress_line, unreported
from onnxc.driver.specializing import Specializer
from onnxc.errors import TargetError
from onnxc.frontend.examples import example_sizes
from onnxc.frontend.files.mapping import File, read_ahead
from onnxc.frontend.files.reader import Source, embed_data, mapped_files, read_model
from onnxc.frontend.importer import Imported, import_model, with_extra_outputs
from onnxc.frontend.pins import NeedsPinsError
from onnxc.frontend.signature import Constants, Shapes, read_interface, with_pins
from onnxc.frontend.summary import describe_example, summarize
from onnxc.ir.evaluation.costs import Costs
from onnxc.ir.graph import Graph
from onnxc.ir.primitives import PythonCall
from onnxc.passes.order import HIGHEST_LEVEL, selected_passes, with_decoding, with_precision
from onnxc.passes.precision.reduce_precision import Precision
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import CUDA, EMULATOR
from onnxc.runtime.model import Model, thread_count
from onnxc.runtime.native.forking import holding_off_forks
from onnxc.runtime.python_steps.handles import Table
from onnxc.runtime.python_steps.steps import PythonPart
from onnxc.runtime.tensors import is_numeric
from onnxc.runtime.threads import in_background
from onnxc.runtime.weights import raising_memory_errors
from onnxc.targets.cpu.target import CpuTarget
from onnxc.targets.cuda.target import CudaTarget

Watcher = Callable[[Imported, "Stage"], None]  # sees each stage before the next is made

_NODES_PER_JOB, _USUAL_JOBS = 8, 36  # a guess: deep models repeat their kernels
_SMALLEST_WEIGHT = 256  # a shorter default is a setting, which costs little to leave open
_log = logging.getLogger("onnxc")
_log.addHandler(logging.NullHandler())


def compile(
    source: Source,
    target: str = "cpu",
    *,
    arch: str | None = None,
    opt_level: int = HIGHEST_LEVEL,
    disable_passes: Iterable[str] = (),
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    extra_outputs: Iterable[str] = (),
    precision: str | None = None,
    calibration: Iterable[Feed] | None = None,
    keep_float: Iterable[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    device: int = 0,
    tune: bool = False,
) -> Model:
    """Compile an ONNX model, given as a path, as bytes or as a `ModelProto`.

    Args:
        target: "cpu", "cuda", or "cuda-emulator" to run the CUDA kernels on the CPU.
        arch: What to compile for, such as "x86-64-v3" or "sm_80". By default, this machine.
        opt_level: 0 for no optimization, 1 to fold and simplify, 2 to fuse, 3 to choose layouts.
        disable_passes: The names of passes to leave out.
        shapes: Fixed shapes for inputs, by name.
        constants: Fixed values for inputs, by name, or "initializers" for all that have a default.
        extra_outputs: The ONNX names of more tensors to return, after the model's outputs.
        precision: "bfloat16", "int8" or "int4" to trade accuracy for speed and size. On a GPU,
            "tf32" rounds the factors of float32 products to TensorFloat-32.
        calibration: Typical feeds. "int8" takes fixed scales from them, and "int4" rounds better.
        keep_float: The names of ONNX nodes that `precision` leaves alone.
        dump_dir: A folder for the IR after every pass, the kernels' code and the memory plan.
        threads: The most threads that one call uses. By default, one for each core.
        device: The number of the GPU to run on, which is also the default for `arch`.
        tune: Time the few best plans of each product on that GPU, and cache the winners.
    """
    thread_count(threads)
    options = Options(
        target, arch, opt_level, disable_passes, shapes, constants, extra_outputs, dump_dir
    )
    options = replace(options, precision=precision, calibration=calibration, keep_float=keep_float)
    # The caller's iterators run here, where they may still wait for a thread that forks.
    options = replace(options, device=device, tune=tune).settled()
    with progress_line() as progress:
        return _compile_model(source, options, threads, progress)


@collecting_rarely()
@holding_off_forks()
def _compile_model(
    source: Source, options: Options, threads: int | None, progress: Progress
) -> Model:
    """Where no one graph serves every call, return a model that compiles as calls need it."""
    model = read_model(source)
    try:
        return _compiled(model, options, threads, progress)
    except NeedsPinsError as need:
        # The caller may go on to change these, and the model's files.
        model, options = embed_data(deepcopy(model)), deepcopy(options)
        outputs = with_extra_outputs(model.graph, options.extra_outputs)
        interface = read_interface(model, options.shapes or {}, options.constants or {}, outputs)
        return Model(Specializer(partial(_variant, model, options, threads), interface, need))


@collecting_rarely()
def _variant(
    model: onnx.ModelProto,
    options: Options,
    threads: int | None,
    shapes: Shapes,
    constants: Mapping[str, Any],
) -> Model:
    pinned = with_pins(model, options.shapes or {}, options.constants or {}, shapes, constants)
    options = replace(options, shapes=pinned[0], constants=pinned[1])
    with progress_line() as progress:
        return _compiled(model, options, threads, progress)


def _compiled(
    model: onnx.ModelProto, options: Options, threads: int | None, progress: Progress
) -> Model:
    artifact = build(model, options, progress).artifact
    progress("weights", 0, 1)
    return Model(artifact, threads, options.device)


@dataclass(frozen=True)
class Stage:
    """The graph after the import, or after a pass."""

    name: str
    graph: Graph
    seconds: float


@dataclass(frozen=True)
class Build:
    """An artifact, with all that led to it. `compiled` counts the objects made in this process.

    `stages` has only the first and the last, unless the build was watched. The artifact's weights
    are computed from the model's files when it is saved or given to a `Model`.
    """

    imported: Imported
    stages: Sequence[Stage]
    runs_on: str
    program: HostProgram
    artifact: Artifact
    compiled: int
    precision: Precision | None


@collecting_rarely()
@holding_off_forks()
@raising_memory_errors()
def build(
    source: Source,
    options: Options,
    progress: Progress = unreported,
    watch: Watcher | None = None,
) -> Build:
    cache, options = Cache(), options.settled()
    target = _target(options, cache)
    passes = selected_passes(options.opt_level, options.disable_passes)
    progress("import", 0, len(passes) + 1)
    start = time.perf_counter()
    dump = None if options.dump_dir is None else Dump(options.dump_dir)
    model = read_model(source)
    files = mapped_files(model)
    stages: list[Stage] = []

    def reach(name: str, graph: Graph, start: float) -> None:
        stages.append(Stage(name, graph, time.perf_counter() - start))
        if dump:
            dump.graph(name, graph)
        if watch:
            watch(imported, stages[-1])
        else:
            del stages[1:-1]

    with shared_workers() as workers, in_background(partial(read_ahead, files)):
        workers.expect(min(len(model.graph.node) // _NODES_PER_JOB, _USUAL_JOBS))
        exact_shapes = options.decoder.shapes if options.decoder else None
        pins = options.shapes, options.constants
        imported = import_model(model, *pins, options.extra_outputs, exact_shapes)
        _warn_of_open_weights(imported)
        feeds = options.calibration or ()
        precision = read_precision(model, imported, options.precision, options.keep_float, feeds)
        passes = with_precision(with_decoding(passes, options.decoder), precision)
        reach("import", imported.graph, start)
        for done, entry in enumerate(passes, 1):
            progress(entry.name, done, len(passes) + 1)
            start = time.perf_counter()
            reach(entry.name, entry(stages[-1].graph, target.machine), start)

        progress("kernels", 0, 1)
        planned = stages[-1].graph
        if options.decoder:
            imported = imported.with_interface_of(planned)
        code = target.generate(planned, [entry.shape for entry in imported.inputs], workers.start)
        for job in code.jobs:
            workers.start(job)
        if dump:
            dump.memory_plan(planned)
            dump.code(code.program, target.listings)

        def on_done(done: int) -> None:
            progress("kernels", done, len(code.jobs))
            if cache.misses:
                workers.expect(len(code.jobs) - done)

        notes = {} if options.decoder else _notes(model, imported, planned)
        objects = workers.results_of(code.jobs, on_done)
    artifact = _artifact(imported, target.name, code, objects, notes, files)
    return Build(imported, stages, code.runs_on, code.program, artifact, cache.misses, precision)


def _warn_of_open_weights(imported: Imported) -> None:
    defaults = ((x.name, x.default) for x in imported.inputs if x.default is not None)
    if name := next((name for name, data in defaults if data.size >= _SMALLEST_WEIGHT), None):
        _log.warning(
            "weights such as %r are also inputs, so they cannot be folded or packed. For speed,"
            ' freeze them with constants="initializers" or --constant initializers',
            name,
        )


def _target(options: Options, cache: Cache) -> Target:
    if options.target == "cpu":
        return CpuTarget(options.arch, cache)
    if options.target not in (CUDA, EMULATOR):
        raise TargetError(f"unknown target {options.target!r}: choose cpu, {CUDA} or {EMULATOR}")
    return CudaTarget(
        options.target,
        options.arch,
        cache,
        options.device,
        tune=options.tune,
        tf32=options.precision == TF32,
        keep_float=options.keep_float,
    )


def _notes(model: onnx.ModelProto, imported: Imported, planned: Graph) -> dict[str, Any]:
    sizes = example_sizes(imported)
    example = describe_example(imported, sizes) | {"arena_bytes": Costs(sizes).arena_bytes(planned)}
    in_python = (
        x for node in planned.walk() if isinstance(node.op, PythonCall) for x in node.origins
    )
    return {
        "onnxc": onnxc.__version__,
        "model": summarize(model),
        "example": example,
        "python_nodes": {str(origin): vars(origin) for origin in in_python},
    }


def _check_unchanged(files: Iterable[File]) -> None:
    for file in files:
        file.check()


def _artifact(
    imported: Imported,
    target: str,
    code: Code,
    objects: list[bytes],
    notes: dict[str, Any],
    files: Iterable[File],
) -> Artifact:
    program, encode = code.program, Table(imported.strings).encode
    defaults = {
        entry.name: (program.weights.offset(encode(entry.default, entry.info)), entry.default.shape)
        for entry in imported.inputs
        if entry.default is not None
    }
    inputs = [entry.info for entry in imported.inputs]
    is_native = not program.python_steps and all(map(is_numeric, [*inputs, *imported.outputs]))
    python = PythonPart(imported.strings, program.python_steps, program.final_steps)
    steps = [
        {"kernel": step.kernel.function.symbol, "nodes": list(map(vars, step.node.origins))}
        for step in program.steps
    ]
    return Artifact(
        target=target,
        arch=code.arch,
        triple=code.triple,
        features=code.features,
        inputs=inputs,
        outputs=imported.outputs,
        defaults=defaults,
        slots=program.slots,
        failures=program.failures,
        notes=notes | {"steps": steps},
        objects=objects,
        block=program.weights.block(partial(_check_unchanged, files)),
        python=None if is_native else python.described(),
        device=code.device,
    )
