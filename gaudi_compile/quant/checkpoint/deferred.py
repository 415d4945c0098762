"""A weight whose values are made only when they are needed.

transformers renames, stacks and shards a checkpoint's tensors as it loads them, and undoes that to
save. On these tensors its steps are only recorded. So we learn which parameter each one becomes,
and can then make one parameter at a time, on the host, whatever its format.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from gaudi_compile.compat.operators import OpOverload
from gaudi_compile.compat.tensors import wrapper_subclass
from gaudi_compile.compat.trees import tree_leaves, tree_map_only
from gaudi_compile.quant.wrapper import REPORTABLE, Rule, Wrapper, aten


class Deferred(Wrapper):
    """``make`` gives the values, on any device. ``keys`` name the tensors that they come from."""

    HELD_IN = "a file"
    RULES: ClassVar[dict[OpOverload, list[Rule]]] = {}

    make: Callable[[], Tensor]
    keys: tuple[str, ...]

    def __new__(
        cls,
        make: Callable[[], Tensor],
        keys: tuple[str, ...],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> Self:
        self = wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device(device))
        assert isinstance(self, cls)
        self.make, self.keys = make, keys
        return self

    def dequantize(self) -> Tensor:
        return self.make().to(self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.keys[0]}, shape={tuple(self.shape)})"


@Deferred.rule(aten.detach.default, aten.alias.default, aten.clone.default)
def _same(func: OpOverload, x: Deferred, **kwargs: object) -> Deferred:
    return Deferred(x.make, x.keys, x.shape, x.dtype, x.device)


@Deferred.rule(aten._to_copy.default)
def _to_copy(
    func: OpOverload,
    x: Deferred,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **kwargs: object,
) -> Deferred | None:
    wanted = dtype or x.dtype
    if wanted not in REPORTABLE:
        return None
    return Deferred(lambda: x.make().to(wanted), x.keys, x.shape, wanted, device or x.device)


@Deferred.rule(aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default)
@Deferred.rule(aten.transpose.int, aten.t.default, aten.permute.default, aten.view.default)
@Deferred.rule(aten.cat.default, aten.stack.default)
def _rearranged(func: OpOverload, *args: object) -> Deferred | None:
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    sources = [x for x in tensors if isinstance(x, Deferred)]
    if len(sources) < len(tensors):
        return None
    blanks = tree_map_only(Tensor, lambda x: torch.empty(x.shape, device="meta"), args)
    # Copies are not recorded, so what is made may not be contiguous.
    op = Tensor.reshape if func is aten.view.default else func

    def make() -> Tensor:
        return op(*tree_map_only(Deferred, lambda x: x.make(), args))

    keys = tuple(key for source in sources for key in source.keys)
    return Deferred(make, keys, func(*blanks).shape, sources[0].dtype, sources[0].device)


@Deferred.rule(aten.squeeze.default)
def _squeezed(func: OpOverload, x: Deferred) -> Tensor:
    """One axis at a time, for which every packed format has a rule."""
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return functools.reduce(Tensor.squeeze, reversed(ones), x.detach())


@Deferred.rule(aten.split.Tensor, aten.split_with_sizes.default)
def _split(func: OpOverload, x: Deferred, sizes: int | list[int], axis: int = 0) -> list[Tensor]:
    length = x.shape[axis]
    ends = range(sizes, length, sizes) if isinstance(sizes, int) else itertools.accumulate(sizes)
    bounds = itertools.pairwise([0, *(end for end in ends if end < length), length])
    pieces = (_rearranged(aten.slice.Tensor, x, axis, start, end) for start, end in bounds)
    return [piece for piece in pieces if piece is not None]
