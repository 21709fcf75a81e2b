import pytest

import onnxc

from support import compiling
from support.models import floats, parse
from support.single_node import check, run

WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [3, 2], "dilations": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 1, 0]},
    {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("include", [0, 1])
def test_average(window, include):
    check("AveragePool", floats(2, 2, 7, 8), count_include_pad=include, **window)


@pytest.mark.parametrize("window", WINDOWS)
def test_max_and_norm(window):
    check("MaxPool", floats(2, 2, 7, 8), outputs=2, **window)
    check("LpPool", floats(2, 2, 7, 8), p=3, **window)


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "LpPool"])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [1280, 1280], strides = [1280, 1280], ceil_mode = 1",
        "kernel_shape = [17, 16], strides = [1, 2], pads = [8, 15, 8, 15]",
        "kernel_shape = [16, 3], dilations = [2, 1], pads = [15, 1, 15, 1]",
    ],
    ids=["whole", "padded", "dilated"],
)
def test_a_long_window_visits_only_the_image(op, window):
    model = parse(f"(float[1, 2, h, w] x) => (y) {{ y = {op}<{window}>(x) }}", opset=19)
    assert "extents=[min(" in "".join(compiling.steps(model))
    compiling.check(model, *({"x": floats(1, 2, *sides)} for sides in [(7, 6), (41, 19)]))


def test_a_dilated_window_may_hold_only_padding():
    window = "kernel_shape = [2, 2], dilations = [3, 1], pads = [1, 0, 1, 0]"
    model = parse(f"(float[1, 2, h, w] x) => (y) {{ y = MaxPool<{window}>(x) }}")
    compiling.check(model, *({"x": floats(1, 2, height, 9)} for height in (2, 5)))


@pytest.mark.parametrize("op", ["GlobalMaxPool", "GlobalLpPool", "GlobalAveragePool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (0, 3, 2, 2)])
def test_global(op, shape):
    check(op, floats(*shape), opset=13)


def test_unpooling():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    values, indices = run("MaxPool", floats(2, 2, 4, 6), outputs=2, **window)
    check("MaxUnpool", values, indices, **window)
    with pytest.raises(onnxc.InputError, match="out of range"):
        run("MaxUnpool", values, indices + 1000, **window)
