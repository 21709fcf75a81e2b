"""The process that `bench` starts for one engine. It imports little, as its start-up is measured.

Arguments: the engine, the model, the threads, a file with the inputs, and the GPU's number. It
replies with a pickle when it has its first result, and then with one for each line of input, which
is seconds to spend.
"""

import ctypes
import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

from onnxc.tools.engines import ON_GPU, OPENERS
from onnxc.tools.timing import time_calls
from onnxc.tools.wording import one_line

_GLANCE = 0.032  # seconds: two ticks of Windows' clock for CPU time
_MOST_GLANCES = 60


def serve(engine: str, model: str, threads: str, inputs: str, gpu: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not get into them

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    feed = pickle.loads(Path(inputs).read_bytes())
    try:
        place = {"gpu": int(gpu)} if engine in ("onnxc", ON_GPU) else {}
        run = OPENERS[engine](model, int(threads), **place)
        outputs = run(feed)
    except Exception as error:  # the engines' exceptions have no common base
        reply(one_line(error))
        return
    reply(None)
    _come_to_rest()
    reply([np.array(x) if isinstance(x, np.ndarray) else x for x in outputs])
    del outputs
    for line in sys.stdin:
        times = time_calls(lambda: run(feed), float(line), fewest=1)
        _come_to_rest()
        reply((times, _peak_bytes()))


def _come_to_rest() -> None:
    """An engine's idle threads spin for a while, which would slow the one that is timed next."""
    for _ in range(_MOST_GLANCES):
        spent = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - spent < _GLANCE / 10:
            return


def _peak_bytes() -> int:
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word it is
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return int(counters[1])
    if sys.platform == "linux":  # where `ru_maxrss` starts at the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    serve(*sys.argv[1:])
