import pytest
from onnx.reference import ReferenceEvaluator

from support.models import assert_same, reference
from sweep import CASES, TRANSFORMS


@pytest.mark.benchmark(max_time=0.3, warmup=True, warmup_iterations=3)
@pytest.mark.parametrize("name", CASES)
def test_kernel(name, race):
    model, feed = CASES[name]()
    if name.startswith(TRANSFORMS):
        expected = ReferenceEvaluator(model).run(None, feed)
    else:
        expected = reference(model, feed)
    assert_same(race(name, model.SerializeToString(), feed), expected)
