"""Tiles overhang the output, and must not take in what lies beyond the last window."""

import numpy as np
import pytest

import onnxc

from support.compiling import check, steps
from support.models import floats, open_reference, parse
from support.networks import weights


def check_winograd(model, x):
    assert "6, 6, 64] = contract" in "".join(steps(model))
    check(model, {"x": x})


@pytest.mark.parametrize("size", ["40, 40", "h, w"])
def test_what_a_slice_drops_has_no_effect(size):
    model = parse(
        f"""(float[1, {size}, 64] x) => (float[] y) {{
            kept = Slice(x, starts, ends, axes)
            image = Transpose<perm=[0, 3, 1, 2]>(kept)
            y = Conv(image, k)
        }}""",
        starts=[0, 0],
        ends=[-1, -1],
        axes=[1, 2],
        k=weights(64, 64, 3, 3),
    )
    x = floats(1, 40, 40, 64)
    x[:, -1], x[:, :, -1] = np.nan, 1e9
    check_winograd(model, x)


def test_one_image_has_no_effect_on_the_one_before():
    model = parse(
        """(float[1922, 64] x) => (float[] y) {
            pixels = Reshape(x, shape)
            images = Transpose<perm=[0, 3, 1, 2]>(pixels)
            y = Conv(images, k)
        }""",
        shape=[2, 31, 31, 64],
        k=weights(64, 64, 3, 3),
    )
    x = floats(1922, 64)
    x[961:] = np.nan
    check_winograd(model, x)


def test_dilated_tiles_interleave():
    text = """(float[n, 64, h, w] x) => (y) {
        y = Conv<dilations=[2, 3], pads=[2, 1, 0, 3]>(x, k) }"""
    model = parse(text, k=weights(64, 64, 3, 3))
    assert "6, 6, 64] = contract" in "".join(steps(model))
    spoiled = floats(1, 64, 19, 26)
    spoiled[0, 7, 18, 25] = np.nan
    images = floats(1, 64, 3, 3), floats(2, 64, 18, 26), floats(1, 64, 21, 15), spoiled
    check(model, *({"x": x} for x in images))


@pytest.mark.parametrize(
    "view",
    [
        "image = Resize(x, , twice) y = Conv<pads=[1, 1, 1, 1]>(image, k)",
        'image = Pad<mode="reflect">(x, pads) y = Conv(image, k)',
        """big = Resize(x, , twice) image = Pad<mode="edge">(big, pads)
           y = Conv<dilations=[2, 1]>(image, k)""",
    ],
    ids=["enlarged", "mirrored", "both"],
)
def test_the_image_may_be_a_view(view):
    model = parse(
        f"(float[n, 64, 27, 29] given) => (y) {{ x = Conv(given, mix) {view} }}",
        mix=weights(64, 64, 1, 1),
        k=weights(64, 64, 3, 3),
        twice=np.float32([1, 1, 2, 2]),
        pads=[0, 0, 1, 2, 0, 0, 2, 1],
    )
    assert "6, 6, 64] = contract" in "".join(steps(model))
    spoiled = floats(1, 64, 27, 29)
    spoiled[0, 3, 26, 1] = np.nan
    check(model, {"given": floats(2, 64, 27, 29)}, {"given": spoiled})


def test_float16():
    text = "(float16[1, 64, 40, 40] x) => (y) { z = Relu(x) y = Conv<pads=[1, 1, 1, 1]>(z, k) }"
    model = parse(text, k=weights(64, 64, 3, 3).astype(np.float16))
    assert "6, 6, 64] = contract" in "".join(steps(model))
    check(model, {"x": floats(1, 64, 40, 40).astype(np.float16)}, tolerance=1e-3)


@pytest.fixture(scope="module")
def convolution():
    text = """(float[n, 64, h, w] x) => (y) {
        sums = Conv<pads=[1, 1, 1, 1]>(x, k)
        y = Neg(sums)
    }"""
    model = parse(text, k=weights(64, 64, 3, 3))
    assert "6, 6, 64] = contract" in "".join(steps(model))
    return onnxc.compile(model), open_reference(model)


@pytest.mark.parametrize("outlier", [np.nan, -np.inf, 3e3, -1e12])
@pytest.mark.parametrize("place", [(0, 5, 9, 9), (1, 63, 21, 0), (1, 0, 0, 18)])
def test_an_outlier_stays_in_its_windows(convolution, outlier, place):
    ours, theirs = convolution
    x = floats(2, 64, 22, 19)
    x[place] = outlier
    np.testing.assert_allclose(ours(x), theirs({"x": x})[0], rtol=1e-3, atol=3e-5)


@pytest.mark.parametrize(("left", "right"), [(1e8, 1), (1, 0), (3e36, 3e36)])
def test_regions_of_any_magnitude_keep_to_themselves(convolution, left, right):
    ours, theirs = convolution
    x = floats(1, 64, 20, 20) * np.where(np.arange(20) < 10, left, right).astype(np.float32)
    [expected], beyond = theirs({"x": x}), np.s_[..., 11:]
    np.testing.assert_allclose(ours(x)[beyond], expected[beyond], rtol=0, atol=3e-5 * right)


def test_a_channel_in_large_units_hides_no_outlier():
    k, x = weights(64, 64, 3, 3), floats(1, 64, 40, 40)
    k[:, 0] *= 1e-6
    x[:, 0] *= 1e6
    x[0, 1, 9, 9] = 3e7
    model = parse("(float[1, 64, 40, 40] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, k) }", k=k)
    [expected] = open_reference(model)({"x": x})
    np.testing.assert_allclose(onnxc.compile(model)(x), expected, rtol=1e-3, atol=3e-5)
