"""Finds a model that masks or biases keys by their index, which means nothing in a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gaudi_compile.compat.trees import tree_leaves

KEYS = 53  # a number of keys that is no model's width


class KeyOrder(torch.overrides.TorchFunctionMode):
    """Watches a call that has ``KEYS`` keys, for a tensor with that axis that none of them made."""

    is_used = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        self.is_used |= _has_keys(result) and not _has_keys((args, kwargs))
        return result

    def lengthened(self, new: Tensor) -> Tensor:
        """Keys or values, as a cache would give them."""
        was_used, cached = self.is_used, new[:, :, :1].repeat(1, 1, KEYS, 1)
        self.is_used = was_used
        return cached


def _has_keys(values: object) -> bool:
    return any(isinstance(x, Tensor) and KEYS in x.shape for x in tree_leaves(values))
