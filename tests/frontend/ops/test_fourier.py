import numpy as np
import pytest

import onnxc

from support.compiling import steps
from support.gpus import TARGET, needs_cuda
from support.models import assert_same, floats, parse
from support.single_node import check, fixed, run


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype("float32")


@pytest.mark.parametrize("length", [7, 210, 67], ids=["direct", "composite", "prime"])
def test_each_algorithm(length):
    x = floats(2, length, 2)
    z = x[..., 0] + 1j * x[..., 1]
    check("DFT", x, expected=[as_parts(np.fft.fft(z))])
    check("DFT", x, inverse=1, expected=[as_parts(np.fft.ifft(z))])
    check("DFT", x[..., :1], onesided=1, expected=[as_parts(np.fft.rfft(z.real))])


def spectra(signals, target="cpu", **lengths):
    """Compile one model that transforms each signal, and compare it with NumPy in float64."""
    inputs = ", ".join(
        f"float[{lengths[name]}, {x.shape[-1]}] {name}" for name, x in signals.items()
    )
    nodes = (f"{name}_y = DFT<onesided = {2 - x.shape[-1]}>({name})" for name, x in signals.items())
    text = f"({inputs}) => ({', '.join(f'{name}_y' for name in signals)}) {{ {' '.join(nodes)} }}"
    model = onnxc.compile(parse(text), target)

    def compare(**others):
        feed = signals | others
        wide = (x.astype(np.float64) for x in feed.values())
        expected = [
            np.fft.fft(x.view(complex)[..., 0]) if x.shape[-1] == 2 else np.fft.rfft(x[..., 0])
            for x in wide
        ]
        assert_same(model.run(None, feed), list(map(as_parts, expected)), 1e-6)

    return compare


def test_compiled_transforms_of_long_signals():
    signals = {"smooth": floats(1, 48000, 2), "prime": floats(2, 10007, 1)}
    spectra(signals, smooth="1, 48000", prime="2, 10007")()


def test_a_compiled_transform_of_any_length():
    compare = spectra({"x": floats(2, 8, 1)}, x="n, length")
    for length in 1, 7, 63, 64, 65, 128, 400, 512, 65537:
        compare(x=floats(2, length, 1))


@needs_cuda
def test_transforms_on_a_device():
    signals = {"short": floats(3, 96, 1), "long": floats(1, 8192, 2)}
    spectra(signals, TARGET, short="n, 96", long="1, 8192")()


def test_a_power_spectrum_is_one_kernel_whose_frames_stay_apart():
    model = parse(
        """(float[n, samples] x) => (power) {
            spectrum = STFT(x, step, window)
            power = ReduceSumSquare<axes = [-1], keepdims = 0>(spectrum)
        }""",
        step=160,
        window=(window := np.hanning(400).astype(np.float32)),
    )
    [kernel] = steps(model)
    assert "fused rows" in kernel
    x = floats(2, 2000)
    x[0, 0], x[1, 0] = np.nan, 1e30
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), 400, -1)[:, ::160]
    expected = (abs(np.fft.rfft(frames * window)) ** 2).astype(np.float32)
    assert_same(onnxc.compile(model).run(None, {"x": x}), [expected], 1e-6)


@pytest.mark.parametrize(("length", "given"), [(4, fixed), (5, np.array), (11, fixed)])
def test_cutting_and_padding(length, given):
    x = floats(1, 6, 3, 2)
    z = x[..., 0] + 1j * x[..., 1]
    check("DFT", x, given(length), opset=17, expected=[as_parts(np.fft.fft(z, length, 1))])
    real = np.fft.irfft(z, length, 1)[..., None]
    check("DFT", x, given(length), fixed(1), inverse=1, onesided=1, expected=[real])


def test_short_time_transform():
    check("STFT", floats(2, 40, 1), np.array(3), floats(12))
    check("STFT", floats(1, 40, 1), fixed(5), None, fixed(8), onesided=0)
    with pytest.raises(onnxc.InputError, match="frame_step is not positive"):
        run("STFT", floats(2, 40, 1), np.array(0), floats(12))


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op):
    check(op, np.array(9), periodic=0, output_datatype=11)


@pytest.mark.parametrize(("bands", "length", "lower"), [(80, 400, 0), (20, 512, 125)])
def test_mel_filters(bands, length, lower):
    sizes = map(np.array, (bands, length, 16000))
    check("MelWeightMatrix", *sizes, np.float32(lower), np.float32(7600))
