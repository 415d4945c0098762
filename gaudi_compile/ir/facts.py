"""All that we record about a node. Outside ``ir/``, ``node.meta`` is used only through these."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import fx

from gaudi_compile.ir.roles import Argument, Role
from gaudi_compile.ir.spec import Spec

Value = TypeVar("Value")
Specs = Spec | tuple["Specs", ...] | None  # None: a result that is no tensor


def dotted(path: str) -> str:
    """``a._modules['b']`` is ``a.b``. Dynamo spells it with ``__dict__`` under an adapter."""
    step = r"(?:\._modules|(?:^|\.)__dict__\['_modules'\])\['([^']*)'\]"
    return re.sub(step, r".\1", path).lstrip(".")


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node came from."""

    module: str = ""
    module_type: str = ""
    source: str = ""
    checkpoint: int = 0  # the number of the checkpointed call that it is in, if it is in one

    @functools.cached_property
    def layer(self) -> str:
        """The outermost module that is an item of a list, such as ``model.layers.3``."""
        match = re.match(r"(.*?\.)??\d+(?=\.|$)", self.module)
        return match.group() if match else ""


class Fact(Generic[Value]):
    """Call it with a node to read it."""

    def __init__(self, key: str, default: Value) -> None:
        self.key, self._default = key, default
        KEYS.append(key)

    def __call__(self, node: fx.Node) -> Value:
        return node.meta.get(self.key, self._default)

    def is_known(self, node: fx.Node) -> bool:
        return self.key in node.meta

    def set(self, node: fx.Node, value: Value) -> None:
        node.meta[self.key] = value


KEYS: list[str] = []

result_specs = Fact[Specs]("spec", None)
origin = Fact("origin", Origin())
# Of an input.
role = Fact("role", Role())
# Of the output node: one for each output.
output_roles = Fact[tuple[Role, ...]]("output_roles", ())
# The place in Dynamo's graph that the node was captured from.
step = Fact[int | None]("step", None)
# Whether the result shares its first argument's storage in the user's code.
aliases = Fact("aliases", False)
# The result's axes by falling stride, if it is not contiguous in the user's code.
stride_order = Fact[tuple[int, ...] | None]("order", None)
# Whether the result's padding holds ordinary numbers.
finite = Fact("finite", False)
# Of a slice: whether its start is known not to be negative.
counts_from_front = Fact("counts_from_front", False)
# Of a `gradient` node: a graph of the op that it differentiates.
differentiated = Fact[fx.Graph | None]("differentiated", None)


def is_weight(node: fx.Node) -> bool:
    return role(node).is_weight


def argument_of(node: fx.Node) -> int:
    """Which of the call's arguments an input is."""
    found = role(node)
    assert isinstance(found, Argument), f"{node} is not an argument of the call"
    return found.index


def map_specs(found: Specs, function: Callable[[Spec], Spec]) -> Specs:
    if isinstance(found, tuple):
        return tuple(map_specs(each, function) for each in found)
    return found and function(found)
