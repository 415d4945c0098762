import pytest
import torch
import torch.nn.functional as F

from gaudi_compile.ir import shape

from helpers import check_function, randn

HEADS, RANK, PLAIN, ROTATED, VALUE = 4, 12, 8, 2, 6


def latent_attention(q, latent, k_rope, mask, weight, bias):
    kv = F.linear(latent, weight, bias).view(q.shape[0], -1, HEADS, PLAIN + VALUE).transpose(1, 2)
    k = torch.cat([kv[..., :PLAIN], k_rope.expand(-1, HEADS, -1, -1)], -1)
    return F.scaled_dot_product_attention(q, k, kv[..., PLAIN:], mask)


@pytest.mark.parametrize(
    ("queries", "has_bias", "keys"),
    [(1, False, (1, RANK)), (20, False, (HEADS, 10)), (1, True, (HEADS, 10))],
    ids=["decode", "prefill", "with a bias"],
)
def test_only_decode_reads_the_latent(device, rewritten, poison, queries, has_bias, keys):
    sizes = [(3, HEADS, queries, PLAIN + ROTATED), (3, 1, 20, RANK), (3, 1, 20, ROTATED)]
    tensors = [randn(*size, device=device) for size in sizes]
    mask = randn(3, 1, 1, 20, device=device) > -0.5
    weight = torch.nn.Parameter(randn(HEADS * (PLAIN + VALUE), RANK, device=device) / 3)
    bias = randn(weight.shape[0], device=device) if has_bias else None
    graph = check_function(latent_attention, *tensors, mask, weight, bias)
    assert (graph["rewrites"], graph["bucketed"]) == ({"attention": 1}, True)
    (call,) = rewritten("attention")
    assert shape(call["k"])[1::2] == keys
