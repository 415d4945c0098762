"""A look at the rewritten graph, and Hypothesis's long profile:

pytest tests/passes -k random --hypothesis-profile long
"""

import pytest
from hypothesis import HealthCheck, settings

from gaudi_compile.ir.nodes import arguments, op_name
from gaudi_compile.passes import pipeline

settings.register_profile("long", max_examples=500)


class Rewritten:
    """The last graph that the passes made. Call it for the arguments of each call of an op."""

    graph = None

    def __call__(self, name):
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        return [arguments(node) for node in calls if op_name(node) == name]


@pytest.fixture
def rewritten(monkeypatch):
    seen, write_back = Rewritten(), pipeline.write_back

    def last_pass(graph, *args):
        seen.graph = graph
        return write_back(graph, *args)

    monkeypatch.setattr(pipeline, "write_back", last_pass)
    return seen


@pytest.fixture
def budget(request):
    """Settings for a property test: a few fixed examples, unless a profile is asked for."""
    is_quick = not request.config.getoption("hypothesis_profile")
    quick = {"max_examples": 12, "derandomize": True} if is_quick else {}
    return settings(deadline=None, database=None, suppress_health_check=list(HealthCheck), **quick)
