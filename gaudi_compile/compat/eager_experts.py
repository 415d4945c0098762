"""Keeps Dynamo out of transformers' ``experts_implementation="eager"``.

That form loops in Python over the experts that were hit, so every new routing would be traced
again. The loop runs uncompiled instead, and the code around it is compiled in fragments.
"""

from __future__ import annotations

from typing import Any

import torch

from gaudi_compile.report.events import warn_once


def cannot_be_traced(frame: Any) -> bool:
    module = frame.f_locals.get("self")
    if not isinstance(module, torch.nn.Module) or "_is_expert_parallel" not in vars(module):
        return False
    if getattr(module.config, "_experts_implementation", None) not in ("eager", None):
        return False
    # The decorator's own frame is shared by all settings; only the loop under it is skipped.
    loop = getattr(type(module).forward, "__wrapped__", None)
    if getattr(loop, "__code__", None) is not frame.f_code:
        return False
    warn_once(
        'experts_implementation="eager" cannot be traced, so the experts run unfused and the '
        'model is compiled in fragments; load it with experts_implementation="grouped_mm"'
    )
    return True


def skip_frame() -> Any:
    """Dynamo's answer for "run this frame and all that it calls uncompiled, this once"."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
