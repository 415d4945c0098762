"""What lets a merge be one bucketed graph: selections by a mask, and attention over segments."""

import math

import pytest
import torch
import torch.nn.functional as F

import gaudi_compile
from gaudi_compile.compat import frames
from gaudi_compile.errors import Unmet
from gaudi_compile.ops import gaudi
from gaudi_compile.passes.pad.segments import band_for, in_bands

from helpers import assert_close, check_function, randn, reasons


def mask_of(count, device):
    return (torch.randperm(15) < count).reshape(3, 5).to(device)


def added(x, mask, rows):
    x = x.clone()
    x[mask] = x[mask] + rows
    return x


def test_rows_that_are_selected_and_written_back_need_no_size(device, poison):
    ours = gaudi_compile.compile(added)
    for count, programs in ((4, None), (9, None), (7, 0)):
        given = (
            randn(3, 5, 8, device=device),
            mask_of(count, device),
            randn(count, 8, device=device),
        )
        with torch.no_grad(), frames.merging(), gaudi_compile.record() as report:
            assert_close(ours(*given), added(*given))
        assert programs in (None, report.to_dict()["programs"])
    (graph,) = report.to_dict()["reused_graphs"]
    assert (graph["refusals"], graph["bucketed"]) == ([], True)
    with torch.no_grad(), frames.merging(), pytest.raises(Unmet):
        ours(given[0], mask_of(6, device), given[2])


def test_a_selection_whose_rows_are_mixed_is_refused():
    with frames.merging():
        graph = check_function(lambda x, m: x[m].mean(0), randn(3, 5, 8), mask_of(4, "cpu"))
    assert "depends on a tensor's values" in reasons(graph, "graph")[0]


def test_one_row_is_written_under_a_mask_and_an_index_may_be_on_the_host(device, poison):
    def put(x, mask, row, order):
        x = x.clone()
        x[mask] = row
        return x[order]

    x, row = randn(3, 5, 8, device=device), randn(8, device=device)
    graph = check_function(put, x, mask_of(4, device), row, torch.tensor([2, 0, 1]))
    assert (graph["refusals"], graph["bucketed"]) == ([], True)


def test_a_size_that_is_rounded_up_in_floats_is_bucketed(device, poison):
    def in_blocks(x):
        blocks = math.ceil(x.shape[1] / 4)
        return F.pad(x, (0, 0, 0, 4 * blocks - x.shape[1])).view(len(x), blocks, 4, -1).sum(2)

    graph = check_function(in_blocks, randn(3, 13, 8, device=device))
    assert (graph["refusals"], graph["bucketed"]) == ([], True)


@pytest.mark.parametrize(
    ("lengths", "dynamic"),
    [([64, 1, 63, 64, 30], None), ([5] * 150, None), ([700], None), ([3, 9], False)],
)
def test_segments_are_attended_each_by_itself(device, poison, lengths, dynamic):
    def packed(q, k, v, bounds):
        return gaudi.attention(
            q, k, v, None, 0.3, False, None, None, bounds=bounds, longest=longest
        )

    longest, given = max(lengths), [randn(1, 2, sum(lengths), 8, device=device) for _ in "qkv"]
    bounds = torch.tensor([0, *lengths]).cumsum(0).int().to(device)
    parts = zip(*(x.split(lengths, 2) for x in given), strict=True)
    apart = torch.cat([F.scaled_dot_product_attention(*part, scale=0.3) for part in parts], 2)
    with torch.no_grad():
        assert_close(torch.compile(packed, backend="gaudi", dynamic=dynamic)(*given, bounds), apart)


def test_grouped_heads_are_never_padded():
    def grouped(q, k):
        return gaudi.attention(q, k, k, None, 0.3, False, None, None)

    given = randn(2, 6, 5, 8), randn(2, 2, 5, 8)
    with torch.no_grad():
        assert_close(torch.compile(grouped, backend="gaudi", dynamic=True)(*given), grouped(*given))


def test_the_mask_of_segments_grows_with_the_tokens_and_not_with_their_square():
    def entries(tokens):
        masks, x = [], torch.zeros(1, 1, tokens, 8)
        band = band_for(64, tokens, tokens)
        in_bands(lambda q, m, k: masks.append(m) or q, x, {"k": x}, torch.arange(tokens), band)
        return masks[0].numel()

    assert entries(16384) == 4 * entries(4096) == 16384 * 3 * 64
