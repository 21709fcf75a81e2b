import os
import sys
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


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("expected", [0, 8, 100])
def test_helpers_do_the_later_jobs_and_are_gone_afterwards(cache, expected):
    with jobs.Helpers(cache, "json") as helpers:
        helpers.expect(expected)
        results = helpers.results_of(process_ids(cache, 20))
        found = [next(results), next(results)]
        wait_for(lambda: all((cache.folder / f"{n}.entry").exists() for n in range(20)))
        ids = [int(result.split()[0]) for result in [*found, *results]]
    others = set(ids[2:])
    assert ids[0] == os.getpid() and len(others - {os.getpid()}) == 2
    assert not any(Path(f"/proc/{number}").exists() for number in others)


def test_helpers_import_while_they_wait_and_end_with_a_compile_that_fails(
    cache, tmp_path, monkeypatch
):
    (tmp_path / "marking.py").write_text("import os\nos.mkdir(f'{__file__}.{os.getpid()}')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), jobs.Helpers(cache, "marking") as helpers:
        helpers.expect(20)
        wait_for(lambda: len(list(tmp_path.glob("marking.py.*"))) == 2)
        raise KeyboardInterrupt
    assert not any(Path("/proc", x.suffix[1:]).exists() for x in tmp_path.glob("marking.py.*"))


@pytest.mark.parametrize(
    ("python", "module"), [("/nowhere/python", "json"), (sys.executable, "no_such_module")]
)
def test_nothing_is_lost_if_no_helper_can_start(cache, monkeypatch, python, module):
    monkeypatch.setattr("sys.executable", python)
    with jobs.Helpers(cache, module) as helpers:
        helpers.expect(20)
        results = list(helpers.results_of(process_ids(cache, 20)))
    assert [int(result.split()[0]) for result in results] == [os.getpid()] * 20
