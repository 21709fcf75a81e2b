import numpy as np
import pytest

import onnxc

from support.models import floats
from support.single_node import check, fixed, run


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3])
@pytest.mark.parametrize("kernel", [1, 3, 4])
def test_transposed_phases(stride, dilation, kernel):
    check(
        "ConvTranspose",
        floats(1, 2, 5),
        fixed(floats(2, 3, kernel)),
        strides=[stride],
        dilations=[dilation],
        pads=[kernel // 2, 1],
        output_padding=[stride - 1],
    )


@pytest.mark.parametrize(
    "options",
    [
        {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 2]},
        {"group": 4, "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 1], "auto_pad": "SAME_UPPER"},
        {"group": 2, "strides": [3, 3], "pads": [1, 0, 4, 2]},
        {"strides": [2, 2], "auto_pad": "VALID"},
        {"strides": [2, 2], "output_shape": [6, 9]},
    ],
)
def test_transposed_attributes(options):
    bias = floats(3 * options.get("group", 1))
    check("ConvTranspose", floats(2, 4, 3, 4), floats(4, 3, 3, 3), bias, **options)


def test_transposed_in_three_dimensions_and_on_an_empty_batch():
    weights = fixed(floats(2, 2, 2, 2, 3))
    check("ConvTranspose", floats(1, 2, 2, 3, 2), weights, strides=[2, 1, 2])
    check("ConvTranspose", floats(0, 2, 1, 1, 1), weights, expected=[floats(0, 2, 2, 2, 3)])


def test_same_padding_multiplies_the_size_even_if_the_kernel_is_short():
    x, one = np.array([[[1, 2]]], "f"), np.ones((1, 1, 1), "f")
    expected = [np.array([[[1, 0, 2, 0]]], "f")]
    check("ConvTranspose", x, fixed(one), strides=[2], auto_pad="SAME_UPPER", expected=expected)


def test_infinity_only_spreads_as_far_as_the_kernel():
    x = np.array([[[np.inf, 1, 2]]], "f")
    check("ConvTranspose", x, fixed(np.ones((1, 1, 3), "f")), strides=[2])


@pytest.mark.parametrize("given", [fixed, np.asarray], ids=["constant", "input"])
@pytest.mark.parametrize("weight", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [(3, {}), (4, {"strides": [2, 2]}), (2, {"strides": [2, 2], "output_padding": [1, 1]})],
)
def test_a_transposed_weight_only_reaches_where_an_input_meets_it(kernel, options, weight, given):
    weights = floats(2, 3, kernel, kernel)
    weights[1, 2, 0, 0] = weights[0, 1, -1, -1] = weight
    check("ConvTranspose", floats(1, 2, 3, 4), given(weights), **options)


def test_columns_to_image():
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check("Col2Im", floats(2, 12, 9), fixed([5, 6]), fixed([2, 3]), **options)
    with pytest.raises(onnxc.ModelError, match="number of blocks"):
        run("Col2Im", floats(2, 12, 8), fixed([5, 6]), fixed([2, 3]), **options)
