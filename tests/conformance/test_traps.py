"""Small models that optimizers get wrong.

Beside each NAME.onnxtxt, NAME.npz holds inputs as in<run>/<name> and the right outputs as
out<run>/<index>. One import must serve every run.
"""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from conformance.node_tests import ENGINES

CASES = sorted(Path(__file__).with_name("traps").glob("*.onnxtxt"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_trap(case, engine):
    check_trap(case, ENGINES[engine](onnx.parser.parse_model(case.read_text(encoding="utf-8"))))


def check_trap(case, run):
    with np.load(case.with_suffix(".npz")) as file:
        data = dict(file)

    def arrays(prefix):
        return {key.removeprefix(prefix): x for key, x in data.items() if key.startswith(prefix)}

    for number in sorted({key.split("/")[0][3:] for key in data if key.startswith("out")}):
        inputs, expected = arrays(f"in{number}/"), arrays(f"out{number}/")
        feed = {name: x.copy() for name, x in inputs.items()}
        outputs = run(feed)
        assert len(outputs) == len(expected)
        for index, wanted in expected.items():
            actual = outputs[int(index)]
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, wanted, strict=True)
        for name, original in inputs.items():
            np.testing.assert_array_equal(feed[name], original, f"input {name!r} was changed")
