"""For the tests of training: a step, stock and compiled, and the comparison of the two."""

import torch

import gaudi_compile

from helpers import TOLERANCE, assert_close, batch, compiled


def labelled(lengths, device="cpu", side="right", seed=0):
    inputs = batch(lengths, device, seed, side)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def step(model, inputs, **settings):
    """The loss, and each weight's gradient by its name."""
    model.zero_grad()
    loss = model(**inputs, **settings).loss
    loss.backward()
    names = ((name.removeprefix("_orig_mod."), x) for name, x in model.named_parameters())
    return {"loss": loss.detach()} | {name: x.grad for name, x in names}


def check_step(model, inputs, tolerance=TOLERANCE, options=None, **settings):
    """Returns the report."""
    stock = step(model, inputs, **settings)
    with gaudi_compile.record() as report:
        ours = step(compiled(model, **(options or {})), inputs, **settings)
    assert_close(ours, stock, tolerance)
    return report.to_dict()


def gradients(function, *args):
    """The results, and the arguments' gradients for a loss in which each entry counts otherwise."""
    args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    results = function(*args)
    results = [results] if torch.is_tensor(results) else list(results)
    tracked = [y for y in results if y.requires_grad]
    weights = [torch.arange(y.numel()).cos().reshape(y.shape).to(y) for y in tracked]
    trained = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    found = torch.autograd.grad(tracked, trained, weights, allow_unused=True)
    return [y.detach() for y in results], [y.requires_grad for y in results], found


def check_gradients(function, *args, tolerance=1e-4, **options):
    """Returns the report of the one graph."""
    with gaudi_compile.record() as report:
        ours = gradients(gaudi_compile.compile(function, **options), *args)
    assert_close(ours, gradients(function, *args), tolerance)
    (graph,) = report.to_dict()["graphs"]
    return graph


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings}
    return get_peft_model(model, LoraConfig(**settings))
