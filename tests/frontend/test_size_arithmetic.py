"""Integers computed from sizes: they wrap, fail on a zero divisor, and compile quickly."""

import numpy as np
import pytest

import onnxc
from onnxc.frontend.importer import import_model
from onnxc.ir.primitives import Bind

from support.models import assert_same, evaluate, floats, parse, reference

TARGETS = ["cpu", "cuda-emulator"]
NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "all": [-1], "first": [0]}


def binds(model):
    return sum(isinstance(node.op, Bind) for node in import_model(model).graph.walk())


@pytest.mark.parametrize("target", TARGETS)
def test_arithmetic_wraps_for_every_reader(target):
    model = parse(
        """(float[n] x) => (square, is_negative, filled, cut, small, hashed, narrow) {
            shape = Shape(x)  size = Cast<to = 6>(shape)
            square = Mul(size, size)  is_negative = Less(square, zero32)
            rest = Mod(square, seven)  count = Cast<to = 7>(rest)  filled = ConstantOfShape(count)
            end = Add(size, nearly)  cut = Slice(x, zero32, end)
            small = Cast<to = 5>(shape)
            n = Size(x)  places = Range(zero, n, one)
            spread = Mul(places, golden)  hashed = Div(spread, prime)
            wide = Mul(places, prime)  cast = Cast<to = 6>(wide)  narrow = Cast<to = 7>(cast)
        }""",
        zero32=np.int32([0]),
        seven=np.int32([7]),
        nearly=np.int32([2**31 - 100]),
        golden=np.int64(0x1E3779B97F4A7C15),
        prime=np.int64(1000003),
        **NUMBERS,
    )
    compiled = onnxc.compile(model, target)
    for feed in {"x": floats(5)}, {"x": floats(50021)}:
        assert_same(compiled.run(None, feed), reference(model, feed))
        assert_same(evaluate(model, feed), reference(model, feed))


@pytest.mark.parametrize("code", [6, 7])
def test_ordinary_arithmetic_stays_symbolic(code):
    dtype = {6: np.int32, 7: np.int64}[code]
    model = parse(
        f"""(float[b, h, w, 8] x) => (y) {{
            shape = Shape(x)  sizes = Cast<to = {code}>(shape)  b, h, w, c = Split(sizes)
            rest = Mod(h, two)  even = Add(h, rest)  twice = Mul(even, two)  half = Div(twice, two)
            back = Sub(half, rest)  rows = Mul(b, back)  pixels = Mul(rows, w)  all = Mul(pixels, c)
            each = Div(all, b)  pair = Concat<axis = 0>(b, each)  target = Cast<to = 7>(pair)
            y = Reshape(x, target)
        }}""",
        two=dtype([2]),
    )
    assert binds(model) == 0
    assert_same(evaluate(model, {"x": floats(2, 3, 5, 8)}), [floats(2, 3, 5, 8).reshape(2, -1)])


@pytest.mark.parametrize("target", TARGETS)
def test_only_a_division_that_happens_fails(target):
    model = parse(
        """(int32[n] a, int32[n] b, uint8[m] c, uint8[1] d, bool go, int64[k] e)
                => (p, q, r, s, t) {
            quotient = Div(a, b)  p = Pad(quotient, pads)
            [floored] q = Mod(c, d)
            r = If(go) <then_branch = t () => (u) { [truncated] u = Mod<fmod = 1>(e, e) },
                        else_branch = f () => (v) { v = Neg(e) }>
            n = Size(a)  k = Size(e)  [sizes] s = Div(n, k)
            after = Add(n, one)  places = Range(one, after, one)  shares = Div(n, places)
            t = Pad(shares, pads)
        }""",
        pads=[3, 2],
        **NUMBERS,
    )
    compiled = onnxc.compile(model, target)
    good = {"a": np.arange(19, dtype=np.int32), "b": np.full(19, -3, np.int32)}
    good |= {"c": np.uint8([7]), "d": np.uint8([4]), "go": np.array(False), "e": np.array([0, 2])}
    faults = {
        "makes 'quotient'": {"b": np.int32([1] * 18 + [0])},
        "'floored'": {"d": np.uint8([0])},
        "'truncated'": {"go": np.array(True)},
        "'sizes'": {"e": np.int64([])},
    }
    for run in lambda feed: compiled.run(None, feed), lambda feed: evaluate(model, feed):
        assert_same(run(good), reference(model, good))
        assert run(good | {"c": np.uint8([]), "d": np.uint8([0])})[1].size == 0
        for node, change in faults.items():
            with pytest.raises(onnxc.InputError, match=f"{node}: .*divided by zero"):
                run(good | change)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("y = Div(one, zero)", "divided by zero"),
        ("n = Size(x)  nothing = Sub(n, n)  y = Mod(n, nothing)", "divided by zero"),
        ("shape = Shape(x)  y = Gather(shape, one)", "Gather"),
        ("longer = Pad(x, pads)  pair = Concat<axis = 0>(x, x)  s = Shape(longer)"
         "  longest = Pad(longer, pads)  y = Reshape(longest, s)", "element count"),
        ("pair = Concat<axis = 0>(x, x)  y = Reshape(pair, three)", "element count"),
    ],
)  # fmt: skip
def test_what_no_call_could_run_is_refused(nodes, complaint):
    model = parse(f"(float[n] x) => (y) {{ {nodes} }}", pads=[1, 0], three=[3], **NUMBERS)
    with pytest.raises(onnxc.ModelError, match=complaint):
        import_model(model)


def chain(first, step, count, last):
    links = (step.replace("@", f"t{n}").replace("#", f"t{n + 1}") for n in range(count))
    return f"{first} {' '.join(links)} {last.replace('@', f't{count}')}"


FILL = "bounded = Mod(@, seven)  y = ConstantOfShape(bounded)"
GROWING = {
    "squares": chain("t0 = Shape(x)", "# = Mul(@, @)", 30, FILL),
    "squares of bits": chain("s = Shape(x)  t0 = Mod(s, two)", "# = Mul(@, @)", 30, FILL),
    "powers of a sum": chain(
        "s = Shape(x)  a = Mod(s, two)  b = Mod(s, three)  t0 = Sub(a, b)",
        "@a = Add(@, a)  # = Mul(@a, @)", 20, FILL,
    ),
    "divisions": chain("t0 = Shape(x)", "@a = Mul(@, three)  @b = Mod(@a, seven)  @c = Add(@, @b)"
                       "  # = Div(@c, two)", 60, FILL),
    "extremes": chain("s = Shape(x)  t0 = Shape(z)", "@a = Sub(s, @)  @b = Max(@a, @, two)"
                      "  @c = Add(@b, @)  # = Min(@c, s, seven)", 40, FILL),
    "slices": chain("t0 = Concat<axis = 0>(x, z)  s = Shape(z)", "@a = Slice(@, all, s)"
                    "  @b = Slice(@, first, all)  # = Concat<axis = 0>(@b, @a)", 20, "y = Neg(@)"),
    "tiles": chain("t0 = Slice(x, first, all, first, seven)", "@a = Shape(@)  # = Tile(@, @a)", 20,
                   "y = Neg(@)"),
}  # fmt: skip


@pytest.mark.parametrize("nodes", GROWING.values(), ids=GROWING)
def test_arithmetic_that_grows_is_left_to_the_call(nodes):
    text = f"(float[n] x, float[m] z) => (y) {{ {nodes} }}"
    model = parse(text, two=[2], three=[3], seven=[7], **NUMBERS)
    feed = {"x": floats(5), "z": floats(3)}
    assert_same(onnxc.compile(model).run(None, feed), reference(model, feed))


def test_many_padded_axes():
    model = parse(
        "(float[?,?,?,?,?,?,?,?,?,?,?,?] x) => (y) { z = Pad(x, pads)  y = Reshape(z, all) }",
        pads=[1] * 12 + [0] * 12,
        **NUMBERS,
    )
    feed = {"x": floats(2, *[1] * 10, 3)}
    assert_same(evaluate(model, feed), reference(model, feed))


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Range(one, huge, one)  size = ReduceMin(r)",
        """size = Loop(huge, "", all) <body = b (int64 i, bool c, a) => (bool d, e) {
            d = Identity(c)  e = Abs(a) }>""",
    ],
)
def test_a_size_that_takes_long_to_compute_is_left_to_the_call(nodes):
    text = f"(float[1] x) => (y) {{ {nodes}  y = Expand(x, size) }}"
    assert binds(parse(text, huge=np.int64(2_000_000_000), **NUMBERS)) == 1


@pytest.mark.parametrize(
    ("nodes", "length"),
    [("t = Relu(x)", 6), ("t = MaxPool<kernel_shape = [2], strides = [2]>(x)", 13)],
)
def test_a_size_that_the_weights_decide_is_a_constant(nodes, length):
    text = f"(float[n, 4, s] x) => (t, y) {{ {nodes}  flat = Flatten(t)  y = MatMul(flat, w) }}"
    model = parse(text, w=floats(24, 3))
    imported = import_model(model)
    assert imported.outputs[0].shape[1:] == (4, 6)
    feed = {"x": floats(2, 4, length)}
    assert_same(imported.evaluate(feed), reference(model, feed))
    with pytest.raises(onnxc.InputError, match="MatMul"):
        imported.evaluate({"x": floats(2, 4, length + 1)})
