import pytest

from support.compiling import ARCHS, check, steps
from support.models import floats, parse


def lone(weights, attributes="strides=[1, 1]", size="32, 128", ending="Relu"):
    text = f"""(float[n, {weights[1]}, {size}] x) => (y) {{
        c = Conv<{attributes}>(x, w) y = {ending}(c) }}"""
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


@pytest.mark.parametrize(
    "model",
    [
        lone((256, 16, 3, 3), "pads=[1, 1, 1, 1]"),
        lone((512, 512, 1, 1)),
        lone(*POINTWISE, size="7, 7"),
        lone(*STEM, size="34, 34"),
        lone(*POINTWISE, size="h, w"),
        lone(*POINTWISE, ending="Transpose<perm=[0, 2, 3, 1]>"),
    ],
    ids=[
        "deep windows",
        "large weights",
        "short lines",
        "narrow windows",
        "unknown lines",
        "channels returned last",
    ],
)
def test_other_lone_convolutions_put_their_channels_last(model):
    assert "%x[i0, i3, " in steps(model)[0]


@pytest.mark.parametrize(
    ("width", "arch", "keeps_planes"),
    [(4, "x86-64-v4", True), (16, "x86-64-v4", False), (4, "x86-64-v3", False)],
)
def test_narrow_groups_keep_their_planes_where_masks_are_free(width, arch, keeps_planes):
    text = "".join(steps(grouped(width), arch=arch, disable=["use-winograd"]))
    assert (f"f32[n0, 3, {width}, 32, 32] = contract" in text) == keeps_planes


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kind", [POINTWISE, STEM])
def test_lone_convolutions_whose_lines_fill_no_panel(kind, arch):
    feeds = ({"x": floats(n, kind[0][1], h, 133)} for n, h in [(1, 1), (2, 5)])
    check(lone(*kind, size="h, 133"), *feeds, arch=arch, threads=2)


def test_a_lone_convolution_over_audio_writes_its_planes_directly():
    text = "(float[n, 1, 2005] x) => (y) { c = Conv<strides=[5]>(x, w) y = Relu(c) }"
    model = parse(text, w=floats(70, 1, 10))
    assert len(steps(model)) == 1
    check(model, {"x": floats(2, 1, 2005)}, threads=2)


def test_an_upsampled_image_keeps_its_channels_last():
    text = """(float[n, 16, 8, 8] x) => (y) {
        a = ConvTranspose<strides=[2, 2]>(x, up) b = Relu(a) y = Conv(b, w) }"""
    printed = "".join(steps(parse(text, up=floats(16, 32, 2, 2), w=floats(24, 32, 1, 1))))
    assert "f32[n0, 32, 16, 16]" not in printed


def test_narrow_groups_of_any_size():
    sizes = (1, 1, 1), (2, 3, 17), (1, 5, 130)
    check(grouped(4, "h, w"), *({"x": floats(n, 8, h, w)} for n, h, w in sizes), threads=2)
