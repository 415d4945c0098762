"""Private tensor functions."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch

# As a subclass's __torch_function__, it leaves every op to __torch_dispatch__.
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
# Makes a tensor of a given subclass that has a shape and no storage.
wrapper_subclass = torch.Tensor._make_wrapper_subclass


def untracked_views() -> AbstractContextManager[None]:
    """Views made in this block have no ``_base``, which Dynamo would trace and guard as well."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def multiplies_bf16() -> bool:
    """Whether the processor has bf16 instructions and torch is using them."""
    is_used = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_used and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def version(tensor: torch.Tensor) -> int:
    """Counts in-place changes. A tensor made in inference mode has no such counter."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share this one's storage, plus a constant."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each Python object gets the other's storage, shape and dispatch keys."""
    torch._C._swap_tensor_impl(first, second)


def with_varying_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Tells Dynamo that the first axis will have other sizes, and that no other one will.

    ``mark_static`` would take itself to be traced whenever another thread compiles.
    """
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    vars(tensor)["_dynamo_static_indices"] = set(range(1, tensor.ndim))
    return tensor


def become(blank: torch.Tensor, real: torch.Tensor) -> None:
    """Makes the Python object ``blank`` show the storage of ``real``."""
    blank.data = real
