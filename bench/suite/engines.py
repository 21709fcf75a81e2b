"""An engine in a process of its own, suspended between requests so that it disturbs no other."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from suite import worker


class EngineError(Exception):
    """The engine refused the model, or its process died."""


class Engine:
    """`worker.py` lists the requests. With `cpus`, it runs on only those."""

    def __init__(
        self, name: str, model: Path, threads: int, inputs: Path, cpus: Sequence[int] = ()
    ) -> None:
        pinning = ["taskset", "--cpu-list", ",".join(map(str, cpus))] if cpus else []
        command = [*pinning, sys.executable, "-P", worker.__file__, name, model, threads, inputs]
        start, pipe = perf_counter(), subprocess.PIPE
        # In a group of its own, a suspended process is hung up if this one is killed.
        self._process = subprocess.Popen(
            list(map(str, command)), stdin=pipe, stdout=pipe, process_group=0
        )
        try:
            if refusal := self._receive():
                raise EngineError(f"{name}: {refusal}")
            self.start_up_seconds = perf_counter() - start
            self._process.send_signal(signal.SIGSTOP)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def ask(self, request: str, *arguments: object) -> Any:
        [reply] = ask_all([self], request, *arguments)
        return reply

    def _send(self, message: object) -> None:
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # then the reply is missing too
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _receive(self) -> Any:
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise EngineError(f"its process ended with status {self._process.wait()}") from None


def ask_all(engines: Sequence[Engine], request: str, *arguments: object) -> list[Any]:
    """Have some engines work on a request at the same time."""
    for engine in engines:
        engine._send((request, arguments))
    replies = [engine._receive() for engine in engines]
    for engine in engines:
        engine._process.send_signal(signal.SIGSTOP)
    return replies
