"""A model in a server. ONNXC_SOAK=1 makes as many calls as the docs report."""

import os
import pickle
import signal
import time

import numpy as np
import pytest

import onnxc
from onnxc.runtime.native import system

from support import networks, processes
from support.models import assert_same, floats, parse
from support.systems import needs_fork, needs_memory_limits, needs_proc, needs_signals, on_linux

CALLS = 100_000 if os.environ.get("ONNXC_SOAK") else 8_000
ROUNDS = 200
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    large = "(int64[1] n) => (float y) { one = Expand(w, n)  all = CumSum(one, axis)"
    models = {
        "net": networks.perceptron(),
        "counter": networks.counter(),
        "large": parse(large + " y = ReduceMax<keepdims=0>(all) }", w=np.float32([0]), axis=0),
        "wide": parse("(int64[1] n, float x) => (float[m] y) { y = Expand(x, n) }"),
        "pair": parse(
            "(int64[1] n, int64[1] m, float x) => (y, z) { y = Expand(x, n) z = Expand(x, m) }"
        ),
        "heavy": parse(
            "(float[n, 999] x) => (float[n, 999] y) { y = MatMul(x, w) }", w=floats(999, 999)
        ),
    }
    for name, model in models.items():
        onnxc.compile(model).save(folder / name)
    return folder


def test_many_threads_get_right_answers_in_flat_memory(folder):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        model, alone = onnxc.load("net", threads=2), onnxc.load("net", threads=1)
        inputs = [np.random.default_rng(n).random((n, 30), "f") for n in (0, 1, 2, 7, 64, 500)]
        answers = list(map(alone, inputs))

        def serve(seed):
            choices = np.random.default_rng(seed).integers(len(inputs), size={CALLS // 8})
            return sum(np.array_equal(model(inputs[n]), answers[n]) for n in choices)

        with ThreadPoolExecutor(8) as pool:
            for _ in range(2):
                before = resident_bytes()
                right = sum(pool.map(serve, range(8)))
            print(right, resident_bytes() - before)
    """
    right, growth = map(int, processes.run(script, folder).split())
    print(f"{right} right answers, {growth} bytes of growth")
    assert right == CALLS and growth < 8 * MEGABYTE


@needs_proc
def test_deleting_a_model_returns_its_memory(folder):
    script = f"""
        import gc
        gc.disable()  # a model must not wait for it, though the types that ctypes makes do
        for round in range(-5, {ROUNDS}):
            if round == 0:
                before = resident_bytes()
            gc.collect(0)
            model = onnxc.load("heavy")
            assert model(np.ones((9, 999))).any()
            del model
        print(resident_bytes() - before, open("/proc/self/maps").read().count("heavy"))
    """
    growth, mappings = map(int, processes.run(script, folder).split())
    print(f"{growth} bytes of growth in {ROUNDS} rounds")
    assert growth < MEGABYTE and mappings == 0


def test_huge_requests_do_not_pin_memory(folder):
    script = """
        model = onnxc.load("large")
        model([1])
        before = resident_bytes()
        for sizes in [25_000_000], [25_000_000] * 2, [1] * 130:
            for size in sizes:
                model([size])
            print(resident_bytes() - before)
    """
    once, repeated, later = map(int, processes.run(script, folder).split())
    assert max(once, later) < 10 * MEGABYTE < repeated


@needs_proc
def test_large_outputs_are_recycled_only_once_dropped(folder):
    script = """
        import resource
        model, size = onnxc.load("wide", threads=1), [9_000_000]
        model([1], 0)
        before = resident_bytes()
        kept = [model(size, x) for x in range(4)]
        del kept[2:]
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        kept += [model(size, x) for x in (2, 3)]
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        assert all(y.min() == y.max() == x for x, y in enumerate(kept))
        del kept[3], model, kept
        print(faults, resident_bytes() - before)
    """
    faults, growth = map(int, processes.run(script, folder).split())
    assert faults < 1000 and growth < 10 * MEGABYTE


@needs_proc
def test_large_outputs_are_recycled_when_their_size_varies(folder):
    script = """
        import resource
        model, faults = onnxc.load("wide", threads=1), []
        for size in [9_000_000, 18_000_000, 12_000_000] * 3:
            assert model([size], 2).min() == 2
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[2])
    """
    assert int(processes.run(script, folder)) < 1000


@needs_proc
def test_an_output_that_is_kept_does_not_take_a_larger_ones_memory(folder):
    script = """
        model, before = onnxc.load("pair", threads=1), resident_bytes()
        kept = [model([1_250_000], [3_750_000], 1)[0] for _ in range(20)]
        print(resident_bytes() - before)
    """
    assert int(processes.run(script, folder)) < 200 * MEGABYTE


@needs_memory_limits
def test_running_out_of_memory(folder):
    script = """
        model = onnxc.load("large")
        model([1])
        cap_memory(200 << 20)
        try:
            model([200_000_000])
        except MemoryError:
            print(model([5]))
    """
    assert processes.run(script, folder) == "0.0\n"


@needs_proc
def test_models_share_a_pool_that_sleeps_and_survives_a_fork(folder):
    script = """
        def threads():
            return len(os.listdir("/proc/self/task"))

        x, before = np.ones((64, 999)), threads()
        models = [onnxc.load("heavy", threads=3) for _ in range(3)]
        y, *_ = [model(x) for model in models]
        time.sleep(0.2)
        start = time.process_time()
        time.sleep(0.5)
        print(threads() - before, time.process_time() - start < 0.05)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            print(np.array_equal(models[0](x), y), threads())
    """
    assert processes.run(script, folder).split() == ["2", "True", "True", "3"]


@needs_fork
def test_forking_while_other_threads_load_and_call(folder):
    script = """
        import signal, threading
        x, is_done = np.ones((64, 999), "f"), False
        y = onnxc.load("heavy", threads=2)(x)

        def serve():
            while not is_done:
                onnxc.load("heavy", threads=2)(x)

        (server := threading.Thread(target=serve)).start()
        statuses = []
        while len(statuses) < 30 and not any(statuses):
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(not np.array_equal(onnxc.load("heavy", threads=2)(x), y))
            statuses.append(os.waitpid(child, 0)[1])
            time.sleep(0.002)
        is_done = True
        print(set(statuses))
    """
    assert processes.run(script, folder).endswith("{0}\n")


def test_a_pickle_needs_no_file(folder, tmp_path):
    onnxc.load(folder / "net").save(tmp_path / "copy")
    model = onnxc.load(tmp_path / "copy", threads=1)
    (tmp_path / "copy").unlink()
    assert_same([pickle.loads(pickle.dumps(model))(floats(3, 30))], [model(floats(3, 30))])


@needs_signals
def test_ctrl_c_stops_an_endless_loop(folder):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = onnxc.load("counter")
        try:
            print(model(1))
            model(2**62)
        except KeyboardInterrupt:
            print(model(3))
    """
    process = processes.start(script, folder)
    assert process.stdout.readline() == "1.0\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert processes.finish(process) == "3.0\n"


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint64"])
def test_integer_division_never_traps(kind):
    text = f"""({kind}[n] a, {kind}[n] b) => ({kind}[n] q, {kind}[n] r, {kind}[n] f) {{
        q = Div(a, b)  r = Mod(a, b)  f = Mod<fmod=1>(a, b)
    }}"""
    a = np.array([7, np.iinfo(kind).min, 7] * 11, kind)
    model = onnxc.compile(parse(text))
    results = model(a, np.array([1, -1, 2] * 11).astype(kind))
    assert [result[-1] for result in results] == [3, 1, 1]
    with pytest.raises(onnxc.InputError, match="by zero"):
        model(a, np.array([0, -1, 2] * 11).astype(kind))


def test_the_library_prints_nothing_and_opens_no_socket(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXC_CACHE_DIR", str(tmp_path))
    (tmp_path / "model.onnx").write_bytes(networks.counter().SerializeToString())
    script = """
        def watch(event, _):  # on Windows, `platform` asks for the machine's name
            if event.startswith(("socket.", "urllib.")) and event != "socket.gethostname":
                print(event)

        sys.addaudithook(watch)
        onnxc.compile("model.onnx").save("model.onnxc")
        onnxc.load("model.onnxc")(2)
        onnxc.InferenceSession("model.onnx").run(None, {"trips": 2})
    """
    assert processes.run(script, tmp_path) == ""


@on_linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "5000 100000"}, 1),
        ({f"sys/fs/cgroup/cpu/cpu.cfs_{k}_us": v for k, v in [("quota", "4"), ("period", "2")]}, 2),
        (
            {f"sys/fs/cgroup/cpu/cpu.cfs_{k}_us": v for k, v in [("quota", "-1"), ("period", "2")]},
            8,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": "0-1" for n in "01"}, 7),
    ],
)
def test_the_default_thread_count(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.default_threads(tmp_path) == expected
