"""Finds a model that masks or biases keys by their index, which means nothing in a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.compat.trees import tree_leaves

KEYS = 53  # a number of keys that is no model's width


class KeyOrder(torch.overrides.TorchFunctionMode):
    """Watches a call with ``KEYS`` keys, for a tensor of that length that is not made from them."""

    def __init__(self) -> None:
        self.is_used, self._from_keys = False, WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, given = func(*args, **kwargs or {}), _tensors((args, kwargs))
        if any(x in self._from_keys or KEYS in x.shape for x in given):
            self._from_keys.update(dict.fromkeys(_tensors(result)))
        elif func not in (torch.zeros, torch.empty):
            self.is_used |= any(KEYS in x.shape for x in _tensors(result))
        return result

    def lengthened(self, new: Tensor) -> Tensor:
        """Keys or values, as a cache would give them."""
        first = new[:, :, :1]
        self._from_keys[first] = None
        return first.repeat(1, 1, KEYS, 1)


def _tensors(values: object) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]
