"""Traces a stand-in for the hook with which transformers and PEFT mark a model's embeddings.

For gradient checkpointing they call ``requires_grad_()`` on them. Dynamo ends its graph there, and
under PEFT gives up on the whole model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from gaudi_compile.compat import traced_calls
from gaudi_compile.compat.module_hooks import hooks_run_by
from gaudi_compile.passes.training.tracking import ANCHOR


def install() -> None:
    traced_calls.substitute(_is_the_hook, _stand_in_for)


def _is_the_hook(function: object) -> bool:
    code, home = getattr(function, "__code__", None), str(getattr(function, "__module__", ""))
    only_marks = code is not None and (code.co_names, code.co_argcount) == (("requires_grad_",), 3)
    return only_marks and home.startswith(("transformers.", "peft."))


def _stand_in_for(
    hook: object, tensors: Mapping[str, Tensor], modules: Sequence[nn.Module]
) -> Callable[..., object] | None:
    """Another hook may keep the embeddings to read their gradient, and then gets the real thing."""
    is_alone = all(_is_the_hook(each) for module in modules for each in hooks_run_by(module))
    return marked if torch.is_grad_enabled() and tensors and is_alone else None


def marked(module: nn.Module, given: object, output: Tensor) -> Tensor:
    return output if output.requires_grad else output + ANCHOR
