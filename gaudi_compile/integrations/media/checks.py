"""Keeps transformers' checks of a merge out of the graph's way. Each would break it.

Their messages are not needed: a call that fails one is made again, uncompiled, for its error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gaudi_compile.compat import frames, traced_calls
from gaudi_compile.ops import gaudi

_CHECK = "torch_compilable_check"


def install() -> None:
    traced_calls.substitute(_is_check, lambda *_: require)
    traced_calls.leave_numbers_unspelt(lambda code: frames.is_merging() and _CHECK in code.co_names)


def _is_check(function: object) -> bool:
    library = sys.modules.get("transformers.utils.import_utils")
    return frames.is_merging() and function is getattr(library, _CHECK, None)


def require(
    cond: bool | Tensor | Callable[[], bool | Tensor], msg: object, error_type: object = None
) -> None:
    holds = cond() if callable(cond) else cond
    if isinstance(holds, Tensor):
        gaudi._assert_holds(holds)
    elif not guard_or_false(holds):
        gaudi._assert_holds(torch.scalar_tensor(holds, dtype=torch.bool))
