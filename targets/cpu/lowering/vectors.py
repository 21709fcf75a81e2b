"""The instructions on vectors that are particular to CPUs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir

from onnxc.codegen.language.vectors import I16, I32, Vectors
from onnxc.ir.dtypes import FLOAT32, DType
from onnxc.ir.evaluation.scalar_ops import TRANSCENDENTAL
from onnxc.ir.expr import Expr, parameter
from onnxc.targets.cpu.arch import Arch
from onnxc.targets.cpu.lowering.approximations import APPROXIMATIONS, LIMITS, MODERATE, moderate_exp

_UNMASKED, _CURRENT_ROUNDING = I16(-1), I32(4)
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",  # which is a multiply and an add where the CPU cannot fuse them
    **{op: op for op in ("sqrt", "floor", "ceil", "rint")},
}


class CpuVectors(Vectors):
    def __init__(self, arch: Arch, builder: Any, lanes: int) -> None:
        super().__init__(builder, lanes)
        self.arch = arch

    def all(self, mask: Any) -> Any:
        bits = ir.IntType(mask.type.count)
        return self.builder.icmp_unsigned("==", self.builder.bitcast(mask, bits), bits(-1))

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Branch, usually to `then`, and return the arms' vector if they have one."""
        builder, results = self.builder, []
        with builder.if_else(condition, likely=True) as arms:
            for arm, emit in zip(arms, (then, otherwise)):
                with arm:
                    results.append((emit(), builder.block))
        if results[1][0] is None:
            return None
        result = builder.phi(results[1][0].type)
        for value, block in results:
            result.add_incoming(value, block)
        return result

    def _function(self, op: str, dtype: DType, *operands: Any) -> Any:
        if op in ("neg", "rem"):
            return getattr(self.builder, f"f{op}")(*operands)
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *operands)
        can_scale = "avx512f" in self.arch.features
        if op == "scale" and can_scale and self.lanes % 16 == 0:
            return self._scale_by_instruction(*operands)
        if dtype != FLOAT32 or op not in APPROXIMATIONS:
            return self._from_library(op, dtype, *operands)
        if op == "exp" and not can_scale:
            return self.either(
                self._all_below(MODERATE, *operands),
                partial(self._approximate, moderate_exp, operands),
                partial(self._approximate, APPROXIMATIONS[op], operands),
            )
        approximated = self._approximate(APPROXIMATIONS[op], operands)
        if op not in LIMITS:
            return approximated
        is_small = self._below(LIMITS[op], *operands)

        def mended() -> Any:
            exact = self._from_library(op, dtype, *operands)
            return self.builder.select(is_small, approximated, exact)

        return self.either(self.all(is_small), lambda: approximated, mended)

    def _approximate(self, function: Callable[..., Expr], operands: Sequence[Any]) -> Any:
        return self._evaluate(*_traced(function, len(operands)), operands)

    def _below(self, magnitude: float, x: Any) -> Any:
        limit = self.constant(ir.FloatType(), magnitude)
        return self.builder.fcmp_ordered("<", self.intrinsic("fabs", x), limit)

    def _all_below(self, magnitude: float, x: Any) -> Any:
        """Compare the largest of all registers, as integers: that leaves the multipliers free."""
        builder, vectors = self.builder, self
        bits = builder.bitcast(self.intrinsic("fabs", x), self.of(I32))
        while vectors.lanes > self.arch.machine.lanes(FLOAT32) and vectors.lanes % 2 == 0:
            vectors = vectors.with_lanes(half := vectors.lanes // 2)
            halves = (self.shuffle(bits, bits, range(n, n + half)) for n in (0, half))
            bits = vectors.intrinsic("smax", *halves)
        limit = vectors.constant(I32, int(np.float32(magnitude).view(np.int32)))
        return self.all(builder.icmp_signed("<", bits, limit))

    def _from_library(self, op: str, dtype: DType, *operands: Any) -> Any:
        assert op in TRANSCENDENTAL, op
        builder = self.builder
        name, result = op + "f" * (dtype == FLOAT32), operands[0]
        for lane in map(I32, range(self.lanes)):
            scalars = [builder.extract_element(operand, lane) for operand in operands]
            result = builder.insert_element(
                result, self.call(name, scalars[0].type, *scalars), lane
            )
        return result

    def _scale_by_instruction(self, *operands: Any) -> Any:
        def scale(x: Any, power: Any) -> Any:
            name = "llvm.x86.avx512.mask.scalef.ps.512"
            return self.call(name, x.type, x, power, x, _UNMASKED, _CURRENT_ROUNDING)

        return self._by_registers(16, scale, *operands)

    def _by_registers(self, lanes: int, instruction: Callable[..., Any], *operands: Any) -> Any:
        parts = [
            instruction(*(self.shuffle(v, v, range(start, start + lanes)) for v in operands))
            for start in range(0, self.lanes, lanes)
        ]
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.shuffle(a, b, both) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]

    def _from_half(self, bits: Any) -> Any:
        half = self.builder.bitcast(bits, self.of(ir.HalfType()))
        return self.builder.fpext(half, self.of(ir.FloatType()))

    def _to_half(self, x: Any) -> Any:
        return self.builder.bitcast(self.builder.fptrunc(x, self.of(ir.HalfType())), self.of(I16))

    def _to_signed(self, x: Any, source: DType, element: Any) -> Any:
        """x86's own instruction gives the lowest integer for what is out of range."""
        lanes = 16 if "avx512f" in self.arch.features and self.lanes >= 16 else 8
        is_whole = self.lanes >= lanes and self.lanes.bit_count() == 1
        if (source, element) != (FLOAT32, I32) or "avx" not in self.arch.features or not is_whole:
            return super()._to_signed(x, source, element)
        kind = ir.VectorType(I32, lanes)

        def convert(part: Any) -> Any:
            if lanes == 8:
                return self.call("llvm.x86.avx.cvtt.ps2dq.256", kind, part)
            name = "llvm.x86.avx512.mask.cvttps2dq.512"
            return self.call(name, kind, part, kind(None), _UNMASKED, _CURRENT_ROUNDING)

        return self._by_registers(lanes, convert, x)


@cache
def _traced(function: Callable[..., Expr], arity: int) -> tuple[Expr, list[Expr]]:
    parameters = [parameter(f"x{number}", FLOAT32) for number in range(arity)]
    return function(*parameters), parameters
