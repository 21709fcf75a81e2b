"""The tensors of values and bindings that are on a GPU, and copies between any two places."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from onnxc.errors import TargetError
from onnxc.ort.exceptions import also
from onnxc.runtime.cuda.dlpack import DeviceTensor
from onnxc.runtime.cuda.gpu import Gpu
from onnxc.runtime.cuda.storage import Storage
from onnxc.runtime.tensors import Array

Tensor = Array | DeviceTensor


@cache
def _storage(gpu: int) -> Storage:
    return Storage(Gpu(None, gpu))


@contextmanager
def storage(gpu: int) -> Iterator[Storage]:
    """ONNX Runtime raises a `RuntimeError` for a GPU that is absent or full."""
    try:
        yield _storage(gpu)
    except TargetError as error:
        raise also(error, RuntimeError) from error.__cause__


def gpu_of(contents: Any) -> int | None:
    return contents.__dlpack_device__()[1] if isinstance(contents, DeviceTensor) else None


def moved(contents: Any, gpu: int | None) -> Any:
    """Return a tensor on a GPU, or on the host for None. It is copied only if it is elsewhere."""
    if (own := gpu_of(contents)) == gpu:
        return contents
    if own is not None:
        with storage(own) as memory:
            contents = memory.fetched(contents)
    if gpu is not None:
        with storage(gpu) as memory:
            contents = memory.placed(contents)
    return contents


def fill(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each source to its target, which has as many elements of the same type."""
    by_gpu = defaultdict(list)
    for target, source in pairs:
        if (gpu := gpu_of(target)) is not None:
            by_gpu[gpu].append((target, source if gpu_of(source) == gpu else moved(source, None)))
        elif isinstance(target, np.ndarray):
            if (gpu := gpu_of(source)) is not None and target.flags.c_contiguous:
                by_gpu[gpu].append((target, source))
            else:
                target[...] = moved(source, None).reshape(target.shape)
    for gpu, transfers in by_gpu.items():
        with storage(gpu) as memory:
            memory.transfer(transfers)


def synchronize(gpu: int, stream: int | None = None) -> None:
    """Wait for a stream of the caller's, or else for all the work on a GPU."""
    with storage(gpu) as memory, memory.stream() as own:
        if stream is None:
            memory.device.fence().wait()
        else:
            own.follow(stream)
