"""The paged op, and the bookkeeping of blocks, which needs no model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_compile.integrations.serving.ladders import Ladders, rungs
from gaudi_compile.integrations.serving.places import Places
from gaudi_compile.ops import Attention, PagedAttention, PageMask, ReadPages
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.options import Options
from gaudi_compile.targets.cpu import kernels
from gaudi_compile.targets.cpu.lowerings import LOWERINGS


@pytest.mark.parametrize("call", PagedAttention.examples(Numbers())[:2])
def test_the_paged_op_is_attention_under_the_page_mask(call):
    count = len(call.owners)
    k, v = (ReadPages(pool, call.blocks, count, call.page).body() for pool in (call.k, call.v))
    mask = PageMask(call.owners, call.filled, len(call.q), call.page, torch.float32).body() == 0
    q = call.q.transpose(0, 1)[None]
    dense = Attention(q, k, v, mask, call.scale, False, call.softcap, call.sinks).body()
    torch.testing.assert_close(call.body(), dense[0].transpose(0, 1))


def wide_examples(draw):
    """Blocks longer than the kernel's runs, and more heads in a group than it streams."""
    listed = torch.tensor([2, 0, 1]), torch.tensor([0, 1, 0]), torch.tensor([300, 17, 257]), 300
    for heads, kv_heads, width in [(9, 3, 64), (40, 1, 72)]:
        k, v = draw(900, kv_heads, width), draw(900, kv_heads, width)
        yield PagedAttention(draw(2, heads, width), k, v, *listed, 0.2, None, draw(heads))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernel_agrees_with_the_body(dtype):
    kernels.load()
    for call in [*PagedAttention.examples(Numbers(dtype)), *wide_examples(Numbers(dtype))]:
        ours = LOWERINGS[call.op](*call.arguments, **call.keywords)
        is_exact = dtype == torch.float32 and call.rounding_scales is None
        torch.testing.assert_close(ours, call.body(), atol=1e-5 if is_exact else 0.1, rtol=0)


@given(st.data())
def test_moved_blocks_keep_their_contents(data):
    places, size = Places(12), data.draw(st.integers(1, 12))
    blocks = data.draw(st.permutations(places.take(size)))
    kept, live = sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)), reverse=True)
    contents = np.full(12, -1)
    contents[places.of(blocks)] = blocks
    places.give_back(blocks[kept:])
    end = data.draw(st.integers(live, 12))
    moves = places.bring_below(end, places.of(blocks[:live]))
    at_once = 2 * data.draw(st.integers(1, 4))
    for start in range(0, len(moves), at_once):
        sources, targets = moves[start : start + at_once].T
        assert len(set(targets)) == len(targets)
        contents[targets] = contents[sources]
    assert contents[places.of(blocks[:kept])].tolist() == blocks[:kept]
    assert (places.of(blocks[:live]) < end).all()
    assert sorted(places.take(12 - kept) + blocks[:kept]) == list(range(12))


@pytest.mark.parametrize("is_card", [False, True])
def test_a_sliding_layer_reads_no_more_than_its_window(is_card):
    ladders = Ladders(Options(), is_card, 128, [None, 256], [4000, 80], 2**34, 2**24)
    bucket = ladders.blocks(3000, 32, is_card)
    assert ladders.blocks_by_kind(bucket, 32, [is_card] * 2) == [bucket, 64]
    assert ladders.cached_by_kind(ladders.cached(200)) == [256, 2]
    assert list(rungs(ladders.cached, 1, 100)) == [2, 8, 32, 48, 64, 96, 128]
