"""onnx's node tests: all through the evaluator, and up to three for each operator compiled."""

from collections import defaultdict

import pytest

from conformance.node_tests import all_cases, describe, failure, known_reason

CHUNKS = 8


def assert_all_pass(cases, engine, way="given"):
    errors = {case.name: failure(case, way, engine) for case in cases}
    failed = [f"{name}: {describe(error)}" for name, error in errors.items() if error]
    assert cases and not failed, "\n".join(failed)


def passing_cases():
    return [case for case in all_cases() if not known_reason(case.name)]


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_evaluated(chunk):
    assert_all_pass(passing_cases()[chunk::CHUNKS], "evaluator")


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_compiled(chunk):
    by_operator = defaultdict(list)
    for case in passing_cases():
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    chosen = [
        cases[position]
        for cases in by_operator.values()
        for position in sorted({0, len(cases) // 2, len(cases) - 1})
    ]
    assert_all_pass(chosen[chunk::CHUNKS], "compiled")


def test_short_transforms_of_dynamic_length_keep_their_exact_zeros():
    assert_all_pass([x for x in passing_cases() if "_dft" in x.name], "evaluator", "dynamic")
