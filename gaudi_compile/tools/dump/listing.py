"""Graphs as code to read, with shapes, and the difference between two such listings."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gaudi_compile.compat.operators import (
    OpOverload,
)
from gaudi_compile.ir import Origin, Spec, facts, origin
from gaudi_compile.ir.graphs import Name
from gaudi_compile.ir.nodes import op_name


class Line(NamedTuple):
    text: str
    origin: Origin


def full_op_name(node: fx.Node) -> str:
    """Such as ``aten.add`` or ``gaudi.attention``."""
    if isinstance(node.target, OpOverload):
        return f"{node.target.namespace}.{op_name(node)}"
    return op_name(node)


def type_of(node: fx.Node) -> str:
    """Our graphs have specs; a lowered one has fake tensors."""
    return _type(facts.result_specs(node) or node.meta.get("val"))


def _type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return str(Spec.of(value) if isinstance(value, torch.Tensor) else value)


def place_of(node: fx.Node) -> Origin:
    """An input belongs where it is first used."""
    return origin(min(node.users) if node.op == "placeholder" and node.users else node)


def lines(nodes: Iterable[fx.Node], notes: Mapping[str, str] | None = None) -> list[Line]:
    """``notes`` are comments for the ends of some lines, by the node's name."""
    ends = {name: f"  # {note}" for name, note in (notes or {}).items() if note}
    return [
        Line(
            _statement(node) + ends.get(node.name, ""),
            Origin() if node.op == "output" else place_of(node),
        )
        for node in nodes
    ]


def _statement(node: fx.Node) -> str:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: Name(source.name))
    if node.op == "output":
        return f"return {args[0]!r}"
    if node.op != "call_function":
        kind = "weight" if facts.is_weight(node) else "argument"
        return f"{node.name}: {type_of(node)} = {'constant' if node.op == 'get_attr' else kind}()"
    shown = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{node.name}: {type_of(node)} = {full_op_name(node)}({', '.join(shown)})"


def comment(text: str) -> str:
    """Stays one line, whatever a module or file is called."""
    return "# " + (text if text.isprintable() else ascii(text))


def code(listing: Iterable[Line]) -> str:
    """With a comment wherever the module or the source line changes."""
    text, last = [], Origin()
    for line, place in listing:
        if place != last and place != Origin():
            kind = place.module_type and f"({place.module_type})"
            text += ["", comment(" ".join(filter(None, [place.module, kind, place.source])))]
        text.append(line)
        last = place
    return "\n".join(text).lstrip("\n") + "\n"


def diff(before: Sequence[Line], after: Sequence[Line], names: tuple[str, str]) -> list[str]:
    """Nodes keep their names from pass to pass, so only what a pass touched shows."""
    old, new = ([line.text for line in listing] for listing in (before, after))
    return [] if old == new else list(difflib.unified_diff(old, new, *names, n=2, lineterm=""))


def within(listing: Iterable[Line], layers: Collection[str]) -> list[Line]:
    return [line for line in listing if line.origin.layer in layers]
