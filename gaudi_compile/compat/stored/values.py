"""Describes Python objects in words that are the same in every process.

A guard knows a function or a class by its address. Here it is known by its code.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
import hashlib
import logging
import sys
import types
from collections.abc import Iterator, Mapping

import torch

from gaudi_compile.compat.module_calls import SLOT
from gaudi_compile.compat.operators import OPS

_BY_REPR = (
    type(None), bool, int, float, complex, str, bytes, range, slice, type(...),
    type(NotImplemented), torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size,
    torch.finfo, torch.iinfo,
)  # fmt: skip
_CACHED = type(functools.cache(int))
_BUILT_IN = (
    types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType,
)  # fmt: skip


class Unaudited(Exception):
    """A trace depends on something that we cannot compare between processes."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def is_literal(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_literal, value))  # type: ignore[call-overload]
    return type(value) in _BY_REPR


def _literal(value: object) -> str:
    """The order of a set changes from one process to the next."""
    if isinstance(value, frozenset):
        return f"{{{sorted(map(_literal, value))}}}"
    return str([*map(_literal, value)]) if type(value) is tuple else repr(value)


def _name(value: object) -> str:
    home = str(getattr(value, "__module__", None) or "")
    version = vars(sys.modules.get(home.partition(".")[0], types)).get("__version__", "")
    return f"{home}.{getattr(value, '__qualname__', '')} {version}".strip()


def _functions_in(value: object) -> Iterator[types.FunctionType]:
    """The Python functions that run when ``value`` is called, or is read as an attribute."""
    if isinstance(value, types.FunctionType):
        yield value
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        yield from _functions_in(value.__func__)
    elif isinstance(value, property):
        yield from (*_functions_in(value.fget), *_functions_in(value.fset))
    elif isinstance(value, functools.partial | functools.partialmethod | functools.cached_property):
        yield from _functions_in(value.func)
    elif isinstance(value, _CACHED):
        yield from _functions_in(value.__wrapped__)


class Describer:
    """Good for one moment, since it remembers what it has seen."""

    def __init__(self) -> None:
        self.codes: dict[int, tuple[types.CodeType, str]] = {}
        self._known: dict[int, tuple[object, str]] = {}
        self._classes: dict[type, str] = {}
        self._own: dict[types.FunctionType, tuple[str, list[types.FunctionType]]] = {}

    def value(self, x: object) -> str:
        """Raises ``Unaudited`` for an object that may hold any state."""
        if type(x) in _BY_REPR:
            return repr(x)
        if id(x) not in self._known:
            self._known[id(x)] = x, self._describe(x)
        return self._known[id(x)][1]

    def loosely(self, x: object) -> str:
        """For an object whose state has guards of its own, if the trace read any."""
        try:
            return self.value(x)
        except Unaudited:
            return self.value(type(x))

    def _describe(self, x: object) -> str:
        if isinstance(x, type):
            return f"{_name(x)} #{digest(*map(self._members, x.__mro__))[:16]}"
        if isinstance(x, types.CodeType):
            return f"{x.co_qualname} #{self.code(x)[:16]}"
        if isinstance(x, types.ModuleType):
            return f"{x.__name__} {vars(x).get('__version__', '')}".strip()
        if isinstance(x, enum.Enum):
            return f"{self.value(type(x))}.{x.name} = {self.loosely(x.value)}"
        if isinstance(x, (*OPS, logging.Logger, types.UnionType, types.GenericAlias)):
            return repr(x)
        if isinstance(x, _BUILT_IN):
            owner = getattr(x, "__self__", None)
            is_free = owner is None or type(owner).__name__.startswith(("pybind11", "PyCapsule"))
            return _name(x) if is_free else f"{_name(x)} of {self.value(owner)}"
        if isinstance(x, types.FunctionType | _CACHED):
            return f"{x.__qualname__} #{self._with_callees(x)[:16]}"
        return f"{self.value(type(x))}({', '.join(self._contents(x))})"

    def _contents(self, x: object) -> list[str]:
        if isinstance(x, tuple | list):
            return list(map(self.value, x))
        if isinstance(x, set | frozenset):
            return sorted(map(self.value, x))
        if isinstance(x, dict):
            return [f"{self.value(key)}: {self.value(item)}" for key, item in x.items()]
        if dataclasses.is_dataclass(x):
            return [self.value(getattr(x, field.name)) for field in dataclasses.fields(x)]
        if isinstance(x, torch.nn.Module) and not x._modules:  # a weight among its parts raises
            return [self.value({name: part for name, part in vars(x).items() if name != SLOT})]
        if type(x) is object:  # a sentinel
            return []
        raise Unaudited(f"a {type(x).__qualname__}, which may hold anything")

    def code(self, code: types.CodeType) -> str:
        if id(code) not in self.codes:
            constants = [
                self.code(x) if isinstance(x, types.CodeType) else _literal(x)
                for x in code.co_consts
            ]
            file = "" if code.co_filename.startswith("<") else code.co_filename  # it has a counter
            place = (file, code.co_qualname, code.co_firstlineno, code.co_linetable)
            names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
            takes = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
            body = (code.co_code, code.co_exceptiontable, code.co_flags, constants)
            self.codes[id(code)] = code, digest(place, names, takes, body)
        return self.codes[id(code)][1]

    def _members(self, kind: type) -> str:
        """Dynamo takes a class's methods to stay as they are, which holds only in one process."""
        if kind not in self._classes:
            found = [
                (name, text or _literal(x))
                for name, x in vars(kind).items()
                if (text := self._with_callees(x)) or (name[0] != "_" and is_literal(x))
            ]
            self._classes[kind] = digest(_name(kind), sorted(found), _registered(kind))
        return self._classes[kind]

    def _with_callees(self, value: object) -> str:
        """A function, with those that it wraps and those of its own file that it names."""
        waiting, seen = list(_functions_in(value)), dict[types.FunctionType, str]()
        while waiting:
            if (function := waiting.pop()) not in seen:
                seen[function], callees = self._alone(function)
                waiting += callees
        return digest(*seen.values()) if seen else ""

    def _alone(self, function: types.FunctionType) -> tuple[str, list[types.FunctionType]]:
        if function not in self._own:
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            given = [_literal(x) if is_literal(x) else _name(type(x)) for x in defaults]
            home: Mapping[str, object] = function.__globals__
            named = (home.get(name) for name in function.__code__.co_names)
            callees = [f for x in named for f in _functions_in(x) if f.__globals__ is home]
            callees += [f for x in _closure(function) for f in _functions_in(x)]
            self._own[function] = digest(self.code(function.__code__), given), callees
        return self._own[function]


def _registered(kind: type) -> list[str]:
    """The classes that ``isinstance`` takes for this one. Any import may add to Python's own."""
    if (
        type(kind) is not abc.ABCMeta
        or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    ):
        return []
    return sorted(_name(each()) for each in abc._get_dump(kind)[0])  # type: ignore[attr-defined]


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is empty
            continue
