"""Each way of asking for this backend reaches it, and no other backend is affected."""

import threading

import pytest
import torch

import gaudi_compile
from gaudi_compile import hooks
from gaudi_compile.compat import backends, frames

from helpers import assert_all_fused, assert_same_generation, batch, generate, one_layer, run_python


def in_place(model):
    model.compile(backend="gaudi")
    return model


def forward_only(model):
    model.forward = torch.compile(model.forward, backend="gaudi")
    return model


@pytest.mark.parametrize("compile", [gaudi_compile.compile, in_place, forward_only])
def test_generate_is_compiled(compile, device):
    model, inputs = one_layer(device), batch([6, 3], device)
    stock = generate(model, inputs, 1)
    with gaudi_compile.record() as report:
        assert_same_generation(generate(compile(model), inputs, 1), stock)
    assert_all_fused(report.to_dict(), attention=1)


def test_the_snippet_needs_no_import_of_the_package():
    printed = run_python(
        """
        import sys, torch, zoo

        model = zoo.tiny("llama", num_hidden_layers=1)
        ids = torch.tensor([[5, 9, 17]])
        stock = model.generate(ids, max_new_tokens=3)
        assert "gaudi_compile" not in sys.modules
        model = torch.compile(model, backend="gaudi")

        package = sys.modules["gaudi_compile"]
        import instruments

        instruments.plain_cpu()
        with package.record() as report:
            assert torch.equal(model.generate(ids, max_new_tokens=3), stock)
        print([graph["rewrites"]["attention"] for graph in report.to_dict()["graphs"]])
        """
    )
    assert printed == "[1, 1]\n"


def test_the_package_works_without_transformers():
    printed = run_python(
        """
        import sys
        sys.modules["transformers"] = None  # importing it now raises
        import torch, gaudi_compile, instruments

        instruments.plain_cpu()
        print(gaudi_compile.compile(lambda x: x + 1)(torch.ones(2)).tolist())
        """
    )
    assert printed == "[2.0, 2.0]\n"


@pytest.mark.emulator
@pytest.mark.parametrize("transformers_first", [True, False])
def test_transformers_does_not_swap_the_backend_for_hpu_backend(transformers_first):
    printed = run_python(
        f"""
        import torch
        stock_compile = torch.compile
        import gaudi_compile
        from gaudi_compile import emulator
        from gaudi_compile.integrations import transformers_compile

        # The emulator is part of the package, so the import's hook is held back and run by hand.
        hook, transformers_compile.install = transformers_compile.install, lambda: None
        emulator.install("gaudi2")
        if not {transformers_first}:
            hook()
        from transformers.utils import is_torch_hpu_available
        assert is_torch_hpu_available()
        if {transformers_first}:
            hook()
        assert torch.compile is not stock_compile

        x = torch.ones(2, 3, device="hpu")
        for compile in (
            lambda f: torch.compile(f, backend="gaudi"),
            torch.compile(backend="gaudi"),
            gaudi_compile.compile,
            lambda f: torch.compile(f, backend="aot_eager"),
        ):
            torch.compiler.reset()
            with gaudi_compile.record() as report, emulator.count() as counts:
                compile(lambda x: x.sin())(x)
            print(len(report.to_dict()["graphs"]), counts.recipes_run > 0)
        """
    )
    assert printed.splitlines() == ["1 True", "1 True", "1 True", "0 True"]


def test_generate_of_another_backends_module_is_untouched():
    model = one_layer()
    assert torch.compile(model, backend="eager").generate == model.generate


def test_the_original_model_stays_uncompiled_even_while_the_wrapper_generates():
    model, inputs = one_layer(), batch([6, 3])
    reports = []

    def call_the_original():
        with gaudi_compile.record() as report, torch.no_grad():
            model(**inputs)
        reports.append(report.to_dict())

    def from_another_thread(ids, scores):
        thread = threading.Thread(target=call_the_original)
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(gaudi_compile.compile(model), inputs, 1, logits_processor=[from_another_thread])
    call_the_original()
    assert [report["graphs"] + report["reused_graphs"] for report in reports] == [[], []]


def test_a_hook_that_torch_no_longer_has_gives_a_warning(monkeypatch):
    monkeypatch.setattr(hooks, "HOOKS", {frames.install: hooks.HOOKS[frames.install]})
    monkeypatch.delattr("torch._dynamo.convert_frame.exceeds_recompile_limit")
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="lacks a hook.*limit of 8"):
        hooks.install()


def test_a_setting_of_dynamos_that_has_moved_gives_a_warning(monkeypatch):
    monkeypatch.setattr(frames, "_MISSES_NEW_DATA", True)
    monkeypatch.setattr(frames, "_SKIPS_TENSOR_GUARDS", "a_name_that_torch_lacks")
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="lacks a hook.*weight.data"):
        assert gaudi_compile.compile(lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]


def test_a_class_of_inductors_that_has_moved_gives_a_warning(monkeypatch):
    monkeypatch.delattr("torch._inductor.codegen.cpp.CppKernel")  # so Inductor itself cannot run
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="lacks a hook.*may not round"):
        backends._keeping_casts()
