"""The masks of expert parallelism are dropped only where they mark other ranks' experts."""

import pytest
import torch
from transformers.integrations import moe

from gaudi_compile.errors import GaudiCompileWarning

from helpers import check_function, one_layer, randn, reasons


@pytest.fixture
def experts():
    module = one_layer(family="mixtral").model.layers[0].mlp.experts
    module._is_expert_parallel = True
    return module


def routed(experts):
    """The largest id stands for an expert of another rank, and its weight is not zero."""
    ids = torch.arange(14).reshape(7, 2) % (len(experts.down_proj) + 1)
    return randn(7, experts.down_proj.shape[1]), ids, torch.rand(7, 2)


@pytest.mark.parametrize("spelling", ["grouped_mm", "batched_mm"])
def test_a_slot_of_another_rank_adds_nothing(experts, spelling):
    forward = getattr(moe, f"{spelling}_experts_forward")
    graph = check_function(lambda *args: forward(experts, *args), *routed(experts))
    assert graph["rewrites"] == {"moe": 1}


def test_any_other_mask_is_kept(experts):
    experts._apply_gate = lambda z, gate=experts._apply_gate: gate(z).masked_fill(z[:, :1] > 0, 0)
    with pytest.warns(GaudiCompileWarning):
        graph = check_function(
            lambda *args: moe.grouped_mm_experts_forward(experts, *args), *routed(experts)
        )
    assert "moe" not in graph["rewrites"]
    assert reasons(graph, "moe")
