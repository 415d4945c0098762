"""The decorator, and the example that shows it."""

import runpy
from pathlib import Path

import pytest
import torch

import gaudi_compile

from helpers import assert_close, randn


def programs_for(function, lengths):
    with gaudi_compile.record() as report:
        for length in lengths:
            x = randn(2, length, 4)
            assert_close(function(x), x.cumsum(1))
    return report.to_dict()["programs"]


def test_bare():
    @gaudi_compile.compile
    def running_total(x):
        """Sums."""
        return x.cumsum(1)

    assert (running_total.__name__, running_total.__doc__) == ("running_total", "Sums.")
    assert programs_for(running_total, (3, 5, 9)) == 1


def test_with_options_on_a_method():
    class Totals:
        axis = 1

        @gaudi_compile.compile(bucket_size=4)
        def running(self, x):
            return x.cumsum(self.axis)

    assert programs_for(Totals().running, (3, 4, 5, 9)) == 3


def test_the_same_function_with_other_options_uses_them():
    def running_total(x):
        return x.cumsum(1)

    assert programs_for(gaudi_compile.compile(running_total, bucket_size=64), (3, 5)) == 1
    assert programs_for(gaudi_compile.compile(running_total, bucket_size=4), (3, 5)) == 2


def test_something_that_cannot_be_called():
    with pytest.raises(TypeError, match="a function or a module, not int"):
        gaudi_compile.compile(64)


def test_torchs_modes_are_accepted():
    function = torch.compile(lambda x: x.cumsum(1), backend="gaudi", mode="reduce-overhead")
    assert programs_for(function, (3,)) == 1


def test_the_custom_attention_example(capsys):
    example = Path(__file__).parents[1] / "examples" / "custom_attention.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 graph captured, 2 programs built" in printed
    assert "graph 1 (bucketed): 1 attention" in printed
