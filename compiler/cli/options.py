"""The arguments and flags that several commands share."""

import inspect
import json
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnxc import hub
from onnxc.cli.input_files import InputFiles
from onnxc.errors import InputError


def model_path(name: str) -> Path:
    """Return the file that MODEL names, which is fetched first if it is on the Hub."""

    def data_files(model: Path) -> list[str]:
        from onnxc.frontend.files.reader import external_locations

        return external_locations(model)

    return Path(hub.resolve(name, data_files))


def _model_argument(what: str) -> Any:
    return Argument(
        metavar="MODEL", parser=model_path, help=f"{what}: a path, or hf://owner/repo/path."
    )


OnnxFile = Annotated[Path, _model_argument("An ONNX model")]
ModelFile = Annotated[Path, _model_argument("An ONNX model or an artifact")]
Inputs = InputFiles | None  # `compiles` makes it from this flag:
_InputsFlag = Annotated[
    list[str] | None,
    Option(
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npz, .npy, .json or .pb file, or a test_data_set_0 folder. May be repeated."
        " Default: generated.",
    ),
]
Threads = Annotated[int | None, Option(min=0, help="Threads for a call. Default: one per core.")]
Device = Annotated[int | None, Option(min=0, help="The number of the GPU to use. Default: 0.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224", help="Fix an input's shape; ? leaves an axis free."),
]
Constants = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE",
        help="Fix an input's value, as JSON or a .npy file. Or just: initializers.",
    ),
]
# The keyword arguments of `onnxc.compile`, for those flags that were given.
CompileFlags = dict[str, Any]


def _compile_flags(
    target: Annotated[str | None, Option(help="cpu, cuda or cuda-emulator. Default: cpu.")] = None,
    arch: Annotated[
        str | None, Option(help="Such as x86-64-v3, aarch64 or sm_80. Default: this machine's.")
    ] = None,
    device: Device = None,
    opt_level: Annotated[
        int | None,
        Option("--opt-level", "-O", help="0 none, 1 folding, 2 + fusion, 3 + layout. Default: 3."),
    ] = None,
    disable_pass: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out one of `onnxc passes`.")
    ] = None,
    shape: Shapes = None,
    constant: Constants = None,
    extra_output: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also return this intermediate tensor.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(help="bfloat16, int8, int4 or, on a GPU, tf32: faster, but less accurate."),
    ] = None,
    calibration: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Typical inputs, which guide the rounding of int8 and int4."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="NODE", help="Exempt this node from --precision.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Time the best plans of each product on the GPU.")
    ] = False,
    dump_dir: Annotated[
        Path | None, Option(help="Write the IR of every pass, and the kernels' code, here.")
    ] = None,
) -> CompileFlags:
    flags = {
        "target": target,
        "arch": arch,
        "device": device,
        "opt_level": opt_level,
        "disable_passes": disable_pass,
        "shapes": shape and parse_shapes(shape),
        "constants": constant and parse_constants(constant),
        "extra_outputs": extra_output,
        "precision": precision,
        "calibration": calibration,
        "keep_float": keep_float,
        "tune": tune or None,
        "dump_dir": dump_dir,
    }
    return {name: value for name, value in flags.items() if value is not None}


def compiles(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option of `onnxc.compile`, gathered in its `flags`.

    Files of inputs get their names and types from the model, so they are bound to it here.
    """
    shared = inspect.signature(_compile_flags).parameters
    own = [
        p.replace(annotation=_InputsFlag) if p.name == "inputs" else p
        for p in inspect.signature(command).parameters.values()
        if p.name != "flags"
    ]

    @wraps(command)
    def with_flags(**given: Any) -> None:
        flags = _compile_flags(**{name: given.pop(name) for name in shared})
        constants = flags.get("constants")
        bound = partial(
            InputFiles, given["model"], constants if isinstance(constants, dict) else ()
        )
        if names := flags.get("calibration"):  # each may hold several batches, on a new axis
            flags["calibration"] = [bound([name]).feed(any_shape=True) for name in names]
        if "inputs" in given:
            given["inputs"] = bound(given["inputs"]) if given["inputs"] else None
        command(**given, flags=flags)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


def parse_shapes(flags: list[str]) -> dict[str, list[int | None]]:
    shapes = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        sizes = [size.strip() for size in text.split(",")] if text else []
        if not name or not all(size.isdecimal() or size in ("?", "-1") for size in sizes):
            raise InputError(f"--shape takes a name and sizes, as in x=1,3,224,224, got {flag!r}")
        shapes[name] = [int(size) if size.isdecimal() else None for size in sizes]
    return shapes


def parse_constants(flags: list[str]) -> dict[str, Any] | str:
    if flags == ["initializers"]:
        return flags[0]
    constants = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        try:
            constants[name] = _read_array(text) if text.endswith(".npy") else json.loads(text)
        except json.JSONDecodeError:
            raise InputError(
                f"--constant takes a name and a value, as in k=5, k=[1,2] or k=k.npy, got {flag!r}"
            ) from None
    return constants


def _read_array(name: str) -> Any:
    from onnxc.tools.arrays import read_numpy
    from onnxc.tools.datafiles.inputs import blaming

    with blaming(Path(name)):
        if isinstance(array := read_numpy(name), dict):
            raise InputError("it is not one array: write it with numpy.save")
    return array


def require_distinct(output: Path, *sources: Path | Inputs) -> None:
    for source in filter(None, sources):
        for path in source.paths() if isinstance(source, InputFiles) else [source]:
            if path.exists() and output.exists() and output.samefile(path):
                raise InputError(
                    f"the output would overwrite {str(path)!r}: choose another with -o"
                )
