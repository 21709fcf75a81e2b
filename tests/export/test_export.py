import ctypes
import errno
import os
import shutil
import struct
import subprocess

import numpy as np
import onnx
import pytest

import onnxc
from onnxc.cli import main
from onnxc.export.folder import c_name, export

from support import networks
from support.models import assert_same, floats, parse, reference, require
from support.programs import DRIVER, Program, build
from support.systems import needs_proc, on_linux


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["export", *map(str, arguments)])
    return stop.value.code


def exported(model, folder, name, arch=None):
    export(onnxc.compile(model, arch=arch)._artifact, folder, name)


@pytest.mark.parametrize("arch", [None, "aarch64", "windows/x86-64-v3"])
def test_a_c_program_gets_the_right_answers(tmp_path, arch):
    model, feeds = networks.encoder(), networks.encoder_feeds()
    for outputs, feed in zip(Program(model, tmp_path, arch).run(*feeds), feeds, strict=True):
        assert_same(outputs, reference(model, feed))


def test_failures_are_explained_and_defaults_are_used(tmp_path):
    text = """(float[n, 3] x, int64[m] at, float[k, 3] bias) => (float[?, 3] y) {
        ["100% {0}"] rows = Gather(x, at)
        [sum] y = Add(rows, bias)
    }"""
    x, at = floats(4, 3), np.array([3, 0])
    bad_index, bad_rank, bad_axis, clash, stored, given = Program(
        parse(text, bias=floats(1, 3)), tmp_path
    ).run(
        {"x": x, "at": at + 1},
        {"x": x[0], "at": at},
        {"x": x.T.copy(), "at": at},
        {"x": x, "at": at, "bias": floats(5, 3)},
        {"x": x, "at": at},
        {"x": x, "at": at, "bias": x[:2]},
    )
    assert "Gather node '100% {0}': an index is out of range" in bad_index
    assert bad_rank == bad_axis and "expected 'x': float32[n, 3]" in bad_rank
    assert "Add node 'sum'" in clash and "expected 1 or 2, got 5" in clash
    assert_same([*stored, *given], [x[at] + floats(1, 3), x[at] + x[:2]])


def test_the_example_runs_without_arguments_whatever_the_names(tmp_path):
    model = parse("""(float[n, 30] x, int64 k, bool[2] on) => (float y, int64 j, float16[2] z) {
        zero = Sub(x, x)  grown = Exp(zero)  y = ReduceMax<keepdims=0>(grown)
        j = Sub(k, k)
        off = Xor(on, on)  yes = Not(off)  z = Cast<to=10>(yes)
    }""")
    awkward = 'é */ "%n" ??/ \\'
    model.graph.output[0].name = model.graph.node[2].output[0] = awkward
    onnx.save(model, tmp_path / "2 é.onnx")
    assert command(tmp_path / "2 é.onnx", "-o", tmp_path / "out") == 0
    program = build(tmp_path / "out", "main.c", "model_2.o")
    printed = subprocess.check_output(program, encoding="utf-8")
    assert printed.splitlines() == [f"{awkward} []: 1", "j []: 0", "z [2]: 0x3c00 0x3c00"]


TWO_MODELS = """
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "grow.h"
#include "negate.h"

static float start[100000] = {1};

static int threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    return count;
}

int main(void) {
    grow_context *grow = grow_open("grow.weights", 2);
    negate_context *negate = negate_open("negate.weights", 2);
    onnxc_tensor x = {start, 1, (int64_t[]){100000}}, y;
    for (int step = 0; step < 3; step++)
        if (grow_run(grow, &x, &x)) return 1;
    if (fork()) wait(NULL);
    if (negate_run(negate, &x, &y)) return 1;
    printf("%d %g %d\\n", (int)y.shape[0], ((const float *)y.data)[700000], threads());
    grow_close(grow);
    negate_close(negate);
}
"""


@needs_proc
def test_models_share_a_pool_survive_a_fork_and_take_their_own_outputs(tmp_path):
    grow = "(float[n] x) => (float[m] y) { twice = Add(x, x)  y = Concat<axis=0>(x, twice) }"
    exported(parse(grow), tmp_path, "grow")
    exported(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path, "negate")
    (tmp_path / "both.c").write_text(TWO_MODELS)
    program = build(tmp_path, "both.c", "grow.o", "negate.o")
    assert subprocess.check_output(program, cwd=tmp_path, text=True) == "800000 -8 2\n" * 2


@on_linux
def test_a_library_from_an_artifact_refuses_other_weights(tmp_path):
    require(shutil.which("cc"), "a C compiler")
    onnxc.compile(networks.perceptron()).save(tmp_path / "net.onnxc")
    assert command(tmp_path / "net.onnxc", "-o", tmp_path, "--shared") == 0
    library = ctypes.CDLL(tmp_path / "libnet.so", use_errno=True)
    library.net_open.restype = ctypes.c_void_p
    assert not hasattr(library, "onnxc_run")

    weights = (tmp_path / "net.weights").read_bytes()
    (tmp_path / "short").write_bytes(weights[:100])
    (tmp_path / "other").write_bytes(weights[::-1])
    for name, reason in ("short", errno.EINVAL), ("other", errno.EINVAL), ("none", errno.ENOENT):
        assert not library.net_open(os.fsencode(tmp_path / name), 1)
        assert ctypes.get_errno() == reason
    context = library.net_open(os.fsencode(tmp_path / "net.weights"), 0)
    assert context
    library.net_close(ctypes.c_void_p(context))


# Calls of the C library, conversions without F16C, random seeds, and a message with numbers.
IMPORTER = """(double[n] x, double[k] b) => (float16[?] y, float[n] noise) {
    wave = Sin(x)  sum = Add(wave, b)  y = Cast<to=10>(sum)
    noise = RandomUniformLike<dtype=1>(x)
}"""


def test_mingw_links_two_models_that_import_from_the_system(tmp_path):
    arch, x = "windows/x86-64-v2", np.linspace(0, 9, 50_000)
    program = Program(parse(IMPORTER), tmp_path, arch)
    exported(parse(IMPORTER), tmp_path, "twin", arch)
    build(tmp_path, DRIVER, "model.o", "twin.o", arch=arch)
    (y, noise), (_, again), clash = program.run(*({"x": x, "b": x[:k]} for k in (1, 1, 3)))
    assert_same([y], [np.sin(x).astype(np.float16)], 1e-3)
    assert abs(noise.mean() - 0.5) < 0.01 and not np.array_equal(noise, again)
    assert "50000, got 3" in clash


# Each has a page in Apple's manual, apart from `__error`, which its errno.h declares.
LIBSYSTEM = """__error bzero calloc close free getentropy gettimeofday lseek malloc memcmp memcpy
    memmove memset mmap munmap open pthread_atfork pthread_cond_init pthread_cond_signal
    pthread_cond_wait pthread_create pthread_detach pthread_mutex_init pthread_mutex_lock
    pthread_mutex_unlock sched_yield sin snprintf sysconf"""


def mach_o_symbols(code):
    """Return the external symbols of a Mach-O object, and whether each is defined."""
    magic, processor = struct.unpack_from("<II", code)
    assert (magic, processor) == (0xFEEDFACF, 0x0100000C)
    start = 32
    while (command := struct.unpack_from("<6I", code, start))[0] != 2:  # LC_SYMTAB
        start += command[1]
    _, _, table, count, names, _ = command
    return {
        code[names + name :].partition(b"\0")[0].decode(): kind & 0xE != 0
        for name, kind in struct.iter_unpack("<IB11x", code[table : table + 16 * count])
        if kind & 1
    }


def test_an_object_for_macos_imports_only_what_it_has(tmp_path):
    exported(parse(IMPORTER), tmp_path, "net", "macos/aarch64+dotprod")
    symbols = mach_o_symbols((tmp_path / "net.o").read_bytes())
    imports = {name[1:] for name, is_defined in symbols.items() if not is_defined}
    assert {"sin", "getentropy", "pthread_create"} <= imports <= set(LIBSYSTEM.split())
    assert symbols["_net_run"] and "_onnxc_run" not in symbols


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--name", "a-b"], "try 'a_b'"), (["--shared"], "environment variable CC")],
)
def test_mistakes(tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    onnx.save(networks.perceptron(), tmp_path / "net.onnx")
    assert command(tmp_path / "net.onnx", "-o", tmp_path, *flags) == 2
    assert message in capsys.readouterr().err


def test_python_steps_are_refused_by_name(tmp_path):
    model = parse("""(float[2] x) => (float[2] y) {
        [spell] text = Cast<to=8>(x)
        y = Cast<to=1>(text)
    }""")
    with pytest.raises(onnxc.UnsupportedError, match="needs Python for the Cast node 'spell'"):
        exported(model, tmp_path / "out", "model")
    assert not (tmp_path / "out").exists()


def test_names_for_c():
    names = map(c_name, ["resnet50", "my model.v2", "", "onnxc", "3d"])
    assert list(names) == ["resnet50", "my_model_v2", "model", "model_onnxc", "model_3d"]
