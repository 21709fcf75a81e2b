"""What the commands that take a generator share."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import onnxc
from onnxc.cli import terminal
from onnxc.cli.options import CompileFlags, Device, Inputs, Threads
from onnxc.errors import InputError
from onnxc.tools.wording import counted, in_seconds

if TYPE_CHECKING:
    from onnxc.generation.generator import Generator
    from onnxc.generation.search.continuation import Piece

Source = Annotated[str, Argument(help="A model's folder, hf://owner/repo, or a saved generator.")]
_COMPILE_FLAGS = ("target", "arch", "precision", "device")

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _open(
    source: Source,
    file: Annotated[str | None, Option(help="Which decoder, where there are several.")] = None,
    target: Annotated[str, Option(help="cpu, cuda or cuda-emulator.")] = "cpu",
    precision: Annotated[
        str | None, Option(help="bfloat16, int8 or int4: faster and smaller, but less accurate.")
    ] = None,
    calibration: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Typical text, for --precision.")
    ] = None,
    cache_dtype: Annotated[str | None, Option(help="float16 halves the cache.")] = None,
    threads: Threads = None,
    device: Device = None,
) -> "Generator":
    texts = [path.read_text("utf-8", errors="replace") for path in calibration or ()] or None
    return onnxc.Generator(
        source, target, None, precision, texts, threads, file, cache_dtype, device or 0
    )


def _settings(
    max_new_tokens: Annotated[int | None, Option("--max-new-tokens", "-n")] = None,
    temperature: Annotated[float | None, Option(help="Sample. 0 takes the likeliest.")] = None,
    seed: Annotated[int | None, Option(help="For sampling.")] = None,
    others: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any setting, as in top_p=0.9 or language=en."),
    ] = None,
) -> dict[str, Any]:
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if temperature is not None:
        settings["do_sample"] = True
    for flag in others or ():
        name, has_value, text = flag.partition("=")
        if not has_value:
            raise InputError(f"--set takes a name and a value, as in top_p=0.9, got {flag!r}")
        try:
            settings[name] = json.loads(_PYTHON_WORDS.get(text, text))
        except ValueError:
            settings[name] = text
    return settings


def generates(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that make its `generator` and its `settings`."""
    makers: dict[str, Callable[..., Any]] = {"settings": _settings, "generator": _open}
    parameters = {x: inspect.signature(x).parameters for x in makers.values()}
    own = [p for p in inspect.signature(command).parameters.values() if p.name not in makers]

    @wraps(command)
    def with_flags(**given: Any) -> None:
        made = {
            k: x(**{name: given.pop(name) for name in parameters[x]}) for k, x in makers.items()
        }
        command(**given, **made)

    source, *flags = parameters[_open].values()
    listed = source, *own, *parameters[_settings].values(), *flags
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in listed]
    with_flags.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in keywords}
    return with_flags


def answer(
    generator: "Generator",
    prompt: Any,
    inputs: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
) -> str:
    """Show the text as it comes, and then how fast it came. Return the text."""
    start = perf_counter()
    if generator._settings(settings).num_beams > 1:
        result = generator.generate(prompt, inputs, **settings)
        terminal.write(result.text + "\n")
        terminal.note(_speed(len(result.tokens), perf_counter() - start))
        return result.text
    texts, times = [], []
    for piece in _shown(generator.stream(prompt, inputs, **settings)):
        texts.append(piece.text)
        times.append(perf_counter())
    rest = f", then {_speed(len(times) - 1, times[-1] - times[0])}" if times[1:] else ""
    terminal.note(f"First token in {in_seconds(times[0] - start)}{rest}")
    return "".join(texts)


def _shown(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    try:
        for piece in pieces:
            terminal.write(piece.text)
            yield piece
    finally:
        terminal.write("\n")


def _speed(count: int, seconds: float) -> str:
    return f"{counted(count, 'token')} at {count / max(seconds, 1e-9):,.1f} tokens a second"


def is_generator(path: Path) -> bool:
    from onnxc.generation.bundle import is_bundle

    return path.is_dir() or is_bundle(path)


def open_with_flags(
    path: Path, flags: CompileFlags, inputs: Inputs, threads: int | None
) -> "Generator":
    if others := [
        *(name for name in flags if name not in _COMPILE_FLAGS),
        *["inputs"] * bool(inputs),
    ]:
        raise InputError(f"{str(path)!r} is a generator, so it takes no {', '.join(others)}")
    return onnxc.Generator(path, threads=threads, **flags)
