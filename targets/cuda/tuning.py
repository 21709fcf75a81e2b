"""Choose a product's plan by timing the few best on the GPU that is present."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxc.codegen.cache import Cache, compiler_digest, digest
from onnxc.codegen.kernels.kernel import Kernel
from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.errors import TargetError
from onnxc.ir.dtypes import DType, is_float
from onnxc.ir.expr import Rewriter, lookups_in
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, Symbol
from onnxc.ir.symbolic.polynomial import Atom, bounds, variables_of
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import STATUS_BYTES, Allocation, DeviceCode
from onnxc.runtime.cuda.driver import Driver, best_format
from onnxc.runtime.cuda.gpu import Gpu
from onnxc.runtime.tensors import Array
from onnxc.targets.cuda.lowering.toolkit import toolkit_version
from onnxc.targets.cuda.schedules.gemm.planning import Problem
from onnxc.targets.cuda.schedules.gemm.plans import Plan
from onnxc.targets.cuda.schedules.lanes import offsets_of
from onnxc.targets.cuda.schedules.source import BlockFunction

CONTENDERS = 5
LAUNCHES, ROUNDS = 8, 5  # in one graph, and how often each plan's graph is timed
_MOST_POINTS = 1 << 24  # of a dynamic product's result: so many fill any GPU
_MARGIN_UNIT = 256  # elements, which keeps a buffer as aligned as its allocation
_PERIOD = 65521  # of the data: a prime, so that tiles differ
_TOLERANCE = 1e-2
_DRAWS = 8  # of data, in all of which a point must differ to count as wrong
_log = logging.getLogger("onnxc")


class Tuner:
    """A `Chooser` of plans. The cache keeps each winner, for the kind of GPU that it won on.

    `formats` has a function that compiles a kernel, for each format of the artifact.
    """

    def __init__(
        self, formats: Mapping[str, Callable[[BlockFunction], bytes]], cache: Cache, device: int
    ) -> None:
        try:
            driver = Driver(device)
            self._format = best_format(list(formats), driver.capability())
        except TargetError as error:
            raise TargetError(f"tuning times kernels on a GPU, but {error}") from None
        self._formats, self._cache, self._device = formats, cache, device
        self._gpu_name = driver.cuDeviceGetName(256, driver.device).partition(b"\0")[0]

    def __call__(self, problem: Problem, kernel_of: Callable[[Plan], Kernel]) -> Plan:
        plans = problem.contenders(CONTENDERS)
        kernels = list(map(kernel_of, plans))
        sizes = _sizes_like(problem, kernels)

        def race() -> bytes:
            with (gpu := self._loaded(kernels)).current():
                trial = _Trial(gpu, problem.product.nest, kernels, sizes)
                trial.check(plans)
                times = trial.times()
            for plan, time in zip(plans, times):
                _log.info("%s takes %.1f us with %s", kernels[0].function.name, time * 1e3, plan)
            return bytes([times.index(min(times))])

        contest = [(x.function, sizes.shape((x.tasks, *x.sizes))) for x in kernels]
        key = digest(compiler_digest(), toolkit_version(), self._gpu_name, self._format, contest)
        return plans[self._cache.fetch(key, race)[0]]

    def _loaded(self, kernels: Sequence[Kernel]) -> Gpu:
        functions = list(map(_function, kernels))
        images: dict[str, list[bytes]] = {name: [] for name in self._formats}
        images[self._format] = list(map(self._formats[self._format], functions))
        return Gpu(DeviceCode([x.info for x in functions], images, can_fault=False), self._device)


def _function(kernel: Kernel) -> BlockFunction:
    assert isinstance(kernel.function, BlockFunction)
    return kernel.function


def _sizes_like(problem: Problem, kernels: Sequence[Kernel]) -> Rewriter:
    """Give the symbols values at which the product is about as large as the problem."""
    points = extent_of(problem.product.nest.axes)
    used = (size for x in kernels for size in (x.tasks, *x.sizes, *(v.size for v in x.buffers)))
    symbols = [x for x in variables_of(points, *used) if isinstance(x, Symbol)]

    def scaled(factor: float) -> Rewriter:
        values: dict[Atom, Size] = {}
        for symbol in symbols:
            value = symbol.typical * (factor if symbol in variables_of(points) else 1)
            values[symbol] = int(min(max(round(value), symbol.low, 1), symbol.high))
        return Rewriter(values)

    def distance(sizes: Rewriter) -> float:
        wanted = min(problem.points, _MOST_POINTS)
        return abs(math.log((dims.typical(sizes.size(points)) + 1) / (wanted + 1)))

    return min((scaled(2 ** (n / 4)) for n in range(-32, 33)), key=distance)


class _Trial:
    """Some kernels of one node, on the same made-up tensors."""

    def __init__(self, gpu: Gpu, nest: Nest, kernels: Sequence[Kernel], sizes: Rewriter) -> None:
        self._gpu, self._stream, self._sizes = gpu, gpu.stream(), sizes
        exprs = *nest.terms, *nest.values
        self._margin = self._overrun(nest)
        lookups = lookups_in(*offsets_of(exprs))
        self._index_types = {access.dtype for x in lookups for access in x.position.loads}
        self._status = Allocation(gpu, STATUS_BYTES)
        buffers = dict.fromkeys(x for kernel in kernels for x in (*kernel.buffers, *kernel.scratch))
        self._memory = {x: Allocation(gpu, self._length(x) * x.dtype.itemsize) for x in buffers}
        self._seeds = {x: number for number, x in enumerate(buffers)}
        first, kept = kernels[0], _function(kernels[0]).read_only
        self._outputs = [x for number, x in enumerate(first.buffers) if number not in kept]
        self._inputs = [first.buffers[number] for number in kept]
        self._commands = [self._command(*pair) for pair in enumerate(kernels)]

    def _overrun(self, nest: Nest) -> int:
        """Made-up sizes may fail the model's checks. Return how far outside a load may then be."""
        most = 0
        for access in (access for x in (*nest.terms, *nest.values) for access in x.loads):
            low, high = bounds(self._sizes.size(access.indices[0]))
            most = max(most, int(-low), int(high) + 1 - self._number(access.source.size))
        return most + -most % _MARGIN_UNIT

    def _number(self, size: Size) -> int:
        return dims.typical(self._sizes.size(size))

    def _length(self, value: Value) -> int:
        return max(self._number(value.size), 0) + 2 * self._margin

    def _fill(self, value: Value, draw: int) -> None:
        period = _period(value.dtype, (self._seeds[value], draw), value.dtype in self._index_types)
        self._stream.upload(self._memory[value].address, np.resize(period, self._length(value)))

    def _command(self, number: int, kernel: Kernel) -> Array:
        buffers = *kernel.buffers, *kernel.scratch
        addresses = (self._memory[x].address + self._margin * x.dtype.itemsize for x in buffers)
        sizes = map(self._number, (*kernel.sizes, *(x.nbytes for x in buffers)))
        launch = number, self._number(kernel.tasks), self._status.address, 0, *addresses, *sizes
        return np.array([launch], np.int64)

    def check(self, plans: Sequence[Plan]) -> None:
        """A sum that rounds may fall on either side of a step in the epilogue, as in `sum > 0`.

        That repeats exactly on the same data, and is at other points with other data. A fault does
        not do both.
        """
        suspects = dict.fromkeys(range(1, len(plans)), np.array(True))  # the points of each plan
        for draw in range(_DRAWS):
            for value in self._inputs:
                self._fill(value, draw)
            expected = self._results(0, draw)
            for number in list(suspects):
                actual = self._results(number, draw)
                differing = _differing(actual, expected)
                suspects[number] = suspects[number] & differing
                is_wrong = draw == _DRAWS - 1 and suspects[number].any()
                if is_wrong or (differing.any() and not self._repeats(number, draw, actual)):
                    raise TargetError(
                        f"two plans of a product give different results on this GPU, which is a"
                        f" fault in onnxc: ({plans[0]}) and ({plans[number]})"
                    )
            if not (suspects := {n: points for n, points in suspects.items() if points.any()}):
                return

    def _repeats(self, number: int, draw: int, results: Sequence[Array]) -> bool:
        return all(map(_is_same, self._results(number, draw), results))

    def _results(self, number: int, draw: int) -> list[Array]:
        """An output may overwrite an input, so each run starts from the same contents."""
        self._stream.clear(self._status.address, STATUS_BYTES)
        for value in self._outputs:
            self._fill(value, draw)
        self._stream.run(self._commands[number])
        fault, results = np.empty(1, np.int64), []
        self._stream.download(fault, self._status.address)
        for value in self._outputs:
            results.append(np.empty(self._length(value), value.dtype))
            self._stream.download(results[-1], self._memory[value].address)
        self._stream.synchronize()
        return [] if fault[0] else results  # after a bad index, they are rubbish

    def times(self) -> list[float]:
        """Return the milliseconds of each kernel, as the least of several turns."""
        driver, context, stream = self._gpu.driver, self._gpu.context, self._stream
        start, stop = (
            context.tie(self, driver.cuEventDestroy, driver.cuEventCreate(0)) for _ in range(2)
        )

        def timed(command: Array) -> float:
            # The first graph keeps the GPU busy while the second is submitted.
            for event in start, stop:
                stream.run(command.repeat(LAUNCHES, 0))
                driver.cuEventRecord(event, stream.handle)
            stream.synchronize()
            return float(driver.cuEventElapsedTime(start, stop)) / LAUNCHES

        rounds = [list(map(timed, self._commands)) for _ in range(ROUNDS)]
        return list(map(min, zip(*rounds)))


def _period(dtype: DType, seed: Sequence[int], is_index: bool) -> Array:
    """Sums of these are exact in any order, so plans agree even where an epilogue rounds them."""
    choices = [-1, -0.5, 0.5, 1] if is_float(dtype) else range(1 if is_index else 8)
    return np.random.default_rng(seed).choice(choices, _PERIOD).astype(dtype)


def _is_same(actual: Array, expected: Array) -> bool:
    return actual.tobytes() == expected.tobytes()


def _differing(actual: Sequence[Array], expected: Sequence[Array]) -> Array:
    """Return a flag for each point. An operand that is computed, as by a scale, does round."""
    if all(map(_is_same, actual, expected)):
        return np.array(False)
    flags = []
    for pair in zip(actual, expected):
        ours, theirs = (x.astype(np.float64) for x in pair)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        flags.append(~np.isclose(ours, theirs, 0, _TOLERANCE * scale, equal_nan=True))
    return np.concatenate(flags)
