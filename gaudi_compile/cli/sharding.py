"""Shards a command's model over several ranks, by transformers' own plans."""

from __future__ import annotations

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from gaudi_compile.compat import distributed
from gaudi_compile.distributed import shares
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import check_size


def count(ranks: int | None, has_weights: bool) -> int:
    """How many ranks share the model."""
    started = int(os.environ.get("WORLD_SIZE") or 1)
    size = started if ranks is None else check_size("--ranks", ranks)
    if size != started and (has_weights or started > 1):
        raise ConfigError(
            f"--ranks is {size}, but {started} started; use torchrun --nproc-per-node {size}, "
            "or --no-weights in one process"
        )
    return size


def join(size: int, config: Any, device: torch.device) -> None:
    """Start the process group, if the model can be shared out over ``size`` ranks."""
    shares.check(config, size, size)
    if torch.accelerator.current_accelerator() and device.type == "cpu":
        raise ConfigError("transformers shards onto the accelerator if there is one, not the CPU")
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            dist.init_process_group("gloo" if device.type == "cpu" else "hccl")
        else:
            distributed.pretend_to_be_first_of(size)
        atexit.register(dist.destroy_process_group)


def distributed_config(config: Any, size: int, strategy: str = "none") -> Any:
    """Tensor parallel, and unless only that is asked for, expert parallel if it has a plan."""
    from transformers.distributed import DistributedConfig

    if not hasattr(DistributedConfig, "ep_size"):
        raise ConfigError("several ranks need a newer transformers, such as 5.27")
    has_experts = bool(getattr(config.get_text_config(), "base_model_ep_plan", None))
    if strategy == "ep" and not has_experts:
        raise ConfigError("--parallel_strategy ep needs a model with a plan for its experts")
    return DistributedConfig(tp_size=size, ep_size=size if has_experts and strategy != "tp" else 1)


def shard_on_meta(model: Any, size: int) -> Any:
    """What ``from_pretrained`` does between building a model and reading its weights."""
    sizes = distributed_config(model.config, size)
    settings, _, meshes = model.prepare_distribute_model(sizes)
    return model.maybe_distribute_model(model, settings, meshes)
