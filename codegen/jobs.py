"""Make a model's objects on several cores. Numba and llvmlite hold locks, so that takes processes.

Helpers only fill the cache, from the last job backwards. This process does every job in order, and
finds the later ones there. So it never waits for a helper, and loses nothing if one fails.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from onnxc.codegen.cache import Cache
from onnxc.runtime.system import default_threads

Job = Callable[[], bytes]

_JOBS_PER_HELPER = 8  # starting one takes as long as about four
_MOST_HELPERS = 7
_HELPER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
for job in pickle.load(sys.stdin.buffer):
    job()
"""


def results_of(jobs: Sequence[Job], cache: Cache) -> Generator[bytes, None, None]:
    """The jobs must be picklable, and keep what they make in `cache`."""
    with ExitStack() as stack:
        has_started = False
        for number, job in enumerate(jobs):
            yield job()
            if cache.misses and not has_started:
                has_started, rest = True, jobs[:number:-1]
                count = _helper_count(len(rest))
                with suppress(OSError):
                    for first in range(count):
                        stack.enter_context(_helper(rest[first::count]))


def _helper_count(jobs: int) -> int:
    if not Path(sys.executable or "").name.startswith("python"):  # it is embedded in a program
        return 0
    return min(default_threads() - 1, jobs // _JOBS_PER_HELPER, _MOST_HELPERS)


@contextmanager
def _helper(jobs: Sequence[Job]) -> Iterator[None]:
    with TemporaryFile() as orders:
        orders.write(pickle.dumps(sys.path) + pickle.dumps(jobs))
        orders.seek(0)
        command, nowhere = [sys.executable, "-P", "-c", _HELPER], subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=orders, stdout=nowhere, stderr=nowhere)
    try:
        yield
    finally:
        process.kill()
        process.wait()
