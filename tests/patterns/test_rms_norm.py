import pytest
import torch
import torch.nn.functional as F

from helpers import check_function, randn, reasons


def normed(x):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)


def inputs(device, dtype=torch.float32):
    return randn(1, 5, 16, device=device, dtype=dtype), randn(16, device=device, dtype=dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: w * normed(x),
        lambda x, w: x / torch.sqrt(1e-2 + (x * x).mean(2, keepdim=True)) * (1 + w),
        lambda x, w: torch.pow(x.square().mean(-1, keepdim=True) + 1e-2, -0.5) * x,
        lambda x, w: F.rms_norm(x * 1e-3, [16], w),
    ],
)
def test_spellings(device, function):
    graph = check_function(function, *inputs(device))
    assert (graph["rewrites"], graph["refusals"]) == ({"rms_norm": 1}, [])


@pytest.mark.parametrize(
    ("round_first", "function"),
    [
        (True, lambda x, w: w * normed(x).to(x.dtype)),
        (False, lambda x, w: (normed(x) * (1 + w.float())).type_as(x)),
    ],
)
def test_bf16_rounds_where_the_source_does(rewritten, round_first, function):
    check_function(function, *inputs("cpu", torch.bfloat16), tolerance=0)
    (call,) = rewritten("rms_norm")
    assert call["round_first"] == round_first
    assert call["weight"]


def scaled(x, measured, axis=-1, eps=1e-2):
    return x * torch.rsqrt(measured.pow(2).mean(axis, keepdim=True) + eps)


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("the mean is not over the last axis", lambda x, w: scaled(x, x, axis=1)),
        ("epsilon is not a constant", lambda x, w: scaled(x, x, eps=w.abs())),
        ("it scales a tensor other than the one it measures", lambda x, w: scaled(x, x + w)),
        ("it measures a rounded copy", lambda x, w: scaled(y := x.double().sin(), y.float())),
    ],
)
def test_look_alikes_are_refused(device, reason, function):
    graph = check_function(function, *inputs(device))
    assert (graph["rewrites"], reasons(graph, "rms_norm")) == ({}, [reason])


def test_a_scaled_projection_is_no_near_miss():
    graph = check_function(lambda x, w: scaled(F.linear(x, w.diag()), x), *inputs("cpu"))
    assert (graph["rewrites"], graph["refusals"]) == ({}, [])


def test_a_mean_in_bf16_is_refused():
    def function(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, True, dtype=torch.bfloat16) + 1e-2)

    graph = check_function(function, inputs("cpu")[0], tolerance=2**-5)  # bf16, and below 4
    assert (graph["rewrites"], reasons(graph, "rms_norm")) == ({}, ["it measures a rounded copy"])
