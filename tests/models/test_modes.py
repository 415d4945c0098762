"""Autocast, inference mode, and weights that change after compiling."""

import pytest
import torch

import gaudi_compile

import zoo
from helpers import (
    assert_all_fused,
    assert_close,
    batch,
    by_default_on,
    check_generation,
    compiled,
    one_layer,
    opt_in,
)


@torch.no_grad()
def test_autocast():
    model, inputs = one_layer(), batch([9, 9])
    exact = model(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16), gaudi_compile.record() as report:
        ours, stock = compiled(model)(**inputs).logits, model(**inputs).logits
    assert ours.dtype == stock.dtype == torch.bfloat16
    assert (ours - exact).abs().mean() <= 1.25 * (stock - exact).abs().mean()
    assert_all_fused(report.to_dict(), attention=1)


@by_default_on("emulator")
def test_a_cache_from_inference_mode_is_appended_to_in_place_inside_and_outside_it(device):
    model, ids = one_layer(device), batch([8, 8], device)["input_ids"]
    ours = compiled(model)
    with torch.inference_mode():
        expected = model(ids).logits
        cache = ours(ids[:, :5]).past_key_values
    first = cache.layers[0].keys
    for at, mode in enumerate([torch.inference_mode, torch.inference_mode, torch.no_grad], 5):
        with mode():
            logits = ours(ids[:, at : at + 1], past_key_values=cache).logits
        assert_close(logits[:, 0], expected[:, at])
        assert cache.layers[0].keys.data_ptr() == first.data_ptr()


@by_default_on("cpu")
def test_output_follows_the_current_weights(device):
    model, inputs = one_layer(device), batch([6, 3], device)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert_all_fused(check_generation(model, inputs, 3), attention=1)
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    model.load_state_dict(one_layer(device, seed=1).state_dict())
    assert check_generation(model, inputs, 3)["programs"] == 0
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(-1)
    assert check_generation(model, inputs, 3)["programs"] == 0
    model.load_state_dict(one_layer(device, seed=2).state_dict(), assign=True)
    assert check_generation(model, inputs, 3)["programs"] == 0


@opt_in
def test_a_lora_adapter_toggled_swapped_and_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model, inputs = peft.get_peft_model(one_layer(), config), batch([6, 3])
    model.add_adapter("other", config)
    model.eval()
    assert_all_fused(check_generation(model, inputs, 2), attention=1)
    with gaudi_compile.record() as report:
        with model.disable_adapter():
            check_generation(model, inputs, 1)
        model.set_adapter("other")
        check_generation(model, inputs, 1)
        model.merge_adapter()
        check_generation(model, inputs, 1)
    assert_all_fused(report.to_dict(), attention=1)


@by_default_on("emulator")
@torch.no_grad()
def test_a_token_id_out_of_range_raises_as_stock_does(device):
    model = one_layer(device)
    for call in (model, compiled(model)):
        for token in (zoo.VOCAB_SIZE, -1):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                call(torch.tensor([[1, token, 2]], device=device))


@opt_in
def test_a_renamed_copy_of_an_attention_class_fuses():
    model = one_layer()
    attention = model.model.layers[0].self_attn
    attention.__class__ = type("Mixer", (torch.nn.Module,), {"forward": type(attention).forward})
    assert_all_fused(check_generation(model, batch([6, 3]), 1), attention=1, rope=2, kv_append=2)
