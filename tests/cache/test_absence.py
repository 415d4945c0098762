"""A trace may depend on something not being there, which Dynamo does not always guard."""

import collections
import math
import sys
import types

import pytest
import torch
from stored import restart
from torch import nn

import gaudi_compile


class Holder:
    pass


class Fallback:
    def __getattr__(self, name):
        return 1.0


def caught(error, read):
    def attempt(given):
        try:
            return read(given)
        except error:
            return 1.0

    return attempt


def put_key(given):
    given["gain"] = 3.0


def put_attribute(given):
    given.gain = 3.0


def a_module():
    return types.ModuleType("not_imported")


WAYS = {
    "a KeyError": (dict, caught(KeyError, lambda x: x["gain"]), put_key),
    "an ordered KeyError": (
        collections.OrderedDict,
        caught(KeyError, lambda x: x["gain"]),
        put_key,
    ),
    "a mapping's get": (collections.UserDict, lambda x: x.get("gain", 1.0), put_key),
    "get": (dict, lambda x: x.get("gain", 1.0), put_key),
    "a copy's pop": (dict, lambda x: dict(x).pop("gain", 1.0), put_key),
    "a default": (lambda: collections.defaultdict(float), lambda x: x.get("gain", 1.0), put_key),
    "truth": (dict, lambda x: 3.0 if x else 1.0, put_key),
    "a set": (set, lambda x: 3.0 if "gain" in x else 1.0, lambda x: x.add("gain")),
    "an IndexError": (list, caught(IndexError, lambda x: x[0]), lambda x: x.append(3.0)),
    "a __getattr__": (Fallback, lambda x: x.gain, put_attribute),
    "a parameter": (
        nn.ReLU,
        caught(AttributeError, lambda x: x.gain),
        lambda x: x.register_buffer("gain", torch.tensor(3.0)),
    ),
    "vars": (Holder, lambda x: vars(x).get("gain", 1.0), put_attribute),
    "in __dict__": (Holder, lambda x: 3.0 if "gain" in x.__dict__ else 1.0, put_attribute),
    "a ModuleDict": (
        nn.ModuleDict,
        lambda x: 3.0 if "a" in x else 1.0,
        lambda x: x.update({"a": nn.ReLU()}),
    ),
    **{
        f"{name} on {kind}": (make, read, put_attribute)
        for kind, make in {
            "an object": Holder,
            "a layer": nn.ReLU,
            "a module": a_module,
            "a class": lambda: type("Made", (), {}),
            "a function": lambda: lambda: None,
            "a tensor": lambda: torch.ones(2),
        }.items()
        for name, read in {
            "an AttributeError": caught(AttributeError, lambda x: x.gain),
            "getattr": lambda x: getattr(x, "gain", 1.0),
            "hasattr": lambda x: 3.0 if hasattr(x, "gain") else 1.0,
        }.items()
    },
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore")
def test_what_has_appeared_is_seen(way, tmp_path):
    if way == "an AttributeError on a tensor" and torch.__version__ < "2.12":
        pytest.skip("Dynamo raises on it, whatever the backend")
    make, read, put = WAYS[way]
    given = make()
    for wanted in (1.0, 3.0):
        restart()
        ours = gaudi_compile.compile(lambda x, given: x * read(given), cache_dir=tmp_path)
        assert ours(torch.ones(2), given).tolist() == [wanted] * 2
        put(given)


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_has_been_imported_is_seen(tmp_path, monkeypatch):
    def scaled(x):
        return x * (math.pi if "not_imported" in sys.modules else 1.0)

    for _ in range(2):
        restart()
        assert torch.equal(
            gaudi_compile.compile(scaled, cache_dir=tmp_path)(torch.ones(2)), scaled(torch.ones(2))
        )
        monkeypatch.setitem(sys.modules, "not_imported", a_module())
