"""Keeps transformers' checks of a merge out of the graph's way. They would each break it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from torch import Tensor

from gaudi_compile.compat import frames, traced_calls
from gaudi_compile.ops import gaudi


def install() -> None:
    traced_calls.substitute(_is_check, _for_tensors)


def _is_check(function: object) -> bool:
    library = sys.modules.get("transformers.utils.import_utils")
    return frames.is_merging() and function is getattr(library, "torch_compilable_check", None)


def _for_tensors(_: object, tensors: Mapping[str, Tensor]) -> Callable[..., None] | None:
    return require if "cond" in tensors else None


def require(cond: Tensor, msg: object, error_type: object = None) -> None:
    gaudi._assert_holds(cond)
