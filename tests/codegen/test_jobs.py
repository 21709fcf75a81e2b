import os
import time
from functools import partial
from pathlib import Path

import pytest

from onnxc.codegen import jobs
from onnxc.codegen.cache import Cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jobs, "default_threads", lambda: 3)
    return Cache()


def process_ids(cache, count):
    """Jobs that each give the number of the process that ran it first."""
    return [partial(cache.fetch, f"{n}", Path("/proc/self/stat").read_bytes) for n in range(count)]


def test_helpers_do_the_later_jobs_and_are_gone_afterwards(cache):
    results = jobs.results_of(process_ids(cache, 20), cache)
    found = [next(results), next(results)]
    deadline = time.monotonic() + 120
    while not all((cache.folder / f"{n}.entry").exists() for n in range(20)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    ids = [int(result.split()[0]) for result in [*found, *results]]
    helpers = set(ids[2:])
    assert ids[0] == os.getpid() and len(helpers - {os.getpid()}) == 2
    assert not any(Path(f"/proc/{number}").exists() for number in helpers)


def test_nothing_is_lost_if_no_helper_can_start(cache, monkeypatch):
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    results = jobs.results_of(process_ids(cache, 20), cache)
    assert [int(result.split()[0]) for result in results] == [os.getpid()] * 20
