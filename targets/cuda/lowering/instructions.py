"""The operations of `ir.scalar_ops` in NVVM's dialect, which is that of LLVM 7.

Whatever the dialect lacks is a call to a function in `nvvm.ll`, or to NVIDIA's libdevice.
"""

from typing import Any

from llvmlite import ir

from onnxc.codegen.language.vectors import I16, I32, Vectors
from onnxc.ir.dtypes import FLOAT32, DType
from onnxc.ir.evaluation.scalar_ops import TRANSCENDENTAL
from onnxc.ir.expr import parameter
from onnxc.targets.cuda.lowering.trigonometry import TRIGONOMETRY

_LIBDEVICE = {
    **{op: op for op in (*TRANSCENDENTAL, "sqrt", "floor", "ceil", "rint", "fma")},
    "abs": "fabs",
    "rem": "fmod",
}


class ThreadVectors(Vectors):
    """A thread has no vector unit. Its vectors are runs of registers, which move together."""

    def elements(self, vector: Any) -> list[Any]:
        return [self.builder.extract_element(vector, I32(n)) for n in range(vector.type.count)]

    def gathered(self, elements: list[Any]) -> Any:
        vector = ir.VectorType(elements[0].type, len(elements))(None)
        for lane, element in enumerate(elements):
            vector = self.builder.insert_element(vector, element, I32(lane))
        return vector

    def _each(self, name: str, result: Any, *operands: Any) -> Any:
        lanes = zip(*map(self.elements, operands))
        return self.gathered([self.call(name, result, *scalars) for scalars in lanes])

    def any(self, mask: Any) -> Any:
        [only] = self.elements(mask)
        return only

    def _function(self, op: str, dtype: DType, *operands: Any) -> Any:
        element = operands[0].type.element
        if op == "neg":
            return self.builder.fsub(self.constant(element, -0.0), *operands)
        if op in TRIGONOMETRY and dtype == FLOAT32:
            x = parameter("x", dtype)
            return self._evaluate(TRIGONOMETRY[op](x), [x], operands)
        return self._each(f"__nv_{_LIBDEVICE[op]}{'f' * (dtype == FLOAT32)}", element, *operands)

    def _from_half(self, bits: Any) -> Any:
        return self._each("onnxc.widen_half", ir.FloatType(), bits)

    def _to_half(self, x: Any) -> Any:
        return self._each("onnxc.narrow_to_half", I16, x)
