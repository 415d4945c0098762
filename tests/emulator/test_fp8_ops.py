import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.emulator

hpu = torch.ops.hpu
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def device(value):
    return torch.tensor(value, device="hpu")


def quantize(x, scale):
    return hpu.cast_to_fp8_v2(x, 1 / scale, False, False, E4M3)[0]


def quantized(*shape, scale):
    """fp8 values, and the real values that they stand for."""
    x8 = quantize(torch.randn(shape, device="hpu"), scale)
    return x8, hpu.cast_from_fp8(x8, scale, torch.float32)


def call(op, *args):
    """Run the op, and check that its fake kernel describes the result."""
    out, mode = op(*args), FakeTensorMode()
    with mode:
        fake = op(*tree_map_only(torch.Tensor, mode.from_tensor, args))
    for a, b in zip(tree_leaves(out), tree_leaves(fake), strict=True):
        assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return out


def error(out, expected):
    return ((out.float() - expected).norm() / expected.norm()).item()


def test_casts_multiply_and_saturate_at_240():
    x8, _ = call(hpu.cast_to_fp8_v2, device([1.0, -900.0]), device(2.0), False, False, E4M3)
    assert call(hpu.cast_from_fp8, x8, device(0.5), torch.float32).tolist() == [1, -120]
    with pytest.raises(RuntimeError, match="dtype must be float8_e4m3fn"):
        hpu.cast_to_fp8_v2(device([1.0]), device(1.0))


def test_codes_above_240_are_not_numbers():
    x8 = torch.tensor([448.0]).to(E4M3).to("hpu")
    assert x8.float().isnan().all()
    assert x8.cpu().float().item() == 448
    with pytest.raises(RuntimeError, match="above 240"):
        hpu.cast_from_fp8(x8, None, torch.float32)


def test_an_fp8_cache_is_written_in_place():
    cache = torch.zeros(2, 4, dtype=E4M3, device="hpu")
    cache[:, 1:].index_copy_(1, device([1]), device([[2.0], [3.0]]).to(E4M3))
    filled = cache.masked_fill(device([True, False, False, False]), 1.5)
    assert filled.float().tolist() == [[1.5, 0, 2, 0], [1.5, 0, 3, 0]]


def test_gemm_with_per_token_and_per_channel_scales():
    sx, sw = device([[0.1], [0.2], [0.4]]), device([0.05, 0.5])
    (x8, x), (w8, w) = quantized(3, 8, scale=sx), quantized(2, 8, scale=sw[:, None])
    bias = device([1.0, 2.0]).bfloat16()
    head = (x8, False, w8, True, None, torch.bfloat16)
    assert error(call(hpu.fp8_gemm_v2, *head, sx, sw, bias, False), x @ w.T + bias) < 0.01
    with pytest.raises(RuntimeError, match="B_scale_inv of shape"):
        hpu.fp8_gemm_v2(*head, sx, sw[:, None])
    with pytest.raises(RuntimeError, match="same device"):
        hpu.fp8_gemm_v2(*head, torch.tensor(1.0), sw)


def test_attention():
    scales, sp = [device(s) for s in (0.1, 0.2, 0.4)], device(1 / 128)
    codes, reals = zip(*(quantized(1, 2, 4, 8, scale=s) for s in scales), strict=True)
    mask = torch.randn(1, 1, 4, 4, device="hpu")

    def attend(mask, out_scale=None):
        settings = (0.0, 0.3, False, False, "none", *scales, 1 / sp, out_scale, sp, False, False)
        return call(hpu.fp8_sdpa_recomp_fwd.default, *codes, mask, *settings, None, "left")[0]

    expected = F.scaled_dot_product_attention(*reals, mask, scale=0.3)
    assert error(attend(mask.bfloat16()), expected) < 0.05
    assert error(attend(mask.bfloat16(), device(8.0)), expected * 8) < 0.08
    with pytest.raises(RuntimeError, match="bool mask"):
        attend(mask > 0)


def moe_case(sx, s12, s3):
    (x8, x), (w12_8, w12) = quantized(3, 8, scale=sx), quantized(2, 12, 8, scale=s12)
    w3_8, w3 = quantized(2, 8, 6, scale=s3)
    ids, weights = device([[0], [1], [0]]), device([[1.0], [0.5], [2.0]])
    expected = hpu.mixture_of_experts.fused_weights(
        x, ids, weights, list(w12), list(w3), True, "silu", 0, 1
    )
    return (x8, ids, weights.bfloat16(), list(w12_8), list(w3_8)), expected


def test_static_moe_is_right_only_inside_a_recipe():
    sx, s12, s3, inner = map(device, (0.1, 0.2, 0.05, 0.25))
    inputs, expected = moe_case(sx, s12, s3)
    args = (*inputs, sx, [inner] * 2, [s12] * 2, [s3] * 2, True, "silu", 0, 1)
    op = hpu.mixture_of_experts.fp8_fused_weights
    assert error(torch.compile(lambda: op(*args), backend="hpu_backend")(), expected) < 0.06
    assert error(call(op, *args), expected) > 0.5
    with pytest.raises(RuntimeError, match="must be 0-dim"):
        op(*inputs, sx[None], *args[6:])


def test_dynamic_moe():
    sx, s12, s3 = (torch.rand(n, 1, device="hpu") + 0.1 for n in (3, 12, 8))
    inputs, expected = moe_case(sx, s12, s3)
    args = (*inputs, sx, [s12[:, 0]] * 2, [s3[:, 0]] * 2, True, "silu", 0, 1)
    assert error(call(hpu.mixture_of_experts.fp8_fused_weights_dynamic, *args), expected) < 0.06


def test_blockwise_moe():
    def spread(scale, rows, columns):
        return scale.repeat_interleave(4, 0).repeat_interleave(4, 1)[:rows, :columns].float()

    s12, s3 = ((torch.rand(n, 2, device="hpu") + 0.1).bfloat16() for n in (3, 2))
    (x8, *inputs), expected = moe_case(device(1.0), spread(s12, 12, 8), spread(s3, 8, 6))
    args = (x8.bfloat16(), *inputs, [s12] * 2, [s3] * 2, 4, True, "silu", 0, 1)
    assert error(call(hpu.mixture_of_experts.fp8_fused_weights_blockwise, *args), expected) < 0.01
