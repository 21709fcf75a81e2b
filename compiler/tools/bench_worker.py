"""The process that `bench` starts for one engine. It imports little, as its start-up is measured.

Arguments: the engine, the model, the threads, and a file with the inputs. It replies with a pickle
when it has its first result, and then with one for each line of input, which is seconds to spend.
"""

import os
import pickle
import resource
import sys
from pathlib import Path

import numpy as np

from onnxc.tools.engines import OPENERS
from onnxc.tools.timing import time_calls
from onnxc.tools.wording import one_line


def serve(engine: str, model: str, threads: str, inputs: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not get into them

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    feed = pickle.loads(Path(inputs).read_bytes())
    try:
        run = OPENERS[engine](model, int(threads))
        outputs = run(feed)
    except Exception as error:  # the engines' exceptions have no common base
        reply(one_line(error))
        return
    reply(None)
    reply([np.array(x) if isinstance(x, np.ndarray) else x for x in outputs])
    del outputs
    for line in sys.stdin:
        reply((time_calls(lambda: run(feed), float(line), fewest=1), _peak_bytes()))


def _peak_bytes() -> int:
    # On Linux, `ru_maxrss` starts at the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    serve(*sys.argv[1:])
