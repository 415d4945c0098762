import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter

import gaudi_compile
from gaudi_compile import emulator

from helpers import assert_close, check_function, randn, reasons

CHANNELS = 16


def inputs(device, width=4):
    weight, bias = randn(CHANNELS, 1, width, device=device), randn(CHANNELS, device=device)
    return randn(3, 9, CHANNELS, device=device), Parameter(weight), Parameter(bias)


def convolved(x, weight, bias, **settings):
    return F.conv1d(x.mT, weight, bias, padding=weight.shape[2] - 1, groups=CHANNELS, **settings)


def from_zeros(x, weight, bias):
    return F.silu(convolved(x, weight, bias)[..., : x.shape[1]])


def after_a_past(x, weight, bias):
    rows = torch.cat([x.mT[..., :4].cos(), x.mT], -1)
    return F.conv1d(rows, weight, None, groups=CHANNELS)[..., -x.shape[1] :]


@pytest.mark.parametrize(("function", "silu"), [(from_zeros, True), (after_a_past, False)])
def test_it_is_fused(device, rewritten, poison, function, silu):
    graph = check_function(function, *inputs(device))
    found = graph["rewrites"], graph["refusals"], graph["bucketed"]
    assert found == ({"short_conv": 1}, [], True)
    (call,) = rewritten("short_conv")
    assert (call["silu"], call["past"] is None) == (silu, silu)


def test_results_past_the_last_token_are_refused(device):
    graph = check_function(convolved, *inputs(device))
    assert graph["rewrites"] == {}
    assert "after the last token" in reasons(graph, "short_conv")[0]


def test_a_dilated_one_is_left_alone(device):
    def dilated(x, weight, bias):
        return convolved(x, weight, bias, dilation=2)[..., :5]

    assert check_function(dilated, *inputs(device))["rewrites"] == {}


def test_a_past_adds_no_bucket(device):
    def with_its_past(x, weight, bias):
        return torch.cat([x.mT[..., :4].cos(), x.mT], -1).cumsum(-1)

    fast, (_, *weights) = gaudi_compile.compile(with_its_past, bucket_size=16), inputs(device)
    with torch.no_grad(), gaudi_compile.record() as report:
        for x in (randn(3, length, CHANNELS, device=device) for length in (9, 13, 16)):
            assert_close(fast(x, *weights), with_its_past(x, *weights))
    assert report.to_dict()["programs"] == 1


class Layer(torch.nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, x):
        return self.function(x, *self.weights.parameters())


def both_ways(x, *weights):
    return from_zeros(torch.stack([x, x.flip(1)]).flatten(0, 1), *weights).mean(-1)


def transposed(x, *weights):
    return (from_zeros(x, *weights)[..., -4:].mT.contiguous() * 2).mT


@pytest.mark.parametrize("function", [both_ways, transposed])
@torch.no_grad()
def test_a_result_that_only_looks_like_a_state(device, poison, function):
    x, *weights = inputs(device)
    model = torch.nn.Sequential(Layer(function, weights))
    ours, stock = gaudi_compile.compile(model)(x), model(x)
    assert_close(ours, stock)
    assert ours.mT.is_contiguous() == stock.mT.is_contiguous()


@pytest.mark.emulator
@pytest.mark.filterwarnings("ignore:.*width of 4 only")
@pytest.mark.parametrize("width", [3, 4])
def test_the_kernel_runs_only_for_the_width_that_intel_tests(width):
    with emulator.count() as counts:
        check_function(from_zeros, *inputs("hpu", width))
    assert bool(counts.fused["causal_conv1d_update"]) == (width == 4)
