import textwrap

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from gaudi_compile.cli import app

from helpers import one_layer

_BLOCKS = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, fill):
            super().__init__()
            self.norm, self.out, self.fill = nn.RMSNorm(8), nn.Linear(8, 8), fill

        def forward(self, x, hidden):
            q = self.norm(x)
            scores = (q @ q.mT).masked_fill(hidden, self.fill)
            return self.out(scores.softmax(-1) @ q)  # </pre><script>alert(1)</script>

    class Stack(nn.Module):
        def __init__(self, fills, name="layers"):
            super().__init__()
            self.name = name
            self.add_module(name, nn.ModuleList(map(Block, fills)))

        def forward(self, x, hidden):
            for block in getattr(self, self.name):
                x = block(x, hidden)
            return x

    def inputs():
        return torch.randn(2, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def clean():
        print("chatter")
        return Stack([-torch.inf] * 2), inputs()

    def near_miss():
        return Stack([-torch.inf, -torch.inf, -1.0, -torch.inf]), inputs()

    def markup():
        return Stack([-1.0], name="<img src=x>[red]"), inputs()

    def broken():
        def function(x):
            x = x.sin()
            print("here")
            return x.cos()

        return function, {"x": torch.ones(3)}

    def raises():
        raise KeyError("no such thing")

    def returns_nothing():
        pass
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in a folder that holds blocks.py, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "blocks.py").write_text(textwrap.dedent(_BLOCKS))

    def run(*args, status=0):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a one-layer model whose words are w1 to w255."""
    folder = tmp_path_factory.mktemp("llama")
    one_layer().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(256)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)
    return folder
