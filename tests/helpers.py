"""What the tests share: running a thing twice, stock and compiled, and comparing."""

import torch

import gaudi_compile

import zoo

TOLERANCE = 1e-3


def batch(lengths, device="cpu", seed=0, side="left"):
    """Random prompts of the given lengths, padded to the longest."""
    width = max(lengths)
    rng = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, zoo.VOCAB_SIZE, (len(lengths), width), generator=rng)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, steps, **settings):
    return model.generate(
        **inputs, max_new_tokens=steps, return_dict_in_generate=True, output_logits=True, **settings
    )


def compiled(model, **options):
    return torch.compile(model, backend="gaudi", options=options)


def assert_same_generation(ours, stock):
    assert ours.sequences.tolist() == stock.sequences.tolist()
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


def assert_close(ours, stock, tolerance=TOLERANCE):
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=0)


def check_generation(model, inputs, steps, options=None, **settings):
    """Generate with both; return the report."""
    stock = generate(model, inputs, steps, **settings)
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, **(options or {})), inputs, steps, **settings)
    assert_same_generation(ours, stock)
    return report.to_dict()


def check_function(function, *args, tolerance=1e-4, **options):
    """Call with both; return the report of the one graph."""
    with torch.no_grad():
        stock = function(*args)
        with gaudi_compile.record() as report:
            ours = gaudi_compile.compile(function, **options)(*args)
    assert_close(ours, stock, tolerance)
    (graph,) = report.to_dict()["graphs"]
    return graph


def reasons(graph, pattern):
    return [refusal["reason"] for refusal in graph["refusals"] if refusal["pattern"] == pattern]


def randn(*sizes, device="cpu", dtype=torch.float32):
    return torch.randn(sizes).to(device, dtype)
