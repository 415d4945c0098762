"""C++ kernels for the CPU target: ``torch.ops.gaudi_cpu.*``.

The ops exist once :func:`load` has returned. Each is described at the top of its ``.cpp`` file.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .build import BuildError, library

__all__ = ["BuildError", "load"]

_lock = threading.Lock()
_loaded = ""  # the library's name


def load() -> str:
    """Register the ops, compiling them on first use. Raises :class:`BuildError` on failure.

    Returns a name that changes whenever the kernels' sources do.
    """
    global _loaded
    with _lock:
        if _loaded:
            return _loaded
        path = library()
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            cause = error.__cause__ or error
            raise BuildError(f"cannot load {path} ({cause}); delete it to rebuild") from error
        torch.library.register_fake("gaudi_cpu::linear", _fake_linear)
        torch.library.register_fake("gaudi_cpu::attention", _fake_attention)
        torch.library.register_fake("gaudi_cpu::paged_attention", _fake_attention)
        torch.library.register_fake("gaudi_cpu::moe", _fake_moe)
        _loaded = path.stem.rpartition("-")[0]
        return _loaded


def _fake_linear(x: Tensor, weights: Sequence[Tensor], *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(weight.shape[0] for weight in weights)))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _fake_moe(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)
