"""What some traffic will cost a language model: memory, and programs to build."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from gaudi_compile.compat.distributed import local
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.compiler.bucketing import Warmed, turn_ladders
from gaudi_compile.compiler.buckets import (
    batch_ladder,
    has_default_lengths,
    length_ladder,
    prompt_ladder,
)
from gaudi_compile.integrations.traffic import positions
from gaudi_compile.options import MAX_SIZE, Options
from gaudi_compile.quant.tensor import Fp8Tensor
from gaudi_compile.quant.wrapper import bytes_held
from gaudi_compile.tools.warmup.requests import bottom, rungs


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
    """With a mask and without. Sliding windows and a large batch's finer rungs add some."""
    top, ladder = prompt_ladder(options)(length), length_ladder(options)
    final = min(max(top + new_tokens, options.max_length or 0), positions(config) or MAX_SIZE)
    new, context = turn_ladders(options, Warmed((batch,), (top,), final, final))
    prefills = len(list(rungs(new if has_default_lengths(options) else ladder, 2, top)))
    contexts = list(rungs(context, 2, final))
    turns = sum(bottom(new, new(n)) < rows for n in rungs(new, 2, top) for rows in contexts)
    loops = (1 + options.decode_loop) * (new_tokens > 1)
    steps = len(list(rungs(ladder, 2, final - 1))) * loops
    # A prompt of one token has a graph of its own, and so has what follows it.
    return 2 * (prefills + turns + steps) + 1 + loops + len(list(rungs(new, 2, top)))
