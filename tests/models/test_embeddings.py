"""Embedding and reranking with sentence-transformers."""

import pytest
import torch
import transformers
from towers import reinitialise, tokenizer

import gaudi_compile

from helpers import assert_all_fused, assert_close, compiled, heavy_ops, opt_in, sample, watching

library = pytest.importorskip("sentence_transformers")


def texts(*lengths):
    return [" ".join(f"w{2 + (n * length) % 200}" for n in range(length)) for length in lengths]


def embed(model, given):
    return model.encode(given, batch_size=4, convert_to_tensor=True)


def rerank(model, given):
    return model.predict([("w5 w6", text) for text in given], batch_size=4, convert_to_tensor=True)


def wrapped(model):
    return compiled(model)


def in_place(model):
    model.compile(backend="gaudi")
    return model


@pytest.mark.parametrize(
    "way",
    sample(
        [(embed, wrapped), (embed, in_place), (rerank, wrapped), (rerank, in_place)],
        cpu=[(rerank, wrapped)],
        emulator=[(embed, in_place)],
    ),
    ids=lambda way: "-".join(function.__name__ for function in way),
)
def test_mixed_lengths_share_one_program(way, device, tmp_path):
    use, compile = way
    config = transformers.BertConfig(
        vocab_size=256, hidden_size=32, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=48, num_labels=1,
    )  # fmt: skip
    reinitialise(transformers.BertForSequenceClassification(config)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    kind = library.SentenceTransformer if use is embed else library.CrossEncoder
    model, other = kind(str(tmp_path), device=device), texts(3, 12, 7, 9, 11, 2, 5)
    stock, ours = use(model, other), compile(model)
    with gaudi_compile.record() as report:
        use(ours, texts(4, 6, 10))
    assert_all_fused(report.to_dict(), attention=1)
    with gaudi_compile.record() as report, watching(device) as counts:
        assert_close(use(ours, other), stock)
    assert report.to_dict()["programs"] == 0
    assert counts is None or (heavy_ops(counts), counts.fused["sdpa_recomp_fwd"]) == ([], 2)


@pytest.mark.codegen
def test_gelu_is_as_near_as_float32_allows():
    x = torch.cat([torch.linspace(-9, 9, 4001), torch.tensor([1e30, -1e30, torch.inf, torch.nan])])
    with torch.no_grad():
        got = torch.compile(torch.nn.GELU(), backend="gaudi")(x)
    wanted = (x.double() * torch.special.ndtr(x.double())).float()
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=2e-6, equal_nan=True)


@opt_in
@pytest.mark.codegen
def test_a_published_model_gives_the_stock_embeddings():
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    given = ["A short one.", "The cat sat on the mat. " * 9, "Paris is in France."]
    with gaudi_compile.record() as report:
        assert_close(embed(compiled(model), given), embed(model, given), 1e-5)
    assert_all_fused(report.to_dict(), attention=6)
