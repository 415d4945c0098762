"""The decorator."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gaudi_compile.backend import gaudi
from gaudi_compile.options import Options


def compile(target: Any = None, /, **options: Any) -> Any:
    """``torch.compile`` with this backend, for a function, a method or a module.

    Use it bare or with options: ``@gaudi_compile.compile(bucket_size=64)``.
    """
    Options.parse(options)
    if target is None:
        return functools.partial(compile, **options)
    if not callable(target):
        raise TypeError(f"compile() takes a function or a module, not {type(target).__name__}")
    return torch.compile(target, backend=gaudi, options=options)
