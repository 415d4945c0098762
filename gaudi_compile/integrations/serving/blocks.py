"""transformers' cache as its scheduler sees it, with our pools behind it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from gaudi_compile.compat.tensors import with_varying_rows
from gaudi_compile.integrations.serving.engine import Engine
from gaudi_compile.integrations.serving.layout import Layout
from gaudi_compile.integrations.serving.places import Places


class _FreeBlocks:
    """Stands in for ``CachePool``. Each kind of layer has all its blocks, so no sector is free."""

    num_free_sectors = 0

    def __init__(self, places: Sequence[Places]) -> None:
        self._places = places

    def count_free_blocks(self, kind: int) -> int:
        return self._places[kind].free

    def get_free_blocks(self, kind: int, count: int) -> list[int]:
        return self._places[kind].take(count)

    def free_blocks(self, kind: int, blocks: Sequence[int]) -> None:
        self._places[kind].give_back(blocks)

    def try_to_free_sectors(self) -> None:
        pass

    def reset(self) -> None:
        for places in self._places:
            places.reset()


class Blocks(PagedAttentionCache):
    """The stock class's own tensor is on the meta device, and nothing reads it."""

    def __init__(self, config: Any, settings: Any, layout: Layout) -> None:
        one_sector = copy.copy(settings)
        one_sector.num_sectors, one_sector.max_blocks_per_request = 1, 0
        like = [(torch.Size([1, 1, 1, 1]), layout.dtype, layout.device)] * 2
        cached = dict.fromkeys(layout.layers, like)
        super().__init__(config, one_sector, torch.device("meta"), cached, layout.dtype)
        self._device, self._is_released = layout.device, False

    def attach(self, engine: Engine, longest: int | None) -> None:
        self._engine, self.pool = engine, _FreeBlocks(engine.places)
        for allocator in self.cache_allocators.values():
            allocator.pool = self.pool
        self.max_tokens_read = max(engine.ladders.capacities) * engine.pools.page
        held = self._infer_max_single_request_tokens()
        is_unbounded = self.read_cache_limit is not None and self.read_cache_limit <= held
        limits = [longest or 2**30, *([] if is_unbounded else [held])]
        self.max_single_request_tokens = min(limits)

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.max_single_request_tokens

    def compute_free_capacity(self, relative: bool = True) -> float:
        """That of the fullest kind of layer. Only the scheduler's share is known."""
        return min(places.free / places.capacity for places in self._engine.places)

    def perform_cache_copy(self, copies: Mapping[str, tuple[list[int], list[int]]]) -> None:
        for name, (sources, targets) in copies.items():
            kind = self.cache_allocators[name].index
            places = self._engine.places[kind]
            with torch.inference_mode(False), torch.no_grad():
                self._engine.copy(kind, np.stack([places.of(sources), places.of(targets)], 1))

    def release_memory(self) -> int:
        with self._release_lock:
            was_released, self._is_released = self._is_released, True
            return 0 if was_released else self._move_pools(torch.device("cpu"))

    def restore_memory(self) -> bool:
        if self._is_released:
            self._is_released = False
            self._move_pools(self._device)
        return True

    @torch.inference_mode(False)
    def _move_pools(self, device: torch.device) -> int:
        pools = [pool for _, *pair in self._engine.pools.layers.values() for pool in pair]
        for pool in pools:
            pool.slots = with_varying_rows(pool.slots.to(device))
        return 0 if self._device.type == "cpu" else sum(pool.slots.nbytes for pool in pools)
