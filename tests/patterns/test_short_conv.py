import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter

from gaudi_compile import emulator

from helpers import check_function, randn, reasons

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


@pytest.mark.emulator
@pytest.mark.filterwarnings("ignore:.*width of 4 only")
@pytest.mark.parametrize("width", [3, 4])
def test_the_kernel_runs_only_for_the_width_that_intel_tests(width):
    with emulator.count() as counts:
        check_function(from_zeros, *inputs("hpu", width))
    assert bool(counts.fused["causal_conv1d_update"]) == (width == 4)
