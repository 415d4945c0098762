"""The CPU target with its C++ kernels and Inductor's code, as users get it."""

import pytest

import zoo
from helpers import assert_all_fused, batch, check_generation, one_layer, opt_in, run_python, sample

pytestmark = pytest.mark.codegen


@pytest.mark.parametrize("family", sample(["llama", "gpt_oss", "deepseek_v3"], cpu=["gpt_oss"]))
def test_generated_code_is_right(family):
    # GPT-OSS's first layer has a window, sinks and experts. Only Llama has layers that share code.
    settings = {"layer_types": ["sliding_attention"]} if family == "gpt_oss" else {}
    model = zoo.tiny(family) if family == "llama" else one_layer("cpu", family, **settings)
    report = check_generation(model, batch([11, 3, 7]), 16)
    assert_all_fused(report, attention=model.config.num_hidden_layers)
    assert report["warnings"] == []


@opt_in
def test_a_bad_index_raises_and_does_not_abort_the_process():
    """An exception that escapes a parallel loop of generated code would end the process."""
    printed = run_python(
        """
        import torch
        from transformers import StaticCache
        from helpers import batch, compiled, one_layer

        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        model = one_layer(hidden_size=512)  # wide enough for its loops to be parallel
        ours, ids = compiled(model), batch([30] * 4)["input_ids"]

        def attempt(ids, cache):
            try:
                ours(ids, past_key_values=cache)
                print("returned")
            except (IndexError, RuntimeError) as error:
                print("raised" if "out of" in str(error) else error)

        def new_cache():
            cache = StaticCache(model.config, max_cache_len=40)
            cache.early_initialization(4, 2, 128, torch.float32, model.device)
            return cache

        cache = new_cache()
        attempt(ids, cache)
        attempt(ids, cache)
        attempt(ids + 256, new_cache())
        attempt(-ids, new_cache())
        """
    )
    assert printed.splitlines() == ["returned", "raised", "raised", "raised"]
