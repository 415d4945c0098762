"""A model's weights as formats see them: which are those of linear layers, and of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gaudi_compile.compat.distributed import is_dtensor, local, with_shard

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a weight of ``[in, out]``."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def _experts_in(module: nn.Module) -> int:
    down = getattr(module, "down_proj", None)
    return len(down) if isinstance(down, Tensor) and down.ndim == 3 else 0


@dataclass(frozen=True)
class Weight:
    """One parameter, with each module that holds it and its name there."""

    model: nn.Module
    holders: tuple[tuple[str, str], ...]

    @property
    def module_name(self) -> str:
        return self.holders[0][0]

    @property
    def name(self) -> str:
        return ".".join(filter(None, self.holders[0]))

    @property
    def module(self) -> nn.Module:
        return self.model.get_submodule(self.module_name)

    @property
    def shard(self) -> Tensor:
        return local(getattr(self.module, self.holders[0][1]))

    @property
    def is_of_experts(self) -> bool:
        return self.holders[0][1] in _EXPERT_WEIGHTS and bool(_experts_in(self.module))

    @property
    def is_transposed(self) -> bool:
        """Whether its last axes are ``in`` and ``out``."""
        module = self.module
        if not self.is_of_experts:
            return is_conv1d(module)
        if isinstance(said := getattr(module, "is_transposed", None), bool):
            return said
        gate_up, down = getattr(module, "gate_up_proj", None), module.get_parameter("down_proj")
        return gate_up is not None and gate_up.shape[1:] != (2 * down.shape[2], down.shape[1])

    @property
    def can_be_packed(self) -> bool:
        """Not a tied weight, and not a router's, where rounding would change the experts."""
        module = self.module
        if len(self.holders) > 1 or self.is_of_experts:
            return len(self.holders) == 1
        if self.holders[0][1] != "weight" or not (
            isinstance(module, nn.Linear) or is_conv1d(module)
        ):
            return False
        outputs, parents = getattr(module, "out_features", None), self.module_name.split(".")
        blocks = (self.model.get_submodule(".".join(parents[:end])) for end in (-1, -2))
        return not any(
            _experts_in(part) == outputs for block in blocks for part in block.children()
        )

    def replace(self, shard: Tensor, requires_grad: bool = False) -> None:
        old = getattr(self.module, self.holders[0][1])
        new = with_shard(old, shard) if is_dtensor(old) else shard
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad)
        for module, name in self.holders:
            setattr(self.model.get_submodule(module), name, new)


def weights_of(model: nn.Module) -> Iterator[Weight]:
    """Parameters and buffers, the largest first: the last ones then need little room to spare."""
    holders: dict[Tensor, list[tuple[str, str]]] = {}
    named = model.named_parameters(remove_duplicate=False), model.named_buffers()
    for name, tensor in (pair for pairs in named for pair in pairs):
        module, _, own = name.rpartition(".")
        holders.setdefault(tensor, []).append((module, own))
    ordered = [tuple(holders[tensor]) for tensor in sorted(holders, key=torch.numel, reverse=True)]
    return (Weight(model, each) for each in ordered)
