import pytest
import torch

import gaudi_compile
from gaudi_compile import ConfigError
from gaudi_compile.options import Options


def test_none_means_the_default_and_lists_are_sorted():
    assert Options.parse({"bucket_size": None}) == Options.parse(None) == Options()
    assert Options.parse({"buckets": [64, 8, 64]}).buckets == (8, 64)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("bucket_size", value) for value in (0, -1, 1.5, True, "32", 2**40)),
        *(("buckets", value) for value in (32, [], "32", [8, 0], range(1, 10**9))),
        ("batch_buckets", [None]),
        ("max_length", 0),
        ("regional", "yes"),
        ("strict", 1),
        ("softmax_mode", "quick"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"{name} must"):
        Options.parse({name: value})


@pytest.mark.parametrize(
    "compile",
    [
        lambda options: gaudi_compile.compile(**options),
        lambda options: torch.compile(torch.sin, backend="gaudi", options=options),
        lambda options: torch.nn.ReLU().compile(backend="gaudi", options=options),
    ],
)
def test_an_unknown_option_is_found_at_once_and_the_nearest_is_named(compile):
    with pytest.raises(ConfigError, match="'bucketsize'; did you mean 'bucket_size'"):
        compile({"bucketsize": 32})


def test_an_unknown_mode():
    with pytest.raises(ConfigError, match="unknown mode 'fastest'"):
        torch.compile(torch.sin, backend="gaudi", mode="fastest")


def test_options_that_are_no_mapping():
    with pytest.raises(ConfigError, match="must be a dict"):
        Options.parse([("strict", True)])
