"""A short, repeatable run of the differential test. Hypothesis shrinks a graph that fails."""

import pytest
from hypothesis import HealthCheck, assume, given, settings, strategies

from fuzz.differential import check, random_graph


@pytest.mark.parametrize(("engine", "count"), [("evaluator", 80), ("compiled", 8)])
def test_random_graphs(engine, count):
    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.randoms())
    def agrees(random):
        graph = random_graph(random)
        assume(len(graph.nodes) >= 3)
        check(graph, engine)

    agrees()
