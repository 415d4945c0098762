"""How many blocks a manager gets. A program holds its pools' size, so a model keeps to one."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gaudi_compile.caches import CACHES
from gaudi_compile.compiler.buckets import power_below
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.serving.ladders import LEAST, MOST_TOKENS, blocks_for
from gaudi_compile.integrations.serving.layout import SLACK, Layout
from gaudi_compile.integrations.serving.traced import Pools
from gaudi_compile.targets import memory

HOST_SHARE, CARD_SHARE = 0.25, 0.9  # of the free memory, unless max_memory_percent is given
# Set aside for a step, in entries for each token of a prefill and bytes for each logit.
_HIDDEN_STATES, _LOGIT_BYTES = 32, 32


@dataclass(eq=False)
class Kept:
    """What a model remembers of its managers."""

    layout: Layout
    page: int = 0
    capacities: list[int] = field(default_factory=list)
    # After a warm-up: its pools, which HPU graphs have recorded, and the requests that it was for.
    pools: Pools | None = None
    requests: int | None = None
    user: Callable[[], object] = lambda: None  # the engine that has those pools


_kept = CACHES.add("paged caches", weakref.WeakKeyDictionary[nn.Module, Kept]())


def kept_for(model: nn.Module, layout: Layout) -> Kept:
    if model not in _kept or _kept[model].layout != layout:
        _kept[model] = Kept(layout)
    return _kept[model]


def capacities_for(
    kept: Kept, settings: Any, text_config: Any, longest: int | None, settle: Callable[[], None]
) -> list[int]:
    """Enough for the workload, if that fits. ``settle`` makes the weights' copies, if any."""
    layout, page, requests = kept.layout, settings.page_size, settings.max_requests_per_batch
    if settings.num_sectors or settings.num_blocks is not None:
        return [max(_stated(layout, settings), LEAST)] * len(layout.windows)
    windows = [window or math.inf for window in layout.windows.values()]
    per_request = blocks_for(int(min(longest or 2**24, max(windows))), page)
    wanted = 2 * power_below(math.ceil(SLACK * requests * per_request))
    plenty = 8 * wanted  # where so many fit, memory is taken to be no constraint
    before = kept.capacities if kept.page == page else []
    if kept.pools and before and not kept.user():
        return before  # what warm-up compiled for, and what is allocated

    def fitting() -> int:
        width, vocabulary = (getattr(text_config, f"{x}_size", 0) for x in ("hidden", "vocab"))
        step = MOST_TOKENS * _HIDDEN_STATES * width * layout.dtype.itemsize
        step += requests * _LOGIT_BYTES * vocabulary
        share = settings.max_memory_percent
        free = memory.free(layout.device, share or CARD_SHARE, share or HOST_SHARE) - step
        layers = len(layout.layers)  # a step may gather one layer's blocks
        return layout.most_blocks(free * layers / (layers + 2), page, requests, plenty)

    if layout.device.type != "cpu" and fitting() < plenty:
        settle()
    most = fitting()
    if most < LEAST:
        raise ConfigError(
            f"{layout.device} has no memory left for a paged KV cache beside the model; lower "
            "max_requests_per_batch, or raise max_memory_percent"
        )
    found = layout.capacities(min(most, wanted), page, requests)
    room = 1.05 * layout.bytes(layout.capacities(most, page, requests), page)
    is_enough = before and all(old >= 0.95 * new for old, new in zip(before, found, strict=True))
    does_fit = is_enough and (most == plenty or layout.bytes(before, page) <= room)
    return before if does_fit else found


def _stated(layout: Layout, settings: Any) -> int:
    """A sector is as many blocks of each kind of layer as give all kinds the same bytes."""
    if not settings.num_sectors:
        if settings.num_blocks < 1:
            raise ConfigError(f"num_blocks must be at least 1, not {settings.num_blocks}")
        return settings.num_blocks
    sector = math.lcm(*map(layout.token_bytes, range(len(layout.windows))))
    return settings.num_sectors * sector // layout.token_bytes()
