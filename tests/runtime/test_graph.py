"""What a compiled graph does with each call, and when it cannot take the fast path."""

import pytest
import torch

import gaudi_compile
from gaudi_compile import GaudiCompileError, GaudiCompileWarning
from gaudi_compile.targets.cpu import kernels

from helpers import assert_close, randn, reasons


def spectrum(x):
    """Reads across the length axis with an op that has no padding rule."""
    return torch.fft.rfft(x, dim=1).abs()


@torch.no_grad()
def test_every_change_between_calls_is_seen_and_earlier_results_stay(device):
    class Shift(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(4))

        def forward(self, x, mask, positions, scale):
            return (x * mask[..., None] + positions[..., None] + self.offset) * scale

    module = Shift().to(device)
    ours = gaudi_compile.compile(module, bucket_size=8)
    x = randn(2, 8, 4, device=device)  # fills its bucket, so no copy hides sharing
    mask, positions = (torch.ones(2, 8, dtype=torch.long, device=device) for _ in range(2))
    original, results = x.clone(), []
    for changed, scale in ((mask, 2), (positions, 2), (module.offset, 2), (mask, 3), (mask, 5)):
        changed.add_(1)
        results.append((ours(x, mask, positions, scale), module(x, mask, positions, scale)))
    assert_close(*zip(*results, strict=True))
    assert torch.equal(x, original)


@torch.no_grad()
def test_a_check_of_a_size_that_the_guards_have_made_does_not_refuse_the_graph(device):
    def function(x):
        torch._check(x.shape[1] - 3 >= 0)
        torch.ops.aten._assert_scalar(x.shape[1] >= x.shape[0], "too short")
        return x[:, 3:].sin()

    ours = gaudi_compile.compile(function, strict=True)
    for length in (7, 9):
        x = torch.randn(2, length).to(device)
        torch.testing.assert_close(ours(x).cpu(), function(x).cpu())


def test_an_op_with_no_padding_rule_runs_at_true_sizes_and_is_named():
    ours = gaudi_compile.compile(spectrum)
    with gaudi_compile.record() as report, pytest.warns(GaudiCompileWarning, match="fft"):
        for length in range(5, 12):
            x = randn(2, length, 4)
            assert_close(ours(x), spectrum(x))
    (graph,) = report.to_dict()["graphs"]
    assert not graph["bucketed"]
    assert "fft" in reasons(graph, "padding")[0]


def test_strict_makes_an_unbucketed_graph_an_error_at_every_call():
    ours = gaudi_compile.compile(spectrum, strict=True)
    for _ in range(2):
        with pytest.raises(GaudiCompileError, match=r"fft.*strict=True"):
            ours(randn(2, 5, 4))


def test_strict_makes_a_refusal_an_error():
    def attend(q, k, v):
        weights = (q @ k.transpose(2, 3)).softmax(-1)
        return weights @ v, weights

    ours = gaudi_compile.compile(attend, strict=True)
    with pytest.raises(GaudiCompileError, match=r"attention is not fused.*strict=True"):
        ours(*(randn(2, 2, 5, 4) for _ in range(3)))


def test_another_device_is_a_clear_error():
    with pytest.raises(GaudiCompileError, match=r'"hpu" and "cpu" tensors.*"meta"'):
        gaudi_compile.compile(lambda x: x + 1)(torch.ones(2, device="meta"))


@pytest.mark.codegen
def test_without_a_compiler_the_plain_ops_run_with_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(kernels, "_loaded", False)
    layer, x = torch.nn.Linear(4, 4), randn(2, 5, 4)
    with torch.no_grad(), pytest.warns(GaudiCompileWarning, match=r"no C\+\+ compiler") as caught:
        for function in (lambda x: layer(x).relu(), lambda x: layer(x).sin()):
            assert_close(gaudi_compile.compile(function)(x), function(x))
    assert sum(w.category is GaudiCompileWarning for w in caught) == 1


def test_writes_to_inputs_reach_the_caller(device):
    def accumulate(total, x):
        return total.add_(x) * 2

    ours, x = gaudi_compile.compile(accumulate), randn(2, 5, 4, device=device)
    for total in (torch.ones_like(x), torch.ones(5, 2, 4, device=device).transpose(0, 1)):
        assert_close(ours(total, x), (1 + x) * 2)
        assert_close(total, 1 + x)


def test_a_write_to_an_input_that_overlaps_another_is_still_right():
    def function(a, b):
        a.add_(1)
        return a + b

    x = torch.zeros(6)
    with pytest.warns(GaudiCompileWarning, match="shares its storage"):
        assert gaudi_compile.compile(function)(x[:4], x[2:]).tolist() == [2, 2, 1, 1]


def test_functions_that_compute_the_same_share_a_program():
    first, second = (
        gaudi_compile.compile(lambda x: x.sin()),
        gaudi_compile.compile(lambda y: y.sin()),
    )
    with gaudi_compile.record() as report:
        first(randn(2, 5, 4))
        second(randn(2, 7, 4))
    assert (len(report.to_dict()["graphs"]), report.to_dict()["programs"]) == (2, 1)
