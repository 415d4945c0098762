"""Weights that a model holds as ``[in, out]``, and that quantizers store as linear layers.

transformers has no step that turns those round, so it is done before it gets them.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.quant.checkpoint.contents import Contents
from gaudi_compile.quant.checkpoint.weights import is_conv1d, weights_of

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def state_for(stock: Any, config: Any, contents: Contents) -> dict[str, Tensor]:
    state = dict(contents.tensors())
    blocks = [found[1] for found in map(_FIRST_EXPERT.fullmatch, contents.packed) if found]
    turns_conv1d = contents.scheme is not None and contents.scheme.method in ("gptq", "awq")
    if not blocks and not turns_conv1d:
        return state
    with torch.device("meta"):
        blank = stock(copy.deepcopy(config))
    turned = [weight for weight in weights_of(blank) if weight.is_transposed]
    if turns_conv1d:
        names = {weight.name for weight in turned if is_conv1d(weight.module)}
        names |= {name.removeprefix(f"{blank.base_model_prefix}.") for name in names}
        state |= {key: state[key].T for key in names & contents.packed.keys()}
    # Experts with biases interleave gate and up.
    stacks = [w for w in turned if w.is_of_experts and not hasattr(w.module, "down_proj_bias")]
    for block in blocks if stacks else ():
        for name, parts in _PARTS.items():
            keys = [[f"{block}.{n}.{p}.weight" for n in range(len(stacks[0].shard))] for p in parts]
            if all(key in state for each in keys for key in each):
                halves = [torch.stack([state.pop(key) for key in each]) for each in keys]
                state[f"{block}.{name}"] = torch.cat(halves, 1).mT
    return state


def one_by_one(key: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The inverse, for a stack of experts."""
    block, _, name = key.rpartition(".")
    for number in range(len(stack)):
        matrix = stack[number].mT
        rows = len(matrix) // len(_PARTS[name])
        for place, part in enumerate(_PARTS[name]):
            yield f"{block}.{number}.{part}.weight", matrix[place * rows : (place + 1) * rows]
