"""The decorator and the loader."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from gaudi_compile.backend import gaudi
from gaudi_compile.integrations import experts
from gaudi_compile.options import Options
from gaudi_compile.quant import checkpoint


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


def from_pretrained(name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """As transformers' ``from_pretrained``, with weights as a Gaudi's kernels read them.

    Those of an fp8, int4 or MXFP4 checkpoint stay packed, and experts are laid out so that they
    need no second copy. ``model_class`` chooses another class than the checkpoint's own. With a
    ``quant_config``, or else ``QUANT_CONFIG``, weights become fp8 one at a time as they are read.
    """
    loaded = checkpoint.from_pretrained(name, **kwargs)
    experts.lay_out(loaded[0] if kwargs.get("output_loading_info") else loaded)
    return loaded
