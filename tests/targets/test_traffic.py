"""A decode step copies no cache and no weight, and a prompt's mask is smaller than its scores."""

import pytest
import torch
import torch.nn.functional as F

import gaudi_compile
from gaudi_compile import GaudiCompileWarning
from gaudi_compile.emulator import machine
from gaudi_compile.emulator.ops import KERNELS
from gaudi_compile.quant.tensor import Fp8Tensor

import zoo
from helpers import (
    assert_close,
    assert_same_generation,
    batch,
    check_generation,
    compiled,
    generate,
    one_layer,
    opt_in,
    randn,
    sample,
)

pytestmark = pytest.mark.emulator


@pytest.fixture
def gaudi3(monkeypatch):
    monkeypatch.setattr(machine, "installed", machine.current()._replace(chip="gaudi3"))


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of a kernel, by its name."""
    seen = {name: [] for name in KERNELS}
    for name, kernel in list(KERNELS.items()):

        def run(call, name=name, kernel=kernel):
            seen[name].append(call)
            return kernel.run(call)

        monkeypatch.setitem(KERNELS, name, kernel._replace(run=run))
    return seen


def gpt_oss():
    return zoo.tiny("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])


BUILDS = {
    "padding": one_layer,
    "sinks": gpt_oss,
    "alibi": lambda: zoo.tiny("mpt", n_layers=1),
    "long window": lambda: one_layer("cpu", "mistral", sliding_window=64),
}


def addresses(tensors):
    return {x.untyped_storage().data_ptr() for x in tensors}


@pytest.mark.parametrize("case", sample(BUILDS, emulator=["sinks"]))
@pytest.mark.filterwarnings("ignore:.*hang a Gaudi 2")
def test_left_padding_and_sinks_build_no_mask_and_a_step_reads_its_cache_in_place(calls, case):
    stock, inputs = BUILDS[case]().to("hpu"), batch([20, 11, 1], "hpu")
    model = compiled(stock)
    with torch.no_grad():  # the rows of padding too
        assert_close(model(**inputs).logits, stock(**inputs).logits)
    prompt = calls["sdpa_recomp_fwd"][-1]
    assert prompt.is_causal and prompt.attention_mask is None

    ours = generate(model, inputs, 3)
    assert_same_generation(ours, generate(stock, inputs, 3))
    step, layer = calls["sdpa_recomp_fwd"][-1], ours.past_key_values.layers[0]
    assert addresses([step.v]) == addresses([layer.values])
    assert addresses([step.k]) == addresses([layer.keys]) or step.k.shape[-1] == 1


def test_a_mask_that_is_not_causal_is_left_whole(calls):
    def attend(q, is_token):
        position = torch.arange(q.shape[2], device=q.device)
        one_ahead = position <= position[:, None] + 1
        return F.scaled_dot_product_attention(q, q, q, one_ahead & is_token[:, None, None])

    q, is_token = randn(2, 2, 9, 8, device="hpu"), torch.ones(2, 9, dtype=torch.bool, device="hpu")
    assert_close(gaudi_compile.compile(attend)(q, is_token), attend(q, is_token))
    assert calls["sdpa_recomp_fwd"][-1].attention_mask.shape[-2:] == (32, 32)


@pytest.mark.parametrize(("first", "rows"), [(0, 1), (2, 32)])
def test_a_mask_that_is_the_same_for_all_queries_has_one_row(calls, first, rows):
    def attend(q, is_token):
        sees = torch.arange(q.shape[2], device=q.device)[:, None] >= first
        return F.scaled_dot_product_attention(q, q, q, sees & is_token[:, None, None])[:, :, 2:]

    q, is_token = randn(2, 2, 9, 8, device="hpu"), randn(2, 9, device="hpu") > -0.5
    assert_close(gaudi_compile.compile(attend)(q, is_token), attend(q, is_token))
    assert calls["sdpa_recomp_fwd"][-1].attention_mask.shape[-2:] == (rows, 32)


def test_clamped_experts_stay_off_the_kernel_that_hangs_a_gaudi_2(calls):
    with pytest.warns(GaudiCompileWarning, match="hang a Gaudi 2"):
        check_generation(gpt_oss().to("hpu"), batch([5], "hpu"), 1)
    assert not calls["mixture_of_experts"]


def test_from_pretrained_lays_experts_out_with_no_second_copy(gaudi3, calls, tmp_path):
    stock, inputs = gpt_oss(), batch([5], "hpu")
    stock.save_pretrained(tmp_path)
    loaded = gaudi_compile.from_pretrained(tmp_path).to("hpu")
    assert_close(loaded.state_dict(), stock.to("hpu").state_dict(), 0)
    assert check_generation(loaded, inputs, 1)["warnings"] == []
    call, experts = calls["mixture_of_experts"][-1], loaded.model.layers[0].mlp.experts
    assert addresses([*call.w12, *call.w3]) == addresses([experts.gate_up_proj, experts.down_proj])

    model = compiled(stock)
    with pytest.warns(GaudiCompileWarning, match="copied once"):
        generate(model, inputs, 2)
    prefill, step = calls["mixture_of_experts"][-2:]
    assert addresses(prefill.w12) == addresses(step.w12)
    stock.model.layers[0].mlp.experts.down_proj.data.mul_(3)
    assert_same_generation(generate(model, inputs, 2), generate(stock, inputs, 2))


@opt_in
def test_experts_that_are_stored_in_by_out_are_read_where_they_lie(calls):
    model = zoo.tiny("llama4_text").to("hpu")
    with torch.no_grad():
        assert_close(compiled(model)(**batch([5], "hpu")).logits, model(**batch([5], "hpu")).logits)
    call = calls["mixture_of_experts"][-1]
    assert not call.permuted_weights and addresses(call.w12) <= addresses(model.parameters())


@pytest.mark.parametrize(
    ("scale_shape", "block"), [((), None), ((300,), None), ((3, 2), (128, 128))]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.07)])
def test_a_step_does_not_expand_a_stored_fp8_weight(calls, scale_shape, block, dtype, tolerance):
    layer = torch.nn.Linear(200, 300, dtype=dtype).to("hpu")
    data, scale = randn(300, 200).to(torch.float8_e4m3fn), torch.rand(scale_shape) * 0.05 + 0.01
    held = Fp8Tensor(data.to("hpu"), scale.to("hpu"), dtype, fp8_max=240.0, block=block)
    layer.weight = torch.nn.Parameter(held, requires_grad=False)
    x = randn(3, 1, 200, device="hpu", dtype=dtype)
    with torch.no_grad():
        assert_close(gaudi_compile.compile(layer)(x), layer(x), tolerance)
    assert addresses([calls["fp8_gemm_v2"][-1].B]) == addresses([held.qdata])
    assert not calls["cast_from_fp8"]
