"""What some traffic will cost a language model: memory, and programs to build."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from gaudi_compile.compat.distributed import local
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.compiler.buckets import batch_ladder, has_default_lengths, length_ladder
from gaudi_compile.options import Options
from gaudi_compile.quant.tensor import Fp8Tensor
from gaudi_compile.quant.wrapper import bytes_held
from gaudi_compile.tools import warmup


def _item_size(tensor: torch.Tensor) -> int:
    return 1 if isinstance(tensor, Fp8Tensor) else tensor.dtype.itemsize


def weight_bytes(weights: Iterable[torch.Tensor]) -> int:
    """Of this rank's share."""
    return sum(map(bytes_held, map(local, weights)))


def cache_bytes(cache: Any, options: Options, batch: int, length: int) -> int:
    """Of the slabs at their largest buckets, given a cache that was filled at any size."""
    total, ladder = 0, length_ladder(options)
    for layer in getattr(cache, "layers", ()):
        window = getattr(layer, "sliding_window", None)
        rows = min(length, window + 1) if window else max(length, (options.max_length or 0) + 1)
        for held in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if held is not None and held.ndim == 4:
                total += ladder(rows) * held.shape[1] * held.shape[3] * _item_size(held)
        states = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
        total += sum(x[0].nbytes for x in tree_leaves(states) if x is not None)
    return total * batch_ladder(options)(batch)


def warmup_programs(options: Options, config: Any, batch: int, length: int, new_tokens: int) -> int:
    """One for each bucket that warm-up's requests visit, with a mask and without. Sliding windows
    add some that this does not count."""
    ladder, visited = length_ladder(options), set()
    reserved = ladder(length) + new_tokens if has_default_lengths(options) else 0
    for request in warmup.requests_for(options, config, [batch], [length], new_tokens):
        total = request.length
        while total < request.length + request.new_tokens:
            is_step = total > request.length
            slab = ladder(max(total, (options.max_length or 0) + 1, reserved))
            columns = ladder(total) if request.is_padded or not is_step else None
            visited.add((request.is_padded, is_step, total == 1, slab, columns))
            total = (ladder(total) if is_step else total) + 1
    return len(visited)
