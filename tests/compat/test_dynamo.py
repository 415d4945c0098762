"""Dynamo traces few graphs for this backend, and never gives up on it silently."""

import pytest
import torch
import transformers

import gaudi_compile
from gaudi_compile.compat import frames

from helpers import assert_close, randn


def counting_backend(graphs):
    return lambda module, inputs: graphs.append(inputs) or module


def test_batch_and_length_are_symbolic_from_the_first_trace_and_stay_so():
    """The sizes pass through broadcasting and views, where our own tracing could add guards."""

    def function(x, y):
        return (x.transpose(0, 1).contiguous().view(-1, 8).relu().view(-1, len(x), 8) + y).sum(0)

    ours = gaudi_compile.compile(function)
    with gaudi_compile.record() as report:
        for sizes in ((2, 5), (3, 3), (8, 8), (4, 32), (7, 40)):
            x, y = randn(*sizes, 8), randn(8)
            assert_close(ours(x, y), function(x, y))
    assert [graph["bucketed"] for graph in report.to_dict()["graphs"]] == [True]


def test_another_backend_keeps_concrete_sizes():
    graphs = []
    torch.compile(lambda x: x + 1, backend=counting_backend(graphs))(randn(2, 5, 8))
    assert [[type(value) for value in inputs] for inputs in graphs] == [[torch.Tensor]]


def test_an_axis_marked_static_is_not_padded():
    ours = gaudi_compile.compile(lambda x: x + 1)
    with gaudi_compile.record() as report:
        for length in (5, 6):
            x = randn(2, length, 8)
            torch._dynamo.mark_static(x, 1)
            ours(x)
    assert report.to_dict()["programs"] == 2


def call_with_many_constants(backend, count):
    function = torch.compile(lambda x, name: x + len(name), backend=backend)
    with gaudi_compile.record() as report:
        for size in range(count):
            assert function(torch.zeros(1), "a" * size).item() == size
    return report.to_dict()


def test_the_recompile_limit_is_lifted_for_this_backend_only():
    limit, graphs = torch._dynamo.config.recompile_limit, []
    assert len(call_with_many_constants("gaudi", limit + 2)["graphs"]) == limit + 2
    torch.compiler.reset()
    call_with_many_constants(counting_backend(graphs), limit + 2)
    assert len(graphs) == limit == torch._dynamo.config.recompile_limit


def test_reaching_the_limit_is_never_silent(monkeypatch):
    monkeypatch.setattr(frames, "RECOMPILE_LIMIT", 2)
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.warns(gaudi_compile.GaudiCompileWarning, match="run uncompiled"),
    ):
        assert len(call_with_many_constants("gaudi", 4)["graphs"]) == 2


def test_a_float_that_changes_is_a_literal_of_each_program(device):
    def norm(x, weight, eps):
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))

    ours = gaudi_compile.compile(norm)
    x, weight = randn(2, 5, 8, device=device), randn(8, device=device)
    with gaudi_compile.record() as report:
        for eps in (0.5, 2.0, 8.0, 2.0, 0.5):
            assert_close(ours(x, weight, eps), norm(x, weight, eps))
    assert report.to_dict()["programs"] == 3
    assert all(graph["rewrites"] == {"rms_norm": 1} for graph in report.to_dict()["graphs"])


def test_a_warning_that_is_logged_once_does_not_break_the_graph(monkeypatch):
    logger = transformers.logging.get_logger("transformers.test")
    monkeypatch.setattr(logger, "warning", (said := []).append)

    def function(x):
        x = x.sin()
        logger.warning_once("said while tracing")
        return x.cos()

    with gaudi_compile.record() as report:
        gaudi_compile.compile(function)(torch.ones(3))
    assert [graph["graph_break"] for graph in report.to_dict()["graphs"]] == [None]
    assert said == ["said while tracing"]


@pytest.mark.parametrize(("lengths", "graphs"), [((6, 6), 1), ((6, 9), 2)])
def test_a_caches_layers_share_their_sizes_until_they_part_ways(lengths, graphs):
    def cache(lengths):
        made = transformers.DynamicCache()
        for layer, length in enumerate(lengths):
            made.update(randn(2, 2, length, 8), randn(2, 2, length, 8), layer)
        return made

    def function(cache):
        return [layer.keys.sum(2) * layer.values.shape[2] for layer in cache.layers]

    ours = gaudi_compile.compile(function)
    with gaudi_compile.record() as report:
        for given in map(cache, ((5, 5), lengths)):
            assert_close(ours(given), function(given))
    assert len(report.to_dict()["graphs"]) == graphs
