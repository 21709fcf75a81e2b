"""The operations of `ir.scalar_ops`, as LLVM instructions on vectors of any length.

A boolean lane is one bit. A lane of a narrow type is an integer that holds its bits.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import cache, lru_cache
from typing import Any, Self

from llvmlite import ir

from onnxc.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType, is_float, is_signed
from onnxc.ir.evaluation.scalar_ops import COMPARISONS
from onnxc.ir.expr import Apply, Const, Expr, parameter, subexpressions
from onnxc.ir.narrow import expanded_cast, is_native

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
RELATIONS = dict(zip(COMPARISONS, ("==", "!=", "<", "<=")))


def element_type(dtype: DType) -> Any:
    if dtype in (FLOAT32, FLOAT64):
        return ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    return I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def stored_type(dtype: DType) -> Any:
    return I8 if dtype == BOOL else element_type(dtype)


def mangled(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return "p0" if kind.is_pointer else str(kind.intrinsic_name)


# llvmlite formats each type and constant once, so sharing them saves much of a kernel's time.
_vector_type = cache(ir.VectorType)


@lru_cache(maxsize=1 << 10)
def _constant(element: Any, lanes: int, value: float, is_negative: bool) -> Any:
    """The last argument tells the two zeros apart, which Python takes for equal."""
    return ir.Constant(_vector_type(element, lanes), [element(value)] * lanes)


@lru_cache(maxsize=1 << 10)
def _listed(element: Any, values: tuple[int, ...]) -> Any:
    return ir.Constant(_vector_type(element, len(values)), list(map(element, values)))


class Vectors(ABC):
    """Emits instructions on vectors of `lanes` elements. Each target fills in the rest."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes

    def with_lanes(self, lanes: int) -> Self:
        other = copy(self)
        other.lanes = lanes
        return other

    def of(self, element: Any) -> Any:
        return _vector_type(element, self.lanes)

    def constant(self, element: Any, value: float) -> Any:
        return _constant(element, self.lanes, value, math.copysign(1, value) < 0)

    def ramp(self, element: Any) -> Any:
        return _listed(element, tuple(range(self.lanes)))

    def spread(self, value: Any) -> Any:
        """Return a scalar, or a vector of one lane, in every lane."""
        if not isinstance(value.type, ir.VectorType):
            value = self.builder.insert_element(_vector_type(value.type, 1)(None), value, I32(0))
        if value.type.count == self.lanes:
            return value
        return self.builder.shuffle_vector(value, value, self.of(I32)(None))

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, _listed(I32, tuple(lanes)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.builder.module
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        casts = map(self.builder.bitcast, arguments, function.function_type.args)
        return self.builder.call(function, list(casts))

    def intrinsic(self, name: str, *operands: Any) -> Any:
        return self.call(f"llvm.{name}.{mangled(operands[0].type)}", operands[0].type, *operands)

    def any(self, mask: Any) -> Any:
        bits = ir.IntType(mask.type.count)
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(mask, bits), bits(0))

    def lanes_below(self, count: Any) -> Any:
        """Return the mask of the first lanes. The count may be any integer."""
        builder = self.builder
        for relation, limit in ("<", I64(self.lanes)), (">", I64(0)):
            count = builder.select(builder.icmp_signed(relation, count, limit), count, limit)
        return builder.icmp_signed("<", self.ramp(I32), self.spread(builder.trunc(count, I32)))

    def apply(self, op: str, dtype: DType, *operands: Any) -> Any:
        """`dtype` is that of the operands, apart from a condition."""
        if op == "select":
            return self.builder.select(*operands)
        if is_float(dtype):
            return self._float(op, dtype, *operands)
        return self._integer(op, is_signed(dtype), *operands)

    def _float(self, op: str, dtype: DType, *operands: Any) -> Any:
        builder = self.builder
        if op in ("add", "sub", "mul", "div"):  # with no flags, so LLVM rounds each as written
            return getattr(builder, f"f{op}")(*operands)
        if op in RELATIONS:
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return compare(RELATIONS[op], *operands)
        if op in ("min", "max"):
            # The inner selection is one instruction, which passes on a NaN in the second operand.
            # If the outer one chose an operand too, LLVM would merge them into something slower.
            wins = builder.fcmp_ordered("<" if op == "min" else ">", *operands)
            is_nan = builder.fcmp_unordered("uno", operands[0], operands[0])
            nan = self.constant(operands[0].type.element, math.nan)
            return builder.select(is_nan, nan, builder.select(wins, *operands))
        return self._function(op, dtype, *operands)

    @abstractmethod
    def _function(self, op: str, dtype: DType, *operands: Any) -> Any:
        """Apply an operation on floats that is no plain instruction, such as `exp` or `fma`."""

    @abstractmethod
    def _from_half(self, bits: Any) -> Any:
        """Return float16, which is held as 16-bit integers, as float32."""

    @abstractmethod
    def _to_half(self, x: Any) -> Any:
        """Return float32 as the bits of float16."""

    def _to_signed(self, x: Any, source: DType, element: Any) -> Any:
        """Convert floats. One that is out of range, or NaN, gives the lowest integer."""
        limit = 2 ** (element.width - 1)
        size = self._function("abs", source, x)
        fits = self.builder.fcmp_ordered("<", size, self.constant(x.type.element, float(limit)))
        whole = self.builder.fptosi(x, self.of(element))
        return self.builder.select(fits, whole, self.constant(element, -limit))

    def _to_integer(self, x: Any, source: DType, target: DType) -> Any:
        """`scalar_ops.cast` defines what a float that is out of range gives."""
        builder = self.builder
        if target.name != "uint64":
            wide = I32 if target.itemsize < 4 or target.name == "int32" else I64
            return builder.trunc(self._to_signed(x, source, wide), self.of(element_type(target)))
        half = self.constant(x.type.element, 2.0**63)
        is_high = builder.fcmp_ordered(">=", x, half)
        low = self._to_signed(builder.select(is_high, builder.fsub(x, half), x), source, I64)
        return builder.select(is_high, builder.xor(low, self.constant(I64, -(2**63))), low)

    def _integer(self, op: str, signed: bool, *operands: Any) -> Any:
        builder, first, last = self.builder, operands[0], operands[-1]
        element = first.type.element
        compare = builder.icmp_signed if signed else builder.icmp_unsigned
        zero = first.type(None)
        if op in RELATIONS:
            return compare(RELATIONS[op], *operands)
        if op in ("min", "max"):
            return builder.select(compare("<" if op == "min" else ">", *operands), *operands)
        if op == "fma":
            return builder.add(builder.mul(*operands[:2]), last)
        if op == "abs":
            return builder.select(compare("<", first, zero), builder.sub(zero, first), first)
        if op == "neg":
            return builder.sub(zero, first)
        if op == "not":
            return builder.xor(first, self.constant(element, -1))
        if op in ("div", "rem"):
            return self._divide(op, signed, first, last)
        if op in ("shl", "shr"):
            widest = self.constant(element, element.width - 1)
            fits = builder.icmp_unsigned("<=", last, widest)
            if op == "shr" and signed:
                return builder.ashr(first, builder.select(fits, last, widest))
            shift = builder.shl if op == "shl" else builder.lshr
            return builder.select(fits, shift(first, last), zero)
        if op in ("floor", "ceil", "rint"):
            return first
        if op == "add" and element == I1:
            op = "or"
        return getattr(builder, op + "_" * (op in ("and", "or")))(first, last)

    def _divide(self, op: str, signed: bool, dividend: Any, divisor: Any) -> Any:
        """The hardware traps on 0, and on -1 with the lowest dividend. Both are multiplications."""
        builder, one = self.builder, self.constant(dividend.type.element, 1)
        shifted = builder.add(divisor, one) if signed else divisor
        is_special = builder.icmp_unsigned("<=" if signed else "<", shifted, one)
        divide = getattr(builder, ("s" if signed else "u") + op)
        result = divide(dividend, builder.select(is_special, one, divisor))
        if op == "rem":
            return result
        return builder.select(is_special, builder.mul(dividend, divisor), result)

    def divide_indices(self, op: str, dividend: Any, divisor: Any) -> Any:
        """`//` and `%`. Vectors divide only floats, which is exact for any index below 2**53."""
        builder, zero = self.builder, dividend.type(None)
        ratio = builder.fdiv(*(self.cast(x, INT64, FLOAT64) for x in (dividend, divisor)))
        result = self.cast(self.intrinsic("floor", ratio), FLOAT64, INT64)
        if op == "%":
            result = builder.sub(dividend, builder.mul(result, divisor))
        return builder.select(builder.icmp_signed("==", divisor, zero), zero, result)

    def cast(self, x: Any, source: DType, target: DType) -> Any:
        builder, kind = self.builder, self.of(element_type(target))
        if source == target:
            return x
        if not (is_native(source) and is_native(target)):
            argument = parameter("x", source)
            return self._evaluate(expanded_cast(argument, target), [argument], [x])
        if source == FLOAT16:
            return self.cast(self._from_half(x), FLOAT32, target)
        if target == FLOAT16:
            return self._to_half(self.cast(x, source, FLOAT32))
        if target == BOOL:
            return self.apply("ne", source, x, x.type(None))
        if is_float(source) and is_float(target):
            return (builder.fpext if target == FLOAT64 else builder.fptrunc)(x, kind)
        if is_float(target):
            return (builder.sitofp if is_signed(source) else builder.uitofp)(x, kind)
        if is_float(source):
            return self._to_integer(x, source, target)
        if x.type.element.width > kind.element.width:
            return builder.trunc(x, kind)
        return (builder.sext if is_signed(source) else builder.zext)(x, kind)

    def _evaluate(self, root: Expr, parameters: Sequence[Expr], arguments: Sequence[Any]) -> Any:
        values = dict(zip(parameters, arguments))
        for expr in subexpressions(root):
            if isinstance(expr, Const):
                values[expr] = self.constant(element_type(expr.dtype), expr.value.item())
            elif isinstance(expr, Apply):
                operands, dtype = [values[x] for x in expr.operands], expr.operands[-1].dtype
                if expr.op == "bitcast":
                    kind = self.of(element_type(expr.dtype))
                    values[expr] = self.builder.bitcast(operands[0], kind)
                elif expr.op == "cast":
                    values[expr] = self.cast(operands[0], dtype, expr.dtype)
                else:
                    values[expr] = self.apply(expr.op, dtype, *operands)
        return values[root]

    def fold(self, op: str, dtype: DType, x: Any) -> Any:
        """Combine all the lanes into one."""
        while (half := x.type.count // 2) > 0:
            parts = (self.shuffle(x, x, range(start, start + half)) for start in (0, half))
            x = self.with_lanes(half).apply(op, dtype, *parts)
        return x
