"""Traces a stand-in for a function that transformers declares as a kernel point.

Such a function loops in Python, so no pattern could find it in a graph. transformers wraps it and
gives it a name that all models share. The wrapper is traced as it is, and the stand-in takes the
place of the plain function inside, once the two have agreed on the stand-in's examples.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import autocast, traced_calls
from gaudi_compile.compat.trees import tree_leaves, tree_map_only
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.report import events
from gaudi_compile.targets.base import attempt
from gaudi_compile.targets.compare import disagreement

Function = Callable[..., object]
Arguments = Mapping[str, object]

_WRAPPERS = "transformers.integrations.hub_kernels"
_WRAPPER = "use_kernel_func_from_hub_with_fallback.<locals>.decorator.<locals>.wrapped"


@dataclass(frozen=True)
class StandIn:
    function: Function  # it must be an attribute of its module
    examples: Callable[[Numbers], Iterator[Arguments]]
    fits: Callable[[Mapping[str, Tensor]], bool] = lambda _: True  # given a call's tensors


_candidates: dict[str, Sequence[StandIn]] = {}  # by the name of the kernel point
# For each plain function: its stand-in, or why it has none.
_chosen = CACHES.add("stand-ins", dict[Function, StandIn | str]())


def install(candidates: Mapping[str, Sequence[StandIn]]) -> None:
    _candidates.update(candidates)
    traced_calls.substitute(_has_stand_in, _stand_in_for)


def _has_stand_in(function: Function) -> bool:
    home, code = (getattr(function, name, None) for name in ("__globals__", "__code__"))
    if home and code and (home.get("__name__"), code.co_qualname) == (_WRAPPERS, _WRAPPER):
        _note_kernel_point(function)
    return isinstance(_chosen.get(function), StandIn)


def _note_kernel_point(wrapper: Function) -> None:
    cells = inspect.getclosurevars(wrapper).nonlocals
    name, original = cells.get("func_name"), cells.get("torch_function")
    if name is None or original is None:
        events.warn_once("transformers' kernel points have moved, so scans are traced as they are")
    elif name in _candidates:
        if original not in _chosen:
            _chosen[original] = _choose(original, _candidates[name])
        if isinstance(fault := _chosen[original], str):
            events.warn_once(f"{name} is not fused, and is traced as it is: {fault}")


def _choose(original: Function, candidates: Sequence[StandIn]) -> StandIn | str:
    faults = []
    for candidate in candidates:
        with torch.no_grad(), autocast.off():
            fault, raised = attempt(lambda: _fault(original, candidate))  # noqa: B023
        if not fault and not raised:
            return candidate
        faults.append(fault or raised)
    return str(faults[0])


def _fault(original: Function, stand_in: StandIn) -> str | None:
    theirs, ours = (list(inspect.signature(f).parameters) for f in (original, stand_in.function))
    if theirs != ours:
        return f"its arguments have changed to ({', '.join(theirs)})"
    for dtype in (torch.float32, torch.bfloat16):
        for example in stand_in.examples(Numbers(dtype)):
            results = (_with_arguments(f, example) for f in (stand_in.function, original))
            for our, their in zip(*results, strict=True):
                if detail := _difference(our, their, compares_values=dtype == torch.float32):
                    return f"it does not compute what its stand-in does: {detail}"
    return None


def _with_arguments(function: Function, example: Arguments) -> list[object]:
    """The results, and the arguments as the call leaves them."""
    given = tree_map_only(Tensor, Tensor.clone, dict(example))
    return tree_leaves((function(**given), given))


def _difference(ours: object, theirs: object, compares_values: bool) -> str | None:
    """In bf16 a stand-in rounds less often, so there only shapes and dtypes must agree."""
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return None if type(ours) is type(theirs) else "it returns other results"
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"it returns {theirs.dtype}{list(theirs.shape)} for {ours.dtype}{list(ours.shape)}"
    return disagreement(ours, theirs) if compares_values else None


def _stand_in_for(
    original: Function, tensors: Mapping[str, Tensor], modules: object
) -> Function | None:
    """The fused ops take no empty tensor."""
    stand_in, given = _chosen[original], tensors.values()
    assert isinstance(stand_in, StandIn)
    is_empty = any(type(size) is int and not size for x in given for size in x.shape)
    if is_empty:
        return None
    if not stand_in.fits(tensors):
        events.warn_once(f"{original.__name__} is not fused: no fused op takes these arguments")
        return None
    return stand_in.function
