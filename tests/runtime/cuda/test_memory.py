"""Device memory and copies through pinned memory, on the mock driver."""

import gc

import numpy as np
import pytest

import onnxc
from onnxc.runtime.cuda import gpu, pool
from onnxc.runtime.cuda.gpu import Gpu
from onnxc.runtime.cuda.storage import Storage

from support.mock_models import Foreign, expected, mocked, needs_mock, viewed
from support.models import assert_same, floats

pytestmark = needs_mock

WAITS = {"cuCtxSynchronize", "cuEventSynchronize", "cuMemFree", "cuMemFreeHost"}


def test_a_smaller_batch_fits_after_one_that_did_not():
    with mocked("layers", memory=100_000) as (driver, run):
        with pytest.raises(onnxc.TargetError, match="out of memory") as held:
            run(floats(4000, 3))
        assert sum(driver.live["memory"].values()) < 8192
        assert_same(run(x := floats(1800, 3)), expected("layers", x))
        del held


def test_spare_memory_makes_way_for_a_larger_batch():
    with mocked("layers", memory=100_000) as (_, run):
        other = Storage(Gpu(None, 0))
        other.empty((80_000,), np.dtype(np.uint8))
        for rows in 1500, 1700, 2000:
            assert_same(run(x := floats(rows, 3)), expected("layers", x))
        del other


@pytest.mark.parametrize("room", [0, 2048], ids=["for the weights", "for the fault word"])
def test_spare_memory_makes_way_at_a_first_call(room):
    with mocked("layers", memory=(1 << 16) + room) as (_, run):
        other = Storage(Gpu(None, 0))
        other.empty((1 << 16,), np.dtype(np.uint8))
        assert_same(run(x := floats(9, 3)), expected("layers", x))
        del other


def test_kept_outputs_are_replayed_and_seldom_allocated():
    with mocked("layers") as (driver, run):
        inputs = [floats(9, 3, seed=seed) for seed in range(64)]
        held = [run(Foreign(driver, x))[0] for x in inputs]
        assert driver.calls.count("cuGraphLaunch") == 63 and driver.calls.count("cuMemAlloc") < 12
        assert_same([viewed(y)[1] for y in held], [expected("layers", x)[0] for x in inputs])
        held.clear()


def test_calls_and_frees_never_wait_for_other_libraries():
    with mocked("layers") as (driver, run):
        given, seen = Foreign(driver, x := floats(9, 3)), []
        view, y = viewed(*run(given))
        driver.default_stream.append(lambda: seen.append(y.copy()))  # a reader that is slow
        driver.calls.clear()
        del view
        for seed in range(1, 6):
            viewed(*run(Foreign(driver, floats(9, 3, seed=seed))))
        assert not seen and WAITS.isdisjoint(driver.calls)
        driver.default_stream.pop()()
        assert_same(seen, expected("layers", x))
        driver.calls.clear()
        for _ in range(20):
            viewed(*run(given))
        assert WAITS.isdisjoint(driver.calls) and "cuMemAlloc" not in driver.calls


@pytest.mark.parametrize("ending", ["the model goes", "too much is waiting"])
def test_memory_outlasts_a_slow_reader(ending, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_SPARE_BYTES", 0)
    with mocked("layers") as (driver, run):
        seen, emulator = [], driver.emulator
        view, y = viewed(*run(Foreign(driver, x := floats(9, 3))))
        address, copy = view.ptr, np.empty_like(y)
        driver.default_stream.append(lambda: seen.append(emulator.download(copy, address)))
        del view
        if ending == "too much is waiting":
            run(Foreign(driver, floats(9, 3, seed=1)))
            assert seen
    assert seen
    assert_same([copy], expected("layers", x))


def test_large_copies_go_through_pinned_memory_in_pieces(monkeypatch):
    monkeypatch.setattr(gpu, "STAGING_BYTES", 2048)
    monkeypatch.setattr(gpu, "_PIECE_BYTES", 700)
    with mocked("layers") as (driver, run):
        for seed in range(3):
            assert_same(run(x := floats(500, 3, seed=seed)), expected("layers", x))
        assert max(driver.transfers) == 700


@pytest.mark.parametrize("largest_pitch", [2**31 - 1, 40])
def test_boxes_are_copied_as_numpy_copies_them(largest_pitch):
    random = np.random.default_rng(0)
    with mocked("layers", largest_pitch=largest_pitch):
        storage = Storage(Gpu(None, 0))
        for rank in [1, 2, 3, 4, 5] * 8:
            extent, corners = random.integers(1, 4, rank), random.choice([0, 0, 1, 2], (2, rank))
            target, source = (floats(*extent + at, seed=n) for n, at in enumerate(corners))
            placed, (to, at) = storage.placed(target), map(tuple, corners)
            storage.copy_boxes([(placed, to, storage.placed(source), at, tuple(extent))])
            target[tuple(slice(n, None) for n in to)] = source[tuple(slice(n, None) for n in at)]
            np.testing.assert_array_equal(storage.fetched(placed), target)
        del storage, placed
        gc.collect()
