"""Finds this backend under the wrappers that Dynamo puts around a backend."""

from __future__ import annotations

from typing import Any


def is_ours(backend: Any) -> bool:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    backend = getattr(backend, "compiler_fn", backend)
    if isinstance(backend, str):
        return backend == "gaudi"
    return getattr(backend, "__module__", None) == "gaudi_compile.backend"
