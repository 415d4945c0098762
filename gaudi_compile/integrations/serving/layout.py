"""What a model's layers cache, and pools for that which fit the device."""

from __future__ import annotations

import bisect
import inspect
import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_compile.compat import fakes
from gaudi_compile.compat.module_calls import CompiledModel
from gaudi_compile.compat.tensors import with_varying_rows
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.serving.key_order import KEYS, KeyOrder
from gaudi_compile.integrations.serving.ladders import LEAST, blocks_for, cached_blocks
from gaudi_compile.integrations.serving.traced import Pool, Pools
from gaudi_compile.ir import Spec
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.pool_scales import pool_scales
from gaudi_compile.quant.scales import FP8_MAX, fp8_max
from gaudi_compile.targets import memory

SLACK = 1.25  # the scheduler takes no new request once 85% of the blocks are in use


@dataclass(frozen=True)
class Entry:
    """One token's keys, or its values, in one layer."""

    like: Spec  # [heads, width]
    scale: float | None

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype if self.scale is None else FP8


@dataclass(frozen=True)
class Layout:
    windows: Mapping[str, int | None]  # for each kind of layer
    layers: Mapping[int, tuple[int, Entry, Entry]]  # each with the number of its kind
    limit: float
    dtype: torch.dtype
    device: torch.device

    def token_bytes(self, kind: int | None = None) -> int:
        entries = (e for own, *pair in self.layers.values() if kind in (own, None) for e in pair)
        return sum(math.prod(entry.like.shape) * entry.dtype.itemsize for entry in entries)

    def _with_spares(self, capacities: Sequence[int], page: int) -> list[int]:
        """One block takes the padding, and a prefill sets a window's blocks aside in the others."""
        spares = (w and cached_blocks(blocks_for(w, page), page) for w in self.windows.values())
        return [n + 1 + min(more or 0, n) for n, more in zip(capacities, spares, strict=True)]

    def bytes(self, capacities: Sequence[int], page: int) -> int:
        blocks = enumerate(self._with_spares(capacities, page))
        return sum(count * page * self.token_bytes(kind) for kind, count in blocks)

    def capacities(self, blocks: int, page: int, requests: int) -> list[int]:
        """Beside so many blocks of full attention, sliding layers need only their windows."""
        return [
            max(min(blocks, math.ceil(SLACK * requests) * blocks_for(window, page)), LEAST)
            if window
            else max(blocks, LEAST)
            for window in self.windows.values()
        ]

    def most_blocks(self, budget: float, page: int, requests: int, wanted: int) -> int:
        def needed(blocks: int) -> int:
            return self.bytes(self.capacities(blocks, page, requests), page)

        return bisect.bisect_right(range(1, wanted + 1), budget, key=needed)

    def allocate(self, capacities: Sequence[int], page: int) -> Pools:
        """Each pool is an allocation of its own, since a card corrupts states that share one."""
        what, advice = "the paged KV cache", "lower num_blocks or max_memory_percent"
        memory.check(self.bytes(capacities, page), self.device, what, advice)

        def pool(entry: Entry, blocks: int) -> Pool:
            slots = _zeros((blocks * page, *entry.like.shape), entry.dtype, self.device)
            scale = (
                None if entry.scale is None else slots.new_tensor(entry.scale, dtype=torch.float32)
            )
            return Pool(with_varying_rows(slots), scale, self.limit)

        blocks = self._with_spares(capacities, page)
        layers = {
            index: (kind, pool(keys, blocks[kind]), pool(values, blocks[kind]))
            for index, (kind, keys, values) in self.layers.items()
        }
        return Pools(page, self.dtype, dict(self.windows), layers)


def _zeros(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, a block takes no memory until it is first used."""
    if device.type != "cpu" or fakes.are_in_use():
        return torch.zeros(sizes, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(sizes) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(sizes).detach()


class _Recorder:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[object, Spec, Spec]] = {}
        self.order = KeyOrder()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object) -> Any:
        frame: Any = inspect.currentframe()
        likes = (Spec((x.shape[1], x.shape[3]), x.dtype, x.device) for x in (keys, values))
        self.seen[layer_idx] = (frame.f_back.f_locals.get("self"), next(likes), next(likes))
        return self.order.lengthened(keys), self.order.lengthened(values)


def find_layout(
    model: Any,
    compiled: CompiledModel,
    kinds: Mapping[str, Sequence[int]],
    config: QuantConfig | None,
    chip: str,
) -> Layout:
    """``kinds`` lists the layers of each kind."""
    seen, name = _cached_by(model, list(kinds)), type(model).__name__
    if missing := [index for layers in kinds.values() for index in layers if index not in seen]:
        raise ConfigError(
            f"{name} cannot be batched continuously: its layer {missing[0]} caches no keys and "
            "values of its own; use generate"
        )
    layers = {}
    for kind, indices in enumerate(kinds.values()):
        for index in indices:
            block, keys, values = seen[index]
            path = compiled.path(block) if isinstance(block, nn.Module) else None
            scales = pool_scales(block, ".".join(path), config, chip) if path else [None, None]
            layers[index] = kind, Entry(keys, scales[0]), Entry(values, scales[1])
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    windows = {kind: window if kind == "sliding_attention" else None for kind in kinds}
    limit = fp8_max(config, chip) if config else FP8_MAX[chip]
    return Layout(windows, layers, limit, model.dtype, model.device)


def _cached_by(model: Any, kinds: list[str]) -> dict[int, tuple[Any, Spec, Spec]]:
    """From a forward pass on fake tensors, unless the model needs their values."""
    recorder, refused = _Recorder(), f"{type(model).__name__} cannot be batched continuously"

    def forward() -> None:
        ids = torch.arange(LEAST, device=model.device)[None]
        mask = torch.zeros(1, 1, LEAST, KEYS, dtype=model.dtype, device=model.device)
        masks = mask if len(kinds) == 1 else dict.fromkeys(kinds, mask)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), recorder.order:
            model(
                input_ids=ids,
                position_ids=ids,
                attention_mask=masks,
                cache=recorder,
                use_cache=False,
            )

    try:
        try:
            with fakes.pretending(model):
                forward()
        except RuntimeError:  # one that is the model's own comes again
            forward()
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).replace("'_Recorder' object", "that cache")
        raise ConfigError(
            f"{refused}: it does not take a paged cache and a mask for it ({cause}); use generate"
        ) from error
    if recorder.order.is_used:
        raise ConfigError(f"{refused}: it masks or biases its keys by their index; use generate")
    return recorder.seen
