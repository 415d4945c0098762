import pytest
import torch
import torch.nn.functional as F

import gaudi_compile

from helpers import assert_close, check_function, randn


@pytest.mark.parametrize("sizes", [(3, 9), (3, 3)])
def test_flattened_logits_and_labels_share_their_buckets(device, poison, sizes):
    def loss(logits, labels):
        shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        return F.cross_entropy(logits.view(-1, 8), shifted.view(-1))

    graph = check_function(
        loss, randn(*sizes, 8, device=device), torch.randint(8, sizes).to(device)
    )
    assert (graph["refusals"], graph["bucketed"]) == ([], True)


@torch.no_grad()
def test_sizes_that_were_equal_by_chance_may_come_apart(device, poison):
    def function(a, b, new):
        return torch.cat([a, new], 2), torch.cat([b, new], 2)

    compiled = gaudi_compile.compile(function, strict=True)
    for lengths in [(5, 5, 1), (5, 7, 1)]:
        inputs = [randn(1, 2, length, 8, device=device) for length in lengths]
        assert_close(compiled(*inputs), function(*inputs), 0)
