"""Stock models give the stock loss and gradients, from fused and bucketed programs."""

import hybrids
import pytest
import torch
from trainees import check_step, labelled, step, with_lora

import gaudi_compile

import zoo
from helpers import (
    assert_all_fused,
    assert_close,
    batch,
    by_default_on,
    compiled,
    has_transformers,
    heavy_ops,
    one_layer,
    opt_in,
    sample,
    watching,
)

FAMILIES = ("llama", "qwen3", "gemma2", "phi3", "gpt2", "mixtral", "deepseek_v3", "qwen3_5")
OTHERS = [name for name in (*zoo.FAMILIES, *hybrids.TYPES) if name not in FAMILIES]


def model_of(family, device):
    """In training mode, without dropout."""
    if family in hybrids.TYPES and not has_transformers("5.27"):
        pytest.skip("before 5.27, these models branch on their masks")
    settings = {"attn": "eager"} if family == "gemma2" else {}  # 5.9's default drops the soft cap
    model = (hybrids if family in hybrids.TYPES else zoo).tiny(family, **settings).train()
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name == "p"):
                setattr(module, name, 0.0)
    return model.to(device)


@pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel")
@pytest.mark.parametrize(
    "family",
    sample([*FAMILIES, *OTHERS], cpu=["gpt2", "gemma2", "qwen3_5"], emulator=["llama", "mixtral"]),
)
def test_batches_in_one_bucket_share_two_programs(family, device, poison):
    model = model_of(family, device)
    report = check_step(model, labelled([9, 21, 5], device))
    (graph,) = report["graphs"]
    assert graph["bucketed"] and not graph["refusals"], graph
    assert report["programs"] == 2

    inputs = labelled([27, 6, 10, 8], device, seed=1)
    with watching(device) as counts, gaudi_compile.record() as later:
        ours = step(compiled(model), inputs)
    assert_close(ours, step(model, inputs))
    assert (later.to_dict()["graphs"], later.to_dict()["programs"]) == ([], 0)
    if counts:
        assert (heavy_ops(counts), counts.recipes_compiled) == ([], 0)
        assert set(counts.left_recipe) <= {"full"}  # of the poison
        fused = graph["rewrites"]
        attention = 0 if family in ("gemma2", "gpt_oss") else fused.get("attention", 0)
        experts = 0 if family in ("gpt_oss", "nemotron_h") else fused.get("moe", 0)
        assert counts.fused["sdpa_recomp_bwd"] == attention
        assert counts.fused["rms_norm_backward"] == fused.get("rms_norm", 0)
        assert counts.fused["rotary_pos_embedding_backward"] == fused.get("rope", 0)
        assert counts.fused["mixture_of_experts_recomp_bwd"] == experts


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("family", "plain"),
    [
        ("gemma2", {"attention_backward": "soft cap"}),
        pytest.param(
            "gpt_oss", {"attention_backward": "sinks", "moe_backward": "biases"}, marks=opt_in
        ),
        pytest.param("nemotron_h", {"moe_backward": "relu2"}, marks=opt_in),
    ],
)
def test_what_the_card_has_no_backward_for_is_reported(family, plain):
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="gets no Gaudi kernel"):
        (graph,) = check_step(model_of(family, "hpu"), labelled([9, 5], "hpu"))["graphs"]
    said = {each["pattern"]: each["reason"] for each in graph["without_kernel"]}
    assert all(words in said[name] for name, words in plain.items())


@pytest.mark.parametrize("attn", sample(["sdpa", "eager"], cpu=["eager"], emulator=["sdpa"]))
def test_left_padding(attn, device, poison):
    check_step(one_layer(device, attn=attn).train(), labelled([9, 21, 5], device, "left"))


@by_default_on("emulator")
def test_packed_sequences_do_not_see_each_other(device, poison):
    ids = batch([19], device)["input_ids"]
    positions = torch.cat([torch.arange(n) for n in (7, 3, 9)])[None].to(device)
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids}
    report = check_step(one_layer(device).train(), inputs, use_cache=False)
    assert_all_fused(report, attention_backward=1)


@pytest.mark.parametrize("reentrant", sample([False, True], cpu=[False], emulator=[False]))
def test_checkpointing_with_lora_saves_only_what_passes_between_layers(reentrant, device, poison):
    def saved_bytes(model):
        sizes, weights = [], {x.data_ptr() for x in model.parameters()}
        note = lambda x: sizes.append(x.nbytes * (x.data_ptr() not in weights)) or x  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            compiled(model)(**inputs, use_cache=False)
        return sum(sizes)

    model, inputs = model_of("llama", device), labelled([9, 21], device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = with_lora(model)
    report = check_step(model, inputs, use_cache=False)
    assert_all_fused(report, attention_backward=2)
    assert len(report["graphs"]) == 1
    with watching(device) as counts:
        step(compiled(model), inputs, use_cache=False)
    assert not counts or counts.fused["sdpa_recomp_fwd"] == 2 * counts.fused["sdpa_recomp_bwd"]
    least = saved_bytes(model)
    model.gradient_checkpointing_disable()
    assert least < saved_bytes(model) / 2


@pytest.mark.parametrize("how", sample(["bf16", "autocast"], cpu=["bf16"], emulator=["autocast"]))
def test_in_bf16_gradients_are_as_near_to_fp32_as_stock(how, device):
    model, inputs = one_layer(device).train(), labelled([9, 21, 5], device)
    exact = {name: x.clone() for name, x in step(model, inputs).items()}
    model.to(torch.bfloat16 if how == "bf16" else torch.float32)

    def error(model):
        with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
            found = step(model, inputs)
        return max(((found[n] - x).norm() / x.norm()).item() for n, x in exact.items())

    with gaudi_compile.record() as report:
        assert error(compiled(model)) < 1.5 * error(model)
    assert_all_fused(report.to_dict(), attention_backward=1, rms_norm_backward=3, rope_backward=2)


@pytest.mark.codegen
@pytest.mark.not_on("emulator", reason="it is for the CPU's generated code")
@pytest.mark.parametrize("family", sample(FAMILIES, cpu=["mixtral"]))
def test_with_generated_code(family, device):
    check_step(model_of(family, device), labelled([9, 70, 5], device), use_cache=False)


@pytest.mark.codegen
@pytest.mark.parametrize("dtype", sample([torch.float32, torch.bfloat16], cpu=[torch.float32]))
def test_adapters_with_generated_code(dtype):
    model, inputs = with_lora(one_layer().train().to(dtype)), labelled([9, 70, 5], "cpu")
    check_step(model, inputs, *[2**-6] * (dtype == torch.bfloat16), use_cache=False)


@pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel")
@pytest.mark.emulator
def test_an_adapters_modules_have_the_names_that_torch_gives():
    model = with_lora(
        one_layer("hpu", "gemma2", attn="eager", layer_types=["full_attention"]).train()
    )
    (graph,) = check_step(model, labelled([9, 5], "hpu"))["graphs"]
    named = {refusal["module"] for refusal in graph["without_kernel"]}
    assert named == {"base_model.model.model.layers.0.self_attn"}


@by_default_on("cpu")
def test_a_plain_loop_with_accumulation_and_evaluation(device):
    def run(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
        for seed in range(2):
            model.train()
            losses = [model(**labelled([9 + n, 5], device, seed=seed)).loss for n in range(2)]
            for loss in losses:  # both forward passes came first
                loss /= 2
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                seen.append(model.eval()(**labelled([7, 8], device)).loss)
        return seen, model.state_dict()

    model = one_layer(device)
    model.compile(backend="gaudi")
    with gaudi_compile.record() as report:
        assert_close(run(model), run(one_layer(device)))
    assert report.to_dict()["programs"] == 3


@pytest.mark.lazy
@pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel")
def test_in_lazy_mode():
    model = one_layer("hpu", "mixtral").train()
    (graph,) = check_step(model, labelled([9, 5], "hpu"))["graphs"]
    assert graph["kernels"]["sdpa_recomp_bwd"] == 1
    assert [each["pattern"] for each in graph["without_kernel"]] == ["moe_backward"]
    check_step(model, labelled([11, 7], "hpu", seed=1))
