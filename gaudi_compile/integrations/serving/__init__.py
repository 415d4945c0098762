"""Runs transformers' continuous batching as static programs. docs/serving.md is the manual.

transformers' scheduler decides what runs, and its allocators which request has which block. We hold
the blocks, and run each step.
"""

from __future__ import annotations

import functools
from typing import Any

from gaudi_compile.compat.compiled_options import compiled_model
from gaudi_compile.report.events import warn_once

WITHOUT = "continuous batching attends densely, and is compiled in fragments"


@functools.cache
def install() -> None:
    """``init_continuous_batching`` names its manager's class, so there is no public way in."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    stock = ContinuousBatchingManager.__init__

    @functools.wraps(stock)
    def init(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is ContinuousBatchingManager and compiled_model(model):
            try:
                from gaudi_compile.integrations.serving.manager import PagedManager
            except (AttributeError, ImportError) as error:
                warn_once(f"this version of transformers lacks a hook ({error}): {WITHOUT}")
            else:
                self.__class__ = PagedManager
                return self.__init__(model, *args, **kwargs)
        return stock(self, model, *args, **kwargs)

    ContinuousBatchingManager.__init__ = init
