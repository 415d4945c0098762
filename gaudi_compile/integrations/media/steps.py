"""One call of a module or of a torch function, which can be put off and made inside a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor, nn

from gaudi_compile.compat import autocast
from gaudi_compile.compat.module_calls import Path
from gaudi_compile.compat.trees import TreeSpec, tree_flatten, tree_unflatten
from gaudi_compile.ops import gaudi

Function = Callable[..., object]
# The outputs that transformers' hooks are collecting: how many there are so far, of each kind.
Collected = tuple[tuple[str, int | tuple[int, ...]], ...]
Called = tuple[object, dict[str, list[object]]]  # a result, and what the hooks have added
_CONSTANTS = (int, float, str, torch.dtype, torch.device, torch.memory_format, slice, EllipsisType)


@dataclass(frozen=True, eq=False)
class Step:
    """``function`` takes the module, if there is one, and then the arguments."""

    function: Function
    module: nn.Module | None
    path: Path
    leaves: Sequence[object]
    tree: TreeSpec

    @classmethod
    def of(
        cls,
        function: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        module: nn.Module | None = None,
        path: Path = (),
    ) -> Step:
        return cls(function, module, path, *tree_flatten((tuple(args), dict(kwargs))))

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def is_plain(self) -> bool:
        """Whether its arguments are only tensors and constants, and no object such as a cache."""
        return all(x is None or isinstance(x, (Tensor, *_CONSTANTS)) for x in self.leaves)

    def is_count(self, leaf: object) -> bool:
        """A number that may follow the image, such as that of the patches in a segment."""
        takes_counts = self.module is not None or self.function is gaudi.attention
        return takes_counts and type(leaf) is int and leaf > 1

    @functools.cached_property
    def form(self) -> Hashable:
        """All of the call but its sizes."""

        def kind(x: object) -> Hashable:
            if isinstance(x, Tensor):
                return x.dtype, x.device, x.shape if isinstance(x, nn.Parameter) else x.ndim
            return int if self.is_count(x) else repr(x)

        leaves = tuple(map(kind, self.leaves))
        return self.function, self.path, self.tree, leaves, autocast.is_on()

    def arguments(self, leaves: Sequence[object]) -> tuple[tuple[object, ...], dict[str, object]]:
        return tree_unflatten(leaves, self.tree)


@functools.cache
def calling(collected: Collected) -> Function:
    """A step's function for a module."""
    from transformers.utils.output_capturing import _active_collector as collector

    def call(module: nn.Module, /, *args: object, **kwargs: object) -> Called:
        lists: dict[str, list[object]] = {k: [None] * n for k, n in collected if isinstance(n, int)}
        token = collector.set({**dict(collected), **lists})
        try:
            result = module(*args, **kwargs)
        finally:
            collector.reset(token)
        return result, {name: lists[name][n:] for name, n in collected if isinstance(n, int)}

    return call


def collector() -> dict[str, list[object] | set[int]]:
    """Dynamo cannot read transformers' context variable, so each step has one of its own."""
    from transformers.utils.output_capturing import _active_collector

    return _active_collector.context_var.get() or {}


def collected_so_far() -> Collected:
    return tuple(
        (name, len(held) if isinstance(held, list) else tuple(sorted(held)))
        for name, held in collector().items()
    )
