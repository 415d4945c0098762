"""transformers' ``Trainer``, with ``torch_compile_backend="gaudi"``."""

from pathlib import Path

import pytest
import torch
import transformers
from trainees import labelled, with_lora

import gaudi_compile

from helpers import assert_all_fused, assert_close, one_layer, opt_in


@pytest.fixture(autouse=True)
def fresh_accelerate():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(True)


def collate(rows):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, value)

    return {name: padded(name, -100 * (name == "labels")) for name in rows[0]}


def train(model, rows, folder, backend=None, **settings):
    """The losses of the steps and of the evaluations."""
    arguments = transformers.TrainingArguments(
        folder, torch_compile_backend=backend, use_cpu=True, logging_steps=1, report_to=[],
        disable_tqdm=True, remove_unused_columns=False, **settings,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collate, rows, rows[:3])
    trainer.train()
    log = trainer.state.log_history
    return torch.tensor([entry[k] for entry in log for k in ("loss", "eval_loss") if k in entry])


def short_rows():
    return [{name: x[0] for name, x in labelled([5 + n], seed=n).items()} for n in range(12)]


@pytest.mark.parametrize("with_adapter", [True, pytest.param(False, marks=opt_in)])
def test_it_follows_the_stock_run_and_saves_a_stock_checkpoint(with_adapter, tmp_path):
    from safetensors.torch import load_file

    def run(backend):
        torch.manual_seed(0)
        model, folder = (
            with_lora(one_layer()) if with_adapter else one_layer(),
            tmp_path / str(backend),
        )
        losses = train(
            model, short_rows(), folder, backend, max_steps=3, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, gradient_checkpointing=True, eval_strategy="steps",
            eval_steps=2, learning_rate=1e-2, optim="sgd",
        )  # fmt: skip
        (weights,) = folder.glob("checkpoint-3/*.safetensors")
        return losses, load_file(weights)

    stock = run(None)
    with gaudi_compile.record() as report:
        assert_close(run("gaudi"), stock)
    assert_all_fused(report.to_dict(), attention=1)
    assert report.to_dict()["graphs"][0]["rewrites"]["attention_backward"] == 1


@opt_in
def test_with_bf16(tmp_path):
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "bf16": True}
    stock = train(one_layer(), short_rows(), tmp_path, **settings)
    with gaudi_compile.record() as report:
        assert_close(train(one_layer(), short_rows(), tmp_path, "gaudi", **settings), stock, 0.05)
    assert_all_fused(report.to_dict(), attention_backward=1)


@opt_in
@pytest.mark.codegen
def test_lora_on_smollm2_follows_the_stock_loss_curve(tmp_path):
    from gaudi_compile.cli import calibration

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = Path(calibration.__file__).with_suffix(".txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    # Five passes over a few rows, so that the loss falls and a wrong gradient would show.
    parts = [ids[at * 60 : at * 60 + 20 + at * 7 % 40] for at in range(12)]
    rows = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in parts]

    def run(backend):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = with_lora(model, r=8, init_lora_weights=True, task_type="CAUSAL_LM")
        settings = {"max_steps": 30, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        return train(model, rows, tmp_path, backend, save_strategy="no", **settings)

    stock = run(None)
    with gaudi_compile.record() as report:
        ours = run("gaudi")
    assert len(ours) == 30 and stock[-5:].mean() < stock[:5].mean()
    torch.testing.assert_close(ours, stock, rtol=0.01, atol=0)
    assert_all_fused(report.to_dict(), attention_backward=30)
