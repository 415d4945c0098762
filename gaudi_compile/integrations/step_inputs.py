"""Tells whether a model's own ``prepare_inputs_for_generation`` does the same at every step.

Many only set an argument to a constant, and leave the rest to transformers' method. Such a one is
run on a twin of the model, with sealed values for all that changes from step to step.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import NoReturn

from gaudi_compile.caches import CACHES
from gaudi_compile.targets.base import attempt


class _Sealed:
    """Can be passed on and compared with ``None``. Any other use raises."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise TypeError("it reads a value that changes from step to step")

    def __bool__(self) -> NoReturn:
        raise TypeError("it tests a value that changes from step to step")


@CACHES.memo(64)
def _twin_class(kind: type) -> type:
    """A subclass in which transformers' method gives back its arguments."""
    from transformers import GenerationMixin

    def echo(_: object, input_ids: object, **kwargs: object) -> dict[str, object]:
        return {"input_ids": input_ids, **kwargs}

    base = type("Echo", (GenerationMixin,), {"prepare_inputs_for_generation": echo})
    return type(kind.__name__, (kind, base), {"__module__": kind.__module__})


def only_passes_on(model: object, kwargs: Mapping[str, object], changing: Collection[str]) -> bool:
    """A method from outside transformers could keep a state of its own, so it is never taken."""
    method = inspect.getattr_static(model, "prepare_inputs_for_generation")
    if not getattr(method, "__module__", "").startswith("transformers.models."):
        return False
    twin: object = object.__new__(_twin_class(type(model)))
    vars(twin).update(vars(model))
    sealed = {
        name: _Sealed() for name in ("input_ids", *changing) if kwargs.get(name, 1) is not None
    }
    given = {**kwargs, **sealed, "next_sequence_length": 1}
    made, _ = attempt(lambda: method(twin, given.pop("input_ids"), **given))
    if not isinstance(made, dict) or made.get("next_sequence_length") != 1:
        return False
    is_unchanged = all(vars(model).get(name) is value for name, value in vars(twin).items())
    moved = (name for name, x in made.items() if type(x) is _Sealed and sealed.get(name) is not x)
    return is_unchanged and not any(moved)
