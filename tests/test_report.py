import json

import pytest
import torch
import torch.nn.functional as F
from transformers import StaticCache

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.emulator import faults
from gaudi_compile.targets.hpu import self_check

import zoo
from helpers import batch, check_function, compiled, one_layer, randn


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


def attention(q, cap=None):
    scores = q @ q.mT
    return (scores if cap is None else (scores / cap).tanh() * cap).softmax(-1) @ q


def test_counts_are_those_of_the_final_graph():
    def function(q):
        return attention(q) + F.scaled_dot_product_attention(q, q, q, scale=1.0)

    assert check_function(function, randn(2, 2, 5, 8))["rewrites"] == {"attention": 1}


@pytest.mark.emulator
@torch.no_grad()
def test_the_report_names_the_kernels_that_ran_and_the_ops_that_got_none():
    def function(q):
        normed = F.rms_norm(q, [8], q.new_ones(8))
        return attention(normed), attention(q, 30.0), attention(q.half())

    ours, q = gaudi_compile.compile(function, strict=True), randn(2, 2, 5, 8, device="hpu")
    with gaudi_compile.record() as report, pytest.warns(match="attention gets no Gaudi kernel"):
        ours(q)
    with emulator.count() as counts:
        ours(q)
    (graph,) = report.to_dict()["graphs"]
    assert graph["kernels"] == counts.fused == {"rms_norm": 1, "sdpa_recomp_fwd": 1}
    assert [op["reason"] for op in graph["without_kernel"]] == [
        "the kernel has no soft cap",
        "the kernel takes float32 and bfloat16, and this is float16",
    ]
    assert "no Gaudi kernel for attention at " in str(report)


@pytest.mark.emulator
@pytest.mark.parametrize("fault", [faults.wrong_attention_scale, faults.failing_backend])
@torch.no_grad()
def test_a_kernel_that_was_given_up_is_not_counted(fault, monkeypatch):
    monkeypatch.setattr(self_check, "results", {})
    with fault(), pytest.warns(match="failed"):
        graph = check_function(attention, randn(2, 2, 5, 8, device="hpu"))
    assert graph["kernels"] == {}
    assert ["failed" in op["reason"] for op in graph["without_kernel"]] == [True]


def in_a_loop(x):
    return sum(x[:, row] for row in range(x.shape[1]))


def write_a_row(x):
    return x.index_copy_(1, torch.zeros(1, dtype=torch.long), x[:, 1:2] * 2).sum(1)


@pytest.mark.parametrize(
    ("function", "reason"), [(in_a_loop, "each size of x"), (write_a_row, "writes rows")]
)
@torch.no_grad()
def test_a_graph_that_is_compiled_for_each_size_is_not_called_bucketed(function, reason):
    ours, strict = (gaudi_compile.compile(function, strict=flag) for flag in (False, True))
    with gaudi_compile.record() as report, pytest.warns(match=f"anew for each size.*{reason}"):
        for length in (3, 4, 5):
            ours(randn(2, length, 4))
    assert not any(graph["bucketed"] for graph in report.to_dict()["graphs"])
    strict(randn(2, 3, 4))
    for _ in range(2):
        with pytest.raises(gaudi_compile.GaudiCompileError, match=reason):
            strict(randn(2, 4, 4))


@torch.no_grad()
def test_a_size_that_an_int_of_1_fixes_is_not_said_to_be_traced_for_each_size():
    ours = gaudi_compile.compile(lambda x, length: x.reshape(2, length, 4).sin(), strict=True)
    with gaudi_compile.record() as report:
        for length in (6, 1, 7, 8, 9):
            x = randn(2 * length, 4)
            torch.testing.assert_close(ours(x, length), x.reshape(2, length, 4).sin())
    assert [graph["refusals"] for graph in report.to_dict()["graphs"]] == [[], [], []]


@torch.no_grad()
def test_a_static_cache_of_another_size_is_not_called_bucketed_and_is_no_error():
    model = compiled(one_layer(), strict=True)
    with gaudi_compile.record() as report, pytest.warns(match="each size of its preallocated"):
        for rows in (8, 9, 10):
            cache = StaticCache(model.config, max_cache_len=rows)
            cache.early_initialization(2, 2, 16, torch.float32, model.device)
            model(batch([3, 3])["input_ids"], past_key_values=cache)
    assert not report.to_dict()["graphs"][-1]["bucketed"]


@torch.no_grad()
def test_another_model_is_not_another_size():
    encoder, project = torch.nn.Linear(4, 4), gaudi_compile.compile(F.linear, strict=True)
    with gaudi_compile.record() as report:
        for width in (3, 5):
            x = randn(2, 6, 4)
            compiled(torch.nn.Sequential(encoder, torch.nn.Linear(4, width)), strict=True)(x)
            project(x, torch.nn.Parameter(randn(width, 4)))
            for _ in range(2):
                width += 5
                norm = torch.nn.LayerNorm(width, elementwise_affine=False)
                compiled(norm, strict=True)(randn(2, 6, width))
    assert all(graph["bucketed"] for graph in report.to_dict()["graphs"])


def test_static_sizes_that_were_asked_for_are_no_error():
    ours = torch.compile(torch.sin, backend="gaudi", dynamic=False, options={"strict": True})
    with gaudi_compile.record() as report, pytest.warns(match="as dynamic=False asks"):
        for length in (3, 4):
            ours(randn(length))
    assert [graph["bucketed"] for graph in report.to_dict()["graphs"]] == [False, False]
