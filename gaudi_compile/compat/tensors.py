"""Private tensor functions."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def untracked_views() -> AbstractContextManager[None]:
    """Views made in this block have no ``_base``, which Dynamo would trace and guard as well."""
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def multiplies_bf16() -> bool:
    """Whether the processor has bf16 instructions and torch is using them."""
    is_used = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_used and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
