"""Defines a fused op from one class: its operands, its plain body, its shape and its examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any, ClassVar, Generic, Self, dataclass_transform

import torch
from torch import Tensor, fx
from typing_extensions import TypeVar

from gaudi_compile.compat.operators import OpOverload, check_size
from gaudi_compile.ir import Builder
from gaudi_compile.ir.facts import Specs
from gaudi_compile.ops.examples import Numbers

# What stands for a tensor: a node in a pass, a `Tensor` in a body or a lowering, or a `Spec`.
T = TypeVar("T", default=fx.Node)
Defined = TypeVar("Defined", bound=type["FusedOp[Any]"])

gaudi = torch.ops.gaudi
FUSED: dict[object, type[FusedOp[Any]]] = {}  # by op
BODIES: dict[object, Callable[..., Any]] = {}  # by op: those that a target may trace through

_library = torch.library.Library("gaudi", "FRAGMENT")
_SCHEMA_TYPES = {
    "T": "Tensor",
    "T | None": "Tensor?",
    "Sequence[T]": "Tensor[]",
    "Sequence[T | None]": "Tensor?[]",
    "int": "SymInt",
    "int | None": "int?",
    "Sequence[int]": "SymInt[]",
    "float": "float",
    "float | None": "float?",
    "bool": "bool",
    "str": "str",
    "torch.dtype": "ScalarType",
}


@dataclass(frozen=True, eq=False)
class FusedOp(Generic[T]):
    """One call of an op. A subclass's fields are the op's operands, in the order of its schema."""

    op: ClassVar[OpOverload]

    def body(self: Any) -> Tensor | list[Tensor]:
        """The op's specification in plain PyTorch. It returns new, contiguous tensors."""
        raise NotImplementedError

    def empty_result(self: Any) -> Tensor | list[Tensor]:
        raise NotImplementedError

    @staticmethod
    def examples(draw: Numbers) -> Iterable[FusedOp[Tensor]]:
        """Calls on which the schema, ``empty_result`` and ``body`` are checked to agree."""
        return []

    @classmethod
    def find(cls, graph: fx.Graph) -> list[fx.Node]:
        return graph.find_nodes(op="call_function", target=cls.op)

    @classmethod
    def of(cls, node: fx.Node) -> Self:
        assert node.target is cls.op, f"{node} does not call {cls.op}"
        return cls(*node.args, **node.kwargs)

    @classmethod
    def taking(cls, function: Callable[[Any], object]) -> Callable[..., Any]:
        """``function``, made to take the op's arguments as torch passes them."""
        return lambda *args, **kwargs: function(cls(*args, **kwargs))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional arguments, without those at the end that have their defaults."""
        given = [field for field in fields(self) if not field.kw_only]
        while given and self._has_default(given[-1]):
            given.pop()
        return tuple(getattr(self, field.name) for field in given)

    @property
    def keywords(self) -> dict[str, Any]:
        named = (f.name for f in fields(self) if f.kw_only and not self._has_default(f))
        return {name: getattr(self, name) for name in named}

    def _has_default(self, field: Field[object]) -> bool:
        value = getattr(self, field.name)
        return type(value) is type(field.default) and value == field.default

    def emit(self, b: Builder, like: Specs) -> fx.Node:
        return b.call(self.op, *self.arguments, like=like, **self.keywords)

    def store(self, node: fx.Node) -> None:
        """Make these the operands of an existing call."""
        node.args, node.kwargs = self.arguments, self.keywords


@dataclass_transform(frozen_default=True, eq_default=False)
def define(
    name: str, returns: str = "Tensor", can_be_traced: bool = True
) -> Callable[[Defined], Defined]:
    """Make the decorated class a dataclass, and the op ``torch.ops.gaudi.<name>``."""

    def register(cls: Defined) -> Defined:
        dataclass(frozen=True, eq=False)(cls)
        _library.define(f"{name}({', '.join(_formals(fields(cls)))}) -> {returns}")
        _library.impl(name, cls.taking(cls.body), "CompositeExplicitAutograd")
        torch.library.register_fake(f"gaudi::{name}", cls.taking(cls.empty_result), lib=_library)
        cls.op = getattr(gaudi, name).default
        FUSED[cls.op] = cls
        if can_be_traced:
            BODIES[cls.op] = cls.taking(cls.body)
        return cls

    return register


def _formals(operands: Sequence[Field[object]]) -> list[str]:
    def formal(field: Field[object]) -> str:
        default = "" if field.default is MISSING else f"={field.default}"
        return f"{_SCHEMA_TYPES[str(field.type)]} {field.name}{default}"

    named = [formal(field) for field in operands if field.kw_only]
    return [formal(field) for field in operands if not field.kw_only] + ["*"] * bool(named) + named


def summing_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def same_sizes(sizes: Sequence[int], others: Sequence[int]) -> None:
    """Raises unless they are equal, and tells a trace with symbolic sizes that they are."""
    for size, other in zip(sizes, others, strict=True):
        check_size(size == other)


def with_gradient_of_body(cls: Defined) -> Defined:
    """For an op that Dynamo's own graph holds, which autograd may then run by itself."""

    def keep(ctx: Any, inputs: Sequence[object], output: object) -> None:
        ctx.places = [at for at, x in enumerate(inputs) if isinstance(x, Tensor)]
        ctx.others = [None if at in ctx.places else x for at, x in enumerate(inputs)]
        ctx.save_for_backward(*(inputs[at] for at in ctx.places))

    def backward(ctx: Any, cotangents: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        def body(*tensors: Tensor) -> object:
            given = dict(zip(ctx.places, tensors, strict=True))
            return cls(*(given.get(at, x) for at, x in enumerate(ctx.others))).body()

        pull = torch.func.vjp(body, *ctx.saved_tensors)[1]
        found = dict(zip(ctx.places, pull(cotangents), strict=True))
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    torch.library.register_autograd(cls.op, backward, setup_context=keep, lib=_library)
    return cls
