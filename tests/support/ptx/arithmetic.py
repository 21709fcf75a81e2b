"""The instructions that compute a thread's result from its own operands."""

import ml_dtypes
import numpy as np

TYPES = {
    **{f"{a}{8 * n}": np.dtype(f"{b}{n}") for a, b in ("uu", "bu", "si") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16x2": np.dtype(("f2", 2)),
    "bf16x2": np.dtype((ml_dtypes.bfloat16, 2)),
    "tf32": np.dtype("u4"),
    "pred": np.dtype(bool),
}
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_OF_BITS = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "popc": np.bitwise_count,
}


def _fma(a, b, c):
    """In long doubles, the product of two doubles is only exact as four products of halves."""
    if a.dtype == np.float64:
        return a * b + c
    a_high, b_high = (np.ldexp(np.trunc(np.ldexp(m, 26)), e - 26) for m, e in map(np.frexp, (a, b)))
    a_low, b_low = a - a_high, b - b_high
    exact = a_high * b_high + c + (a_high * b_low + a_low * b_high) + a_low * b_low
    return np.where(np.isfinite(exact) & (exact != 0), exact, a * b + c)


_OF_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


def compute(instruction, get):
    """Return the result. `get(n, type)` reads an operand, by default as the instruction's type."""
    name, count = instruction.name, len(instruction.operands)
    if name in _OF_ANY:
        return _OF_ANY[name](instruction, get)
    if "f" in instruction.type and name in _OF_FLOATS:
        function, dtype = _OF_FLOATS[name], TYPES[instruction.type].base
        function = _OF_BITS[name] if "NaN" in instruction.qualifiers else function
        operands = (_widened(get(n), instruction) for n in range(1, count))
        return _rounded(function(*operands), dtype, instruction)
    if instruction.which(("cc", "sat")) or name not in _OF_INTEGERS.keys() | _OF_BITS.keys():
        raise NotImplementedError(instruction.text)
    if name in _OF_INTEGERS:
        return _OF_INTEGERS[name](instruction, get)
    return _OF_BITS[name](*map(get, range(1, count)))


def _flushed(x, instruction):
    if "ftz" not in instruction.qualifiers:
        return x
    return np.where(abs(x) < ml_dtypes.finfo(x.dtype).tiny, x * x.dtype.type(0), x)


def _widened(x, instruction):
    return _flushed(x, instruction).astype(np.longdouble if x.itemsize == 8 else np.float64)


def _rounded(exact, dtype, instruction):
    x = exact.astype(dtype)
    if mode := instruction.which(("rm", "rp", "rz")):
        is_past = {"rm": x > exact, "rp": x < exact, "rz": abs(x) > abs(exact)}[mode]
        towards = dtype.type({"rm": -np.inf, "rp": np.inf, "rz": 0}[mode])
        x = np.where(is_past, np.nextafter(x, towards), x)
    if "sat" in instruction.qualifiers:
        x = np.nan_to_num(x).clip(0, 1)
    return _flushed(x, instruction)


def _convert(instruction, get):
    to, of = instruction.qualifiers[-2:]
    x, dtype = get(1), TYPES[to].base
    if to == "tf32":  # to nearest, with ties away from zero
        assert "rna" in instruction.qualifiers
        return np.where(np.isnan(x), 0x7FFFE000, (x.view("u4") + 0x1000) & 0xFFFFE000)
    if to.endswith("x2"):  # the first operand goes to the upper half
        x = np.stack(np.broadcast_arrays(get(2), x), -1)
    if "f" not in to + of:
        limits = np.iinfo(dtype)
        is_saturated = "sat" in instruction.qualifiers
        return (x.astype(object).clip(limits.min, limits.max) if is_saturated else x).astype(dtype)
    wide = _widened(x, instruction) if "f" in of else x.astype(np.longdouble)
    wide = _TO_INTEGRAL.get(instruction.which(_TO_INTEGRAL), np.positive)(wide)
    if "f" in to:
        return _rounded(wide, dtype, instruction)
    limits = np.iinfo(dtype)
    clamped = np.nan_to_num(wide).astype(np.longdouble).clip(limits.min, limits.max).astype(dtype)
    for_nan = 1 << limits.bits - 1 if 8 in (x.itemsize, dtype.itemsize) else 0
    return np.where(np.isnan(wide), np.array(for_nan, f"u{dtype.itemsize}").view(dtype), clamped)


def _compare(instruction, get):
    a, b, test = get(1), get(2), instruction.qualifiers[0]
    if "f" in instruction.type:
        a, b = _widened(a, instruction), _widened(b, instruction)
        is_unordered = np.isnan(a) | np.isnan(b)
        if test in ("nan", "num"):
            holds = is_unordered == (test == "nan")
        else:
            holds = np.where(is_unordered, test.endswith("u"), _COMPARISONS[test[:2]](a, b))
    else:
        holds = _COMPARISONS[test](a, b)
    joining = instruction.which(("and", "or", "xor"))
    return _OF_BITS[joining](holds, get(3, "pred")) if joining else holds


def _test(instruction, get):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    return tests[instruction.qualifiers[0]](get(1))


def _multiply(instruction, get):
    a, b, kind = get(1), get(2), instruction.type
    bits, double = 8 * a.itemsize, f"{kind[0]}{16 * a.itemsize}"
    if "lo" in instruction.qualifiers:
        product = a * b
    else:
        product = a.astype(TYPES.get(double, object)) * b.astype(TYPES.get(double, object))
        if "wide" in instruction.qualifiers:
            kind = double
        else:
            product = (product >> bits).astype(a.dtype)
    return product + get(3, kind) if instruction.name == "mad" else product


def _divide(instruction, get):
    """The quotient is rounded towards zero. Dividing by zero gives rubbish, and no trap."""
    a, b = get(1), get(2)
    safe = np.where(b == 0, 1, b)
    rest = np.fmod(a, safe)
    return np.where(b == 0, ~b, rest if instruction.name == "rem" else (a - rest) // safe)


def _shift(instruction, get):
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    a = get(1)
    amount = np.minimum(get(2, "u32"), 8 * a.itemsize).astype(a.dtype)
    return a << amount if instruction.name == "shl" else a >> amount


def _funnel(instruction, get):
    both, amount = get(2).astype("u8") << 32 | get(1), get(3)
    amount = amount & 31 if "wrap" in instruction.qualifiers else np.minimum(amount, 32)
    return (both << amount >> 32 if "l" in instruction.qualifiers else both >> amount).astype("u4")


def _extract(instruction, get):
    a = get(1)
    start, length = ((get(n, "u32") & 255).astype(a.dtype) for n in (2, 3))
    bits = 8 * a.itemsize
    length = np.minimum(length, bits - start)
    return np.where(length == 0, 0, a << bits - start - length >> bits - length)


def _insert(instruction, get):
    field = get(1)
    start, length = ((get(n, "u32") & 255).astype(field.dtype) for n in (3, 4))
    mask = (1 << length) - 1 << start
    return get(2) & ~mask | field << start & mask


def _permute(instruction, get):
    assert instruction.qualifiers == ("b32",), "only the generic form"
    both, result = get(2).astype("u8") << 32 | get(1), 0
    for n in range(4):
        selector = get(3) >> 4 * n & 15
        byte = both >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * n
    return result.astype("u4")


def _look_up(instruction, get):
    a, b, c, result = get(1), get(2), get(3), np.zeros(1, "u4")
    for row in (row for row in range(8) if instruction.operands[4] >> row & 1):
        result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _dot(instruction, get):
    count, (of_a, of_b) = int(instruction.name[2]), instruction.qualifiers[-2:]
    a, b = (
        np.ascontiguousarray(get(n)).view(TYPES[f"{kind[0]}{32 // parts}"]).reshape(-1, parts)
        for n, kind, parts in ((1, of_a, count), (2, of_b, 4))
    )
    b = b[:, 2:] if "hi" in instruction.qualifiers else b[:, :count]
    return ((a.astype("i8") * b).sum(-1) + get(3)).astype("u4")


def _leading_zeros(instruction, get):
    a = get(1)
    return np.array([8 * a.itemsize - int(x).bit_length() for x in a], "u4")


_OF_ANY = {
    "cvt": _convert,
    "setp": _compare,
    "testp": _test,
    "selp": lambda instruction, get: np.where(get(3, "pred"), get(1), get(2)),
}
_OF_INTEGERS = {
    **dict.fromkeys(("mul", "mad"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("dp2a", "dp4a"), _dot),
    "shf": _funnel,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "lop3": _look_up,
    "clz": _leading_zeros,
}
