"""Wide depthwise windows, whose tiles load each pixel once for several taps."""

import re

import numpy as np
import pytest

import onnxc

from support.compiling import check
from support.models import floats, parse, reference
from support.networks import weights

WINDOWS = {
    "padded": (80, (7, 7), "pads=[3, 3, 3, 3]"),
    "unpadded": (64, (5, 5), "pads=[0, 0, 0, 0]"),
    "lopsided, with a masked vector": (37, (3, 4), "pads=[0, 5, 2, 0], strides=[2, 1]"),
    "strided as it is dilated": (32, (5, 5), "pads=[4, 4, 4, 4], strides=[2, 2], dilations=[2, 2]"),
    "a line with taps left over": (64, (31,), "pads=[15, 15]"),
    "summed in halves": (16, (35, 35), "pads=[17, 17, 17, 17]"),
}


def depthwise(channels, window, attributes):
    sizes = ", ".join("hw"[: len(window)])
    return parse(
        f"""(float[n, {channels}, {sizes}] x) => (float[] y) {{
            y = Conv<group={channels}, {attributes}>(x, k, b)
        }}""",
        k=weights(channels, 1, *window),
        b=floats(channels),
    )


@pytest.mark.parametrize("name", WINDOWS)
def test_lines_of_any_length(name):
    channels, window, _ = WINDOWS[name]
    images = (1, 5, 5), (2, 9, 13), (1, 6, 24), (3, 7, 41)
    feeds = ({"x": floats(n, channels, *sizes[-len(window) :])} for n, *sizes in images)
    check(depthwise(*WINDOWS[name]), *feeds, threads=2)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_wide_window_slides_where_registers_are_many(name, tmp_path):
    onnxc.compile(depthwise(*WINDOWS[name]), arch="x86-64-v4", dump_dir=tmp_path)
    assert any(re.search(r"_by\d+", path.read_text("utf-8")) for path in tmp_path.glob("*.py"))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    model, x = depthwise(*WINDOWS["padded"]), floats(1, 80, 12, 29)
    x[0, 3, 5, 28] = x[0, 70, 6, 0] = x[0, 40, 0, 14] = np.nan
    [expected] = reference(model, {"x": x})
    np.testing.assert_array_equal(np.isnan(onnxc.compile(model)(x)), np.isnan(expected))
