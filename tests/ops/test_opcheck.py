"""Each op's schema, shape function and body agree, on contiguous and on strided arguments."""

from dataclasses import replace

import pytest
import torch

from gaudi_compile.ops import FUSED, Attention, Moe, gaudi
from gaudi_compile.ops.examples import Numbers

# These cannot run by themselves.
NEED_NO_EXAMPLES = {"all_gather", "all_reduce", "at_true_sizes", "gradient", "stop_gradient"}
OPS = {op.overloadpacket.__name__: cls for op, cls in FUSED.items()}


@pytest.mark.parametrize("name", sorted(OPS.keys() - NEED_NO_EXAMPLES))
def test_opcheck(name, monkeypatch):
    close = torch.allclose  # which opcheck calls on the arguments, and which lacks fp8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **how: close(a.double(), b.double(), **how))
    examples = OPS[name].examples(Numbers())
    assert examples
    for call in examples:
        assert type(call) is OPS[name]
        results = torch.library.opcheck(call.op, call.arguments, call.keywords)
        assert set(results.values()) == {"SUCCESS"}


def test_a_query_that_sees_no_key_gives_zeros():
    mask = torch.ones(1, 1, 3, 5, dtype=torch.bool)
    mask[:, :, 1] = False
    result = gaudi.attention(*replace(Attention.examples(Numbers())[1], mask=mask).arguments)
    assert not result[:, :, 1].any()
    assert result[:, :, 0].all()


def test_an_expert_that_does_not_exist_adds_nothing():
    x, ids, weights, *rest = Moe.examples(Numbers())[0].arguments
    ids[:, 1] = 4
    expected = gaudi.moe(x, ids[:, :1], weights[:, :1], *rest)
    torch.testing.assert_close(gaudi.moe(x, ids, weights, *rest), expected)
