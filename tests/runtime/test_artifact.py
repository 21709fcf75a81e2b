import os
import pickle
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

import onnxc
from onnxc.cli import main
from onnxc.runtime.artifact import FORMAT_VERSION, read_artifact
from onnxc.runtime.checksum import crc32
from onnxc.runtime.native import linking, system
from onnxc.runtime.weights import StoredBlock

from support import networks, processes
from support.models import assert_same, floats, parse
from support.systems import needs_posix

X = floats(2, 30)
OTHER_SYSTEM = "x86_64-unknown-linux-gnu" if os.name == "nt" else "x86_64-pc-windows-msvc"


@pytest.fixture(scope="module")
def model():
    return onnxc.compile(networks.perceptron())


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.onnxc")
    return tmp_path / "model.onnxc"


@pytest.fixture
def refused(path, monkeypatch):
    def check(message):
        monkeypatch.setattr(linking, "Library", lambda *_: pytest.fail("its code was linked"))
        for mmap in False, True:
            with pytest.raises(onnxc.ArtifactError, match=message):
                onnxc.load(path, mmap=mmap)

    return check


def test_saving_over_a_loaded_artifact(model, path):
    path.chmod(0o640)
    mode = path.stat().st_mode
    loaded = onnxc.load(path)
    loaded.save(path)
    onnxc.compile(parse("(float[2, 30] x) => (float[2, 30] y) { y = Neg(x) }")).save(path)
    assert_same([loaded(X), onnxc.load(path)(X)], [model(X), -X])
    assert os.listdir(path.parent) == [path.name] and path.stat().st_mode == mode


@needs_posix
def test_a_full_disk_leaves_the_old_artifact(model, path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        try:
            onnxc.load("model.onnxc").save("model.onnxc")
        except onnxc.ArtifactError as error:
            print(error)
    """
    assert "cannot write 'model.onnxc'" in processes.run(script, path.parent)
    assert os.listdir(path.parent) == [path.name]
    assert_same([onnxc.load(path)(X)], [model(X)])


def test_a_killed_writer_leaves_the_old_artifact(model, path):
    script = """
        os.fsync = die
        loaded = onnxc.load("model.onnxc")._artifact
        from dataclasses import replace
        replace(loaded, target="abacus").save("model.onnxc")
    """
    with processes.start(script, path.parent) as process:
        assert process.wait(processes.PATIENCE) == processes.KILLED
    assert_same([onnxc.load(path)(X)], [model(X)])


def test_only_a_regular_file_is_replaced(model, tmp_path):
    special = "pipe" if os.name == "posix" else "NUL"
    if special == "pipe":
        os.mkfifo(tmp_path / "pipe")
    for name in special, ".", "absent/model.onnxc":
        with pytest.raises(onnxc.ArtifactError, match="cannot write"):
            model.save(tmp_path / name)


@pytest.mark.parametrize("size", [0, 4, 20, 100, 5000, -1])
def test_truncated(path, refused, size):
    path.write_bytes(path.read_bytes()[:size])
    refused("is truncated" if size else "is empty")


def test_an_onnx_model_is_not_an_artifact(path, refused):
    path.write_bytes(networks.perceptron().SerializeToString())
    refused("not an onnxc artifact.*onnxc compile")


def test_a_newer_format(path, refused):
    contents = bytearray(path.read_bytes())
    struct.pack_into("<I", contents, 8, FORMAT_VERSION + 1)
    path.write_bytes(contents)
    refused("upgrade onnxc")


def test_a_field_from_a_newer_release(path, refused):
    artifact = read_artifact(path)
    vars(artifact)["novelty"] = True
    artifact.save(path)
    refused("novelty.*upgrade onnxc")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": ["avx9000"]}, "this CPU lacks avx9000"),
        ({"triple": OTHER_SYSTEM}, f"compiled for {system.platform_of(OTHER_SYSTEM)}"),
        ({"triple": "riscv64-unknown-linux-gnu"}, "compiled for riscv64-linux"),
        ({"target": "abacus"}, "abacus"),
    ],
)
def test_another_machine(path, refused, change, message):
    replace(read_artifact(path), **change).save(path)
    refused(message)


def flip_a_bit(path, position):
    with path.open("r+b") as file:
        file.seek(position, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(position, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def test_damaged_weights(path, refused, capsys):
    flip_a_bit(path, -100)
    refused("its weights fail their checksum")
    with pytest.raises(onnxc.ArtifactError, match="its weights fail their checksum"):
        onnxc.InferenceSession(path)
    for command in ["inspect"], ["run"], ["export", "-o", str(path.parent)]:
        with pytest.raises(SystemExit, match="2"):
            main([*command, str(path)])
        assert "its weights fail their checksum" in " ".join(capsys.readouterr().err.split())


def test_damaged_weights_in_a_pickle(model):
    restore, (contents, *options) = model.__reduce__()
    with pytest.raises(onnxc.ArtifactError, match="its weights fail their checksum"):
        restore(contents[:-1] + bytes([contents[-1] ^ 1]), *options)


def test_every_thread_reads_and_checks_its_share(path):
    data = np.random.default_rng(0).integers(256, size=13_000_001, dtype=np.uint8)
    replace(read_artifact(path), block=StoredBlock(data)).save(path)
    assert np.array_equal(read_artifact(path, threads=3).weights[: data.size], data)
    for position in -13_000_005, -7_000_000, -5:
        flip_a_bit(path, position)
        with pytest.raises(onnxc.ArtifactError, match="its weights fail their checksum"):
            read_artifact(path, threads=3)
        flip_a_bit(path, position)


@pytest.mark.parametrize("size", [0, 1, 399_687, 399_688, 399_689, 1_200_000, 13_000_001])
def test_the_checksum_is_that_of_zlib(size):
    data = np.random.default_rng(size).integers(256, size=size + 1, dtype=np.uint8)[1:]
    for threads, earlier in (1, 0), (3, 0x12345678):
        assert crc32(data, threads, earlier) == zlib.crc32(data, earlier)


def test_a_loaded_model_is_free_of_its_file(model, path):
    loaded = onnxc.load(path)
    for contents in bytes(path.stat().st_size), b"":
        path.write_bytes(contents)
        assert_same([loaded(X)], [model(X)])
    loaded.save(path)
    assert_same([onnxc.load(path, mmap=True)(X)], [model(X)])


def test_damage_under_a_mapped_model_gets_no_checksum(path):
    mapped = onnxc.load(path, mmap=True)
    flip_a_bit(path, -100)
    for keep in lambda: mapped.save(path.with_name("copy")), lambda: pickle.dumps(mapped):
        with pytest.raises(onnxc.ArtifactError, match="has changed since it was mapped"):
            keep()
    assert os.listdir(path.parent) == [path.name]
