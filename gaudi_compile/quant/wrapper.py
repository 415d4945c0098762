"""The base of the tensors that behave as floating-point values and hold them in some other way.

An op for which the class has a rule gives another such tensor, with exactly the same values. Any
other op sees the plain values, and writing in place is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, fx

from gaudi_compile.compat.operators import OpOverload, schema_of
from gaudi_compile.compat.tensors import NO_TORCH_FUNCTION
from gaudi_compile.compat.trees import tree_map_only
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ops import FusedOp

aten = torch.ops.aten
REPORTABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# A rule takes the op and its arguments. It returns None if the result has to be plain.
Rule = Callable[..., Tensor | Sequence[Tensor] | None]
_Rule = TypeVar("_Rule", bound=Rule)
# Inference mode delivers these whole; elsewhere they arrive as the ops that have rules.
_COMPOSITE = {aten.to, aten.contiguous, aten.reshape, aten.narrow, aten.flatten, aten.mT}
_COMPOSITE |= {aten.repeat_interleave, aten.type_as, aten.view_as, aten.chunk}


class Wrapper(Tensor):
    HELD_IN: ClassVar[str]  # for messages
    RULES: ClassVar[dict[OpOverload, list[Rule]]]

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __init__(self, *args: object, **kwargs: object) -> None:
        """``__new__`` has done everything."""

    @classmethod
    def rule(cls, *ops: OpOverload) -> Callable[[_Rule], _Rule]:
        def register(rule: _Rule) -> _Rule:
            for op in ops:
                cls.RULES.setdefault(op, []).append(rule)
            return rule

        return register

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind is not cls and issubclass(kind, cls) for kind in types):
            return NotImplemented
        if func.overloadpacket in _COMPOSITE:
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares its base's version counter, which an inference tensor cannot have.
            with torch.inference_mode(False), torch.no_grad():
                return cls._run(func, args, kwargs)
        return cls._run(func, args, kwargs)

    @classmethod
    def _run(cls, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
        for rule in cls.RULES.get(func, ()):
            result = rule(func, *args, **kwargs)
            if result is not None:
                return result

        def refuse(tensor: Wrapper) -> None:
            raise GaudiCompileError(
                f"{func} would write into a tensor that is held in {tensor.HELD_IN}; "
                "replace the tensor, or work on its dequantize()"
            )

        for position, argument in enumerate(schema_of(func).arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                target = args[position] if position < len(args) else kwargs.get(argument.name)
                tree_map_only(Wrapper, refuse, target)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


class PackedTensor(Wrapper):
    """A weight format: a few plain tensors, and the op that makes the values of them.

    A graph takes the parts in the tensor's place, and lowerings fold that op into their kernels.
    """

    is_turned = False  # the op gives the values with their last two axes swapped

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        raise NotImplementedError

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.__tensor_flatten__()[0]}

    def unpacking(self, parts: dict[str, fx.Node]) -> FusedOp:
        raise NotImplementedError

    def laid_out(self, is_transposed: bool) -> Self:
        """As the card's kernels read it. A transposed weight ends in the axes ``in``, ``out``."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Tensor:
        # Dynamo cannot take a sliced view of a subclass as an input with dynamic sizes, and a
        # cropped cache is one. Detached, it still shares memory but is not recorded as a view.
        return Tensor.__getitem__(self, index).detach()


def as_a_swap(func: OpOverload, x: Wrapper, order: Sequence[int]) -> Tensor | None:
    """A rule for ``permute``, if it swaps the last two axes."""
    is_swap = [axis % x.ndim for axis in order] == [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return type(x).__torch_dispatch__(aten.transpose.int, (), (x, -2, -1)) if is_swap else None


def bytes_held(tensor: Tensor) -> int:
    parts = tensor.parts.values() if isinstance(tensor, PackedTensor) else [tensor]
    return sum(part.numel() * part.dtype.itemsize for part in parts)
