"""For ``explain --train``: one step on fake tensors, and the cost model's count of it."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import Annotated, Any

import torch

from gaudi_compile.cli import dry_run, estimates, tracing
from gaudi_compile.cli.bound import NOTE
from gaudi_compile.cli.dry_run import Priced
from gaudi_compile.cli.flags import flag
from gaudi_compile.compat import fakes
from gaudi_compile.errors import ConfigError
from gaudi_compile.ir import facts, spec
from gaudi_compile.ir.graphs import inputs, returned
from gaudi_compile.ir.roles import Saved
from gaudi_compile.options import check_size
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.runtime.memory import size_of
from gaudi_compile.runtime.training import Programs
from gaudi_compile.targets import ChipFigures
from gaudi_compile.targets.cost import Work

_MOMENTS = 2  # that AdamW keeps of each trained weight, in its dtype


@dataclasses.dataclass(frozen=True)
class Flags:
    train: Annotated[bool, flag("--train", "Explain a step of fine-tuning.")] = False
    lora_rank: Annotated[
        int | None, flag("--lora_rank", "With --train: train LoRA on every linear layer.")
    ] = None
    gradient_checkpointing: Annotated[
        bool, flag("--gradient_checkpointing", "With --train: compute each layer again.")
    ] = False

    def check(self) -> None:
        if not self.train and (self.lora_rank is not None or self.gradient_checkpointing):
            raise ConfigError("--lora_rank and --gradient_checkpointing need --train")
        if self.lora_rank is not None:
            check_size("--lora_rank", self.lora_rank)
            if importlib.util.find_spec("peft") is None:
                raise ConfigError("--lora_rank needs the peft package: pip install peft")


def prepared(model: Any, given: Flags) -> Any:
    """The model as it would be trained. Only fake tensors go through it, so it needs no values."""
    if not tracing.is_decoder(model):
        raise ConfigError("--train needs a causal language model")
    device = model.device
    if given.gradient_checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if given.lora_rank is None:
        if any(isinstance(weight, PackedTensor) for weight in model.parameters()):
            raise ConfigError("packed weights cannot be trained; add --lora_rank")
        return model.requires_grad_().train()
    from peft import LoraConfig, inject_adapter_in_model

    settings = LoraConfig(r=given.lora_rank, target_modules="all-linear")
    inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)
    for part in (x for name, x in model.named_modules() if ".lora_" in name):
        for name, weight in part.named_parameters(recurse=False):  # PEFT trains them in float32
            with fakes.mode_of([next(model.parameters())]):
                blank = torch.zeros(weight.shape, device=device)
            setattr(part, name, torch.nn.Parameter(blank))
    return model.train()


def step(model: Any, options: dict[str, Any], batch: int, length: int) -> list[Priced]:
    """Each call's forward program, and its backward one."""
    weights = list(model.parameters())
    ids = torch.ones(batch, length, dtype=torch.int64)
    given = {
        name: ids.to(model.device, copy=True) for name in ("input_ids", "attention_mask", "labels")
    }
    if not fakes.are_in_use(weights):  # or the original graph would really run, at full size
        given = {name: fakes.like(x, ()) for name, x in given.items()}
    compiled = torch.compile(model, backend=dry_run.backend, options=options)
    with tracing.inspecting("tracing a step"), torch.enable_grad(), dry_run.pricing() as calls:
        compiled(**given, use_cache=False)
    return calls


def costs(model: Any, calls: Sequence[Priced], chip: ChipFigures | None) -> dict[str, Any]:
    """docs/training.md lists the keys."""
    trained = estimates.weight_bytes(x for x in model.parameters() if x.requires_grad)
    held = {
        "weight_bytes": estimates.weight_bytes(model.parameters()),
        "gradient_bytes": trained,
        "optimizer_bytes": _MOMENTS * trained,
    }
    halves = [p.call.bucket.run.halves for p in calls if isinstance(p.call.bucket.run, Programs)]
    saved = [
        n for each in halves for n in inputs(each.backward) if isinstance(facts.role(n), Saved)
    ]
    # The caller holds the logits, which are a copy, until the backward pass is over.
    results = size_of(spec(x) for each in halves for x in returned(each.forward).values())
    most = max((cost.peak for p in calls for cost in (p.cost, p.backward) if cost), default=0)
    saved_bytes = size_of(map(spec, saved))
    activations = results + (most if len(halves) == 1 else most + saved_bytes)
    total = sum(held.values()) + activations
    work = sum((cost.work for p in calls for cost in (p.cost, p.backward) if cost), Work())
    return {
        "note": NOTE,
        **held,
        "saved_bytes": saved_bytes,
        "activation_bytes": activations,
        "total_bytes": total,
        "seconds": work.seconds(chip) if chip else None,
    }
