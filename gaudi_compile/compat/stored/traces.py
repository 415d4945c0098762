"""A trace as data: its guards with what they saw, its bytecode, and the globals that those name."""

from __future__ import annotations

import builtins
import dataclasses
import importlib
import inspect
import itertools
import os
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gaudi_compile.compat.stored.guards import Guard, difference, seen_by, words_of
from gaudi_compile.compat.stored.values import Describer, Unaudited, is_literal
from gaudi_compile.compat.traced_frame import PLUMBING

GRAPH = "__gaudi_graph"
_BUILTINS = "__gaudi_builtins"
_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_numbers = itertools.count()


class Differs(Exception):
    """A stored trace does not hold for this call. The message says why."""


@dataclass(frozen=True)
class ConstantCall:
    """Of a function under ``assume_constant_result``, which Dynamo runs and never guards."""

    function: str
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    result: str

    def holds(self) -> bool:
        result = pkgutil.resolve_name(self.function)(*self.args, **self.kwargs)
        return Describer().value(result) == self.result


@dataclass
class Witness:
    """What is noted of a trace before Dynamo lets go of it."""

    guards: Sequence[Any] = ()
    sizes: Mapping[object, Mapping[str, object]] = field(default_factory=dict)
    ordered: Collection[object] = ()
    codes: dict[int, types.CodeType] = field(default_factory=dict)  # that were traced into
    made_globals: Collection[str] = ()
    fault: str = ""
    error: Exception | None = None
    constant_calls: list[tuple[Any, Any, Any, object]] = field(default_factory=list)

    def note_if_possible(self, output: Any) -> None:
        """It runs inside Dynamo, which must not fail for it. ``take_apart`` raises the error."""
        try:
            self._note(output)
        except (AttributeError, ImportError) as error:
            self.error = error

    def _note(self, output: Any) -> None:
        from torch._dynamo.guards import convert_to_concrete_values as concrete

        self.guards, self.ordered = list(output.guards), set(output.guard_on_key_order)
        self.sizes = {
            source: {name: concrete(sizes) for name, sizes in known.items()}
            for source, known in output.input_source_to_sizes_strides.items()
        }
        self.made_globals = {*output.installed_globals, *output.import_sources}
        if output.compile_subgraph_reason.graph_break:
            self.fault = "it ends at a graph break"
        elif output.aotautograd_guards:
            self.fault = "another compiler has added guards to it"


@dataclass(frozen=True)
class StoredTrace:
    guards: Sequence[Guard]
    seen: Sequence[str]  # by each guard
    words: frozenset[str]
    sizes: Mapping[object, Mapping[str, object]]  # of tensors, by their sources
    ordered: Collection[object]  # the dicts whose order matters
    shape_guards: Sequence[str]
    code: object
    modules: Mapping[str, tuple[str, bool]]  # by global: a module's name, and if its dict is meant
    constant_calls: Sequence[ConstantCall]
    threads: int | None  # if the trace may have asked


def take_apart(
    witness: Witness, code: types.CodeType, frame: types.FrameType
) -> tuple[StoredTrace, Callable[[object], object]]:
    """Also gives a function that each object of the trace must pass through as it is stored.

    Dynamo numbers its globals, and another process gives those numbers to other things.
    """
    from torch._dynamo.package import SerializedCode
    from torch._dynamo.source import GlobalSource

    if witness.error:
        raise witness.error
    if witness.fault:
        raise Unaudited(witness.fault)
    d, guards = Describer(), list(map(Guard.of, witness.guards))
    codes = [frame.f_code, *witness.codes.values()]
    words = words_of(codes)
    seen = list(seen_by(guards, words, frame, d))
    d.code(frame.f_code)
    _check_covered(codes, d)
    shapes = [
        x for g in witness.guards if g.create_fn_name() == "SHAPE_ENV" for x in g.code_list or ()
    ]
    texts = "\n".join([*shapes, *(guard.name for guard in witness.guards)])
    used = {*code.co_names, *re.findall(r"G\['(\w+)'\]", texts)} & {*witness.made_globals}
    names, modules = _lasting_names({name: frame.f_globals[name] for name in used})
    if odd := [x for x in _constants(code) if not is_literal(x)]:
        raise Unaudited(f"its bytecode holds a {type(odd[0]).__name__}")
    code = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))

    def renamed(value: object) -> object:
        is_made = type(value) is GlobalSource and value.global_name in names
        return GlobalSource(names[value.global_name]) if is_made else value  # type: ignore[attr-defined]

    asks = any("get_num_threads" in each.co_names for each in codes)
    asks = asks or any("get_num_threads" in text for text in seen)
    stored = StoredTrace(
        guards,
        seen,
        words,
        witness.sizes,
        witness.ordered,
        [re.sub(r"(?<=G\[')\w+", lambda x: names.get(x[0], x[0]), text) for text in shapes],
        SerializedCode.from_code_object(code),
        modules,
        [_constant_call(*call) for call in witness.constant_calls],
        torch.get_num_threads() if asks else None,
    )
    return stored, renamed


def _constants(code: types.CodeType) -> Iterator[object]:
    for x in code.co_consts:
        yield from _constants(x) if isinstance(x, types.CodeType) else [x]


def _check_covered(codes: Sequence[types.CodeType], d: Describer) -> None:
    for code in codes:
        file = code.co_filename
        is_pythons = file.startswith((_LIBRARY, "<frozen ")) and "site-packages" not in file
        if id(code) not in d.codes and not is_pythons and not file.startswith(PLUMBING):
            raise Unaudited(f"no guard leads to {code.co_qualname}(), which it traced ({file})")


def _lasting_names(made: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, tuple[str, bool]]]:
    names, modules = {}, {}
    for name, value in made.items():
        is_dict = type(value) is dict
        home = value.get("__name__") if is_dict else getattr(value, "__name__", None)
        module = sys.modules.get(home) if isinstance(home, str) else None
        if name.startswith("__compiled_fn"):
            names[name] = GRAPH
        elif value is vars(builtins):
            names[name], modules[_BUILTINS] = _BUILTINS, ("builtins", True)
        elif module and home and value is (vars(module) if is_dict else module):
            names[name] = (
                f"__gaudi_{'globals' if is_dict else 'module'}_{home.replace('.', '_dot_')}"
            )
            modules[names[name]] = home, is_dict
        else:
            raise Unaudited(f"it refers to a {type(value).__name__} by its address ({name})")
    return names, modules


def _constant_call(function: Any, args: Any, kwargs: Any, result: object) -> ConstantCall:
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '<')}"
    if "<" in name or not is_literal((*args, *kwargs.values(), result)):
        raise Unaudited(f"it takes the result of {name} to be constant")
    return ConstantCall(name, tuple(args), kwargs, Describer().value(result))


def compare(stored: StoredTrace, frame: types.FrameType, d: Describer) -> None:
    """Raises ``Differs`` unless each guard sees here what it saw."""
    for name, (home, is_dict) in stored.modules.items():
        module = importlib.import_module(home)
        frame.f_globals[name] = vars(module) if is_dict else module
    if stored.threads not in (None, torch.get_num_threads()):
        raise Differs("the number of threads has changed")
    now = seen_by(stored.guards, stored.words, frame, d)
    for guard, then in zip(stored.guards, stored.seen, strict=True):
        try:
            seen = next(now)
        except (AttributeError, LookupError, NameError, TypeError, Unaudited):
            seen = "something else"
        if seen != then:
            raise Differs(f"{_plain(guard.source.name)} {difference(then, seen)}")
    for call in stored.constant_calls:
        if not call.holds():
            raise Differs(f"{call.function} gives another result")


def _plain(name: str) -> str:
    name = re.sub(r"G\['__gaudi_[a-z]+_(\w+)'\]", lambda x: x[1].replace("_dot_", "."), name)
    return re.sub(r"\._modules\['([^']*)'\]", r".\1", re.sub(r"\b[LG]\['(\w+)'\]", r"\1", name))


def rebuilt_guards(stored: StoredTrace, frame: types.FrameType, entries: Sequence[object]) -> Any:
    """On the live objects. Raises ``Differs`` if one fails, as on a size."""
    from torch._dynamo import guards, output_graph
    from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper

    rebuilt: Any = torch._guards.GuardsSet()
    rebuilt.inner.update(guard.rebuilt() for guard in stored.guards)
    known: Any = stored
    state = output_graph.OutputGraphGuardsState(
        local_scope=frame.f_locals,
        global_scope=frame.f_globals,
        torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),
        guard_on_key_order=known.ordered,
        input_source_to_sizes_strides=known.sizes,
        dual_level=torch.autograd.forward_ad._current_level,
        functorch_layers=[],
        current_device=torch.utils._device.CURRENT_DEVICE,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=rebuilt,
        _aotautograd_guards=[],
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=_BUILTINS,
    )
    code = _ShapeGuardsHelper(list(stored.shape_guards))
    earlier: Any = list(entries)
    if "cache_entry" in inspect.signature(guards.CheckFunctionManager).parameters:
        earlier = next(iter(entries), None)  # torch 2.11 takes the first, which leads to the rest
    built = guards.CheckFunctionManager(
        frame.f_code,
        output_graph.OutputGraphCommon(state),
        earlier,
        shape_code_parts=guards.ShapeCodeParts(code, code, None, True, []),
    )
    found = built.guard_manager.check_verbose(frame.f_locals)
    if not found.result:
        raise Differs(f"this does not hold: {_plain(str(found.verbose_code_parts[0]))[:160]}")
    return built


def check_sizes(stored: StoredTrace, frame: types.FrameType) -> None:
    """What the guards would find, and sooner: most traces of a model differ only in sizes."""
    from torch._dynamo.guards import _get_closure_vars
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    scope, values = {"L": frame.f_locals, "G": frame.f_globals}, dict[object, object]()
    names = {**SYMPY_INTERP, **_get_closure_vars()}
    for guard in (each for each in stored.guards if each.kind == "TENSOR_MATCH"):
        sizes: Any = stored.sizes.get(guard.source, {}).get("size")
        now = list(guard.source.get_value(scope, names, values).shape)
        if (
            sizes
            and [new if old is None else old for old, new in zip(sizes, now, strict=False)] != now
        ):
            raise Differs(f"{_plain(guard.source.name)} had the shape {sizes}, and has {now}")
        if sizes and len(sizes) != len(now):
            raise Differs(f"{_plain(guard.source.name)} had {len(sizes)} axes, and has {len(now)}")
    for text in stored.shape_guards:
        if not eval(text, scope, names):  # Dynamo's text
            raise Differs(f"this does not hold: {_plain(text)[:160]}")


def bytecode(stored: StoredTrace, frame: types.FrameType, graph: Callable[..., object]) -> Any:
    """The code to run in the frame's place, which calls ``graph``."""
    from torch._dynamo import convert_frame, utils
    from torch._dynamo.package import SerializedCode

    name, known = f"{GRAPH}_{next(_numbers)}", stored.code
    assert isinstance(known, SerializedCode)
    names = tuple(name if each == GRAPH else each for each in known.co_names)
    code = SerializedCode.to_code_object(dataclasses.replace(known, co_names=names))
    hook = utils.CleanupHook.create(frame.f_globals, name, torch.compiler.disable(graph))
    utils.CleanupManager.instance[code] = [hook]
    utils.orig_code_map[code] = frame.f_code
    convert_frame.input_codes.add(frame.f_code)
    convert_frame.output_codes.add(code)
    return code
