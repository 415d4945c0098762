import json

import pytest
import torch

import gaudi_compile

import zoo
from helpers import batch, compiled, randn


def test_a_block_reports_only_what_happened_inside_it():
    function = gaudi_compile.compile(lambda x: x + 1, bucket_size=4)
    with gaudi_compile.record() as outer:
        function(randn(2, 3, 4))
        with gaudi_compile.record() as inner:
            function(randn(2, 7, 4))
    function(randn(2, 11, 4))
    assert str(outer).splitlines()[:2] == [
        "1 graph captured, 2 programs built",
        "graph 1 (bucketed): nothing fused",
    ]
    assert str(inner).splitlines()[:2] == [
        "0 graphs captured, 1 program built",
        "graph 1 (bucketed, captured earlier): nothing fused",
    ]


def test_a_block_that_raises_stops_recording():
    with pytest.raises(KeyError), gaudi_compile.record() as report:
        raise KeyError
    gaudi_compile.compile(lambda x: x + 1)(randn(2))
    assert report.to_dict()["graphs"] == []


@torch.no_grad()
def test_refusals_are_json_data_and_fold_into_one_line_and_one_warning():
    model = compiled(zoo.tiny("llama", attn="eager").model)
    with gaudi_compile.record() as report, pytest.warns(match="attention is not fused"):
        model(**batch([5, 3]), output_attentions=True)
    data = json.loads(json.dumps(report.to_dict()))
    modules = [refusal["module"] for refusal in data["graphs"][0]["refusals"]]
    assert modules == ["layers.0.self_attn", "layers.1.self_attn"]
    assert len(data["warnings"]) == 1
    assert "refused attention at layers.*.self_attn (2 times): " in str(report)


def test_a_graph_break_is_reported_with_its_cause():
    @gaudi_compile.compile
    def function(x):
        y = x + 1
        return y * 2 if y.sum() > 0 else y * 3

    with gaudi_compile.record() as report, pytest.warns(match="graph break"):
        assert function(torch.ones(2)).tolist() == [4, 4]
    assert [bool(graph["graph_break"]) for graph in report.to_dict()["graphs"]] == [True, False]
    assert "ends at a graph break: " in str(report)
