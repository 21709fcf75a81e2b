import pytest

from compiling import ARCHS, check, steps
from support import floats, parse


def lone(weights, attributes="strides=[1, 1]", size="32, 32"):
    text = f"""(float[n, {weights[1]}, {size}] x) => (y) {{
        c = Conv<{attributes}>(x, w) y = Relu(c) }}"""
    return parse(text, w=floats(*weights))


def grouped(width, size="32, 32"):
    text = f"""(float[n, 8, {size}] x) => (y) {{
        a = Conv(x, w0) b = Relu(a)
        c = Conv<group=3, pads=[1, 1, 1, 1]>(b, w1) d = Relu(c)
        y = Conv(d, w2)
    }}"""
    shapes = (3 * width, 8, 1, 1), (3 * width, width, 3, 3), (5, 3 * width, 1, 1)
    return parse(text, **{f"w{n}": floats(*shape) / 4 for n, shape in enumerate(shapes)})


POINTWISE = ((20, 24, 1, 1),)
STEM = (32, 3, 3, 3), "strides=[2, 2], pads=[1, 1, 1, 1]"


@pytest.mark.parametrize("kind", [POINTWISE, STEM])
def test_a_lone_convolution_is_not_converted_there_and_back(kind):
    assert len(steps(lone(*kind))) == 1


def test_deep_windows_and_short_lines_still_put_the_channels_last():
    assert len(steps(lone((20, 24, 5, 5)))) > 1
    assert len(steps(lone(*POINTWISE, size="7, 7"))) > 1


@pytest.mark.parametrize(
    ("width", "arch", "keeps_planes"),
    [(4, "x86-64-v4", True), (16, "x86-64-v4", False), (4, "x86-64-v3", False)],
)
def test_narrow_groups_keep_their_planes_where_masks_are_free(width, arch, keeps_planes):
    text = "".join(steps(grouped(width), arch=arch, disable=["use-winograd"]))
    assert (f"f32[n0, 3, {width}, 32, 32] = contract" in text) == keeps_planes


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("model", "channels"),
    [(lone(*POINTWISE, size="h, w"), 24), (lone(*STEM, size="h, w"), 3), (grouped(4, "h, w"), 8)],
    ids=["pointwise", "stem", "grouped"],
)
def test_planes_of_any_size(model, channels, arch):
    sizes = (1, 1, 1), (2, 3, 17), (1, 5, 130)
    check(model, *({"x": floats(n, channels, h, w)} for n, h, w in sizes), arch=arch, threads=2)
