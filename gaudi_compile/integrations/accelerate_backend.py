"""Lets ``TrainingArguments(torch_compile_backend="gaudi")`` through accelerate.

accelerate takes only the backends in an enumeration of its own, and has no way to add one.
"""

from __future__ import annotations

import importlib.util

NAME = "GAUDI"


def install() -> None:
    if importlib.util.find_spec("accelerate") is None:
        return
    from accelerate.utils import DynamoBackend

    if NAME in DynamoBackend.__members__:
        return
    member, missing = str.__new__(DynamoBackend, NAME), DynamoBackend._missing_
    member._name_ = member._value_ = NAME
    DynamoBackend._missing_ = staticmethod(lambda name: member if name == NAME else missing(name))
