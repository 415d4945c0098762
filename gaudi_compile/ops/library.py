"""Defines an op from its plain body."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Body = TypeVar("Body", bound=Callable[..., Any])

gaudi = torch.ops.gaudi
BODIES: dict[Any, Callable[..., Any]] = {}

_library = torch.library.Library("gaudi", "FRAGMENT")


def define(result_like: Callable[..., Any], can_be_traced: bool = True) -> Callable[[Body], Body]:
    """Make the decorated body an op; ``result_like`` gives an empty result for its arguments.

    The schema comes from the body's annotations. A body returns a new, contiguous tensor.
    """

    def register(body: Body) -> Body:
        name = body.__name__
        _library.define(name + torch.library.infer_schema(body, mutates_args=()))
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gaudi::{name}", result_like, lib=_library)
        if can_be_traced:
            BODIES[getattr(gaudi, name).default] = body
        return body

    return register


def summing_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
