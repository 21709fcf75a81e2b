"""onnx's node tests, as given, through the evaluator."""

import pytest

from conformance.node_tests import all_cases, describe, failure, known_reason

CHUNKS = 8


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_node_tests(chunk):
    cases = [case for case in all_cases()[chunk::CHUNKS] if not known_reason(case.name)]
    errors = {case.name: failure(case) for case in cases}
    failed = [f"{name}: {describe(e)}" for name, e in errors.items() if e]
    assert not failed, "\n".join(failed)
