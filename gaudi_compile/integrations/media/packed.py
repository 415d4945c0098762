"""Attention over packed segments, as one of transformers' attention implementations.

A tower that packs images into one sequence has two branches. One splits the sequence on the host.
The other passes the segments' bounds on, and is taken if "flash" is in the implementation's name.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.ops import gaudi

NAME = "gaudi_flash_segments"
_SETTING = "_attn_implementation_internal"  # its property would also set those of sub-configs
_lock = threading.Lock()
# By a config's id: its own implementation, once for each call that is running.
_switched = CACHES.keep("switched configs", dict[int, list[str]]())


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None, cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **kwargs: object,
) -> tuple[Tensor, None]:  # fmt: skip
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    mask, bounds = attention_mask, None if cu_seq_lens_q is None else cu_seq_lens_q.to(query.device)
    is_plain = (
        cu_seq_lens_k is cu_seq_lens_q and mask is None and not sliding_window and len(query) == 1
    )
    if bounds is not None and cu_seq_lens_k is not None and (is_causal or not is_plain):
        mask = _dense_mask(
            query, key, bounds, cu_seq_lens_k.to(query.device), is_causal, sliding_window
        )
        bounds = None
    longest = 0 if bounds is None else max_length_q or query.shape[2]
    out = gaudi.attention(
        query, key, value, mask, scale, is_causal and mask is None, softcap, s_aux,
        bounds=bounds, longest=longest,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def _dense_mask(
    q: Tensor, k: Tensor, of_q: Tensor, of_k: Tensor, is_causal: bool, window: int | None
) -> Tensor:
    rows, columns = (torch.arange(x.shape[2], dtype=of_q.dtype, device=x.device) for x in (q, k))
    own = torch.searchsorted(of_q, rows, right=True)[:, None]
    mask, distance = own == torch.searchsorted(of_k, columns, right=True), rows[:, None] - columns
    mask = mask & (distance >= 0) if is_causal else mask
    return (mask & (distance.abs() < window) if window else mask)[None, None]


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


@CACHES.memo(1024)
def _passes_bounds(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "cu_seq_lens_q" in tree_leaves(code.co_consts)


@contextmanager
def on_segments(model: nn.Module) -> Iterator[None]:
    """The model's towers use ``attend`` in the block. It is right for an uncompiled call too."""
    configs = (getattr(x, "config", None) for x in model.modules() if _passes_bounds(type(x)))
    with _lock:
        taken = {
            id(config): config
            for config in configs
            if getattr(config, _SETTING, None) in ("sdpa", "eager", NAME)
        }
        for key, config in taken.items():
            _switched.setdefault(key, []).append(getattr(config, _SETTING))
            vars(config)[_SETTING] = NAME
    try:
        yield
    finally:
        with _lock:
            for key, config in taken.items():
                vars(config)[_SETTING] = _switched[key].pop()
                if not _switched[key]:
                    del _switched[key]
