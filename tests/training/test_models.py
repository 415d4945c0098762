"""Stock models give the stock loss and gradients, from fused and bucketed programs."""

import hybrids
import pytest
from trainees import check_step, labelled, step

import gaudi_compile

import zoo
from helpers import assert_close, compiled, heavy_ops, sample, watching

FAMILIES = ("llama", "qwen3", "gemma2", "phi3", "gpt2", "mixtral", "deepseek_v3", "qwen3_5")
OTHERS = [name for name in (*zoo.FAMILIES, *hybrids.TYPES) if name not in FAMILIES]


def model_of(family, device):
    """In training mode, without dropout."""
    model = (hybrids if family in hybrids.TYPES else zoo).tiny(family).train()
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
        assert (heavy_ops(counts), counts.recipes_compiled, counts.left_recipe) == ([], 0, {})
