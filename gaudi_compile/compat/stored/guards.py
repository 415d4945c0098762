"""The audit of Dynamo's guards: for each kind, what it saw.

A guard that is built again in another process takes whatever it finds there as right. So a stored
trace holds only if each guard sees what it saw before. A kind that is not listed is not stored.
"""

from __future__ import annotations

import functools
import inspect
import json
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gaudi_compile.compat.module_calls import SLOT
from gaudi_compile.compat.operators import OPS
from gaudi_compile.compat.stored.values import Describer, Unaudited, digest, is_literal
from gaudi_compile.compat.traced_frame import PLUMBING

_OPS_OF_LIBRARIES = ("aten.", "prims.", "gaudi.", "transformers.")  # whose versions are compared
_HAS = " with the attributes #"
_MARKS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")


@dataclass(frozen=True)
class Guard:
    kind: str
    source: Any
    keywords: Mapping[str, object]

    @classmethod
    def of(cls, guard: Any) -> Guard:
        keywords = dict(getattr(guard.create_fn, "keywords", {}))
        for unread in ("value", "recompile_hint"):
            keywords.pop(unread, None)
        kind = guard.create_fn_name()
        is_known = kind in _SEEN or kind in _AMBIENT
        if not is_known or getattr(guard.create_fn, "args", None):
            raise Unaudited(f"it has a guard of the kind {kind}, on {guard.name or 'the process'}")
        return cls(kind, guard.originating_source, keywords)

    def rebuilt(self) -> object:
        from torch._dynamo.guards import GuardBuilder

        create = getattr(GuardBuilder, self.kind)
        create = functools.partial(create, **self.keywords) if self.keywords else create
        return torch._guards.Guard(self.source, create)

    @property
    def subject(self) -> Any:
        """The source of the object that it looks at."""
        return self.source.base if self._is_on_its_attribute else self.source

    @property
    def attribute(self) -> str:
        """The name that it asks its subject for."""
        if not self._is_on_its_attribute:
            return str(self.keywords["attr"])
        return str(getattr(self.source, "member", "__code__"))  # a CodeSource has no member

    @property
    def _is_on_its_attribute(self) -> bool:
        """torch 2.11 puts HASATTR on the attribute, which may be absent, and not on its owner."""
        return self.kind == "HASATTR" and "attr" not in self.keywords


def _tensor(d: Describer, x: Any, guard: Guard) -> object:
    """Its sizes are stored with the guard, which tests them."""
    marks = [sorted(getattr(x, f"_dynamo_{mark}_indices", ())) for mark in _MARKS]
    is_float = type(guard.source).__name__ == "FloatTensorSource"  # its value is part of a capture
    kind = d.value(getattr(x, "pytype", None) or type(x))
    keys = torch._C._dispatch_keys(x).raw_repr()
    return str(x.dtype), str(x.device), x.requires_grad, is_float and x.item(), marks, keys, kind


def _length(d: Describer, x: Any, guard: Guard) -> object:
    are_hooks = str(getattr(guard.source, "member", "")).endswith("_hooks")
    return len(x), d.value(type(x)), [d.loosely(hook) for hook in x.values()] if are_hooks else []


def _keys(d: Describer, x: Any, _: Guard) -> object:
    return list(map(d.value, x.keys())), d.value(type(x))


def _same(d: Describer, x: object, _: Guard) -> object:
    return d.value(x)


def _holds(_: Describer, x: Any, guard: Guard) -> object:
    return guard.keywords["key"] in x


_SEEN: dict[str, Callable[[Describer, Any, Guard], object]] = {
    **dict.fromkeys(("NONE_MATCH", "BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH"), _same),
    **dict.fromkeys(("ID_MATCH", "FUNCTION_MATCH", "CLOSURE_MATCH", "BUILTIN_MATCH"), _same),
    **dict.fromkeys(("CLASS_MATCH", "MODULE_MATCH"), _same),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), _holds),
    **dict.fromkeys(("SET_CONTAINS", "SET_NOT_CONTAINS"), _holds),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), _keys),
    "DICT_VERSION": lambda d, x, _: [(d.value(key), d.loosely(item)) for key, item in x.items()],
    "TYPE_MATCH": lambda d, x, _: d.value(type(x)),
    "SEQUENCE_LENGTH": _length,
    # This guard tests nothing, so in one process a hook that is added would go unnoticed.
    "EMPTY_NN_MODULE_HOOKS_DICT": lambda _, x, __: len(x),
    "HASATTR": lambda _, x, guard: hasattr(x, guard.attribute),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda _, x, guard: guard.attribute in vars(x),
    "NOT_NONE_MATCH": lambda _, x, __: x is None,
    "DUPLICATE_INPUT": lambda *_: "",  # it compares two sources, and learns nothing when built
    "TENSOR_MATCH": _tensor,
    "TENSOR_SUBCLASS_METADATA_MATCH": lambda d, x, _: d.value(x.__tensor_flatten__()),
}
# `ambient` covers these, and the guard on shapes is stored as code.
_AMBIENT = {
    "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE",
    "DEFAULT_DEVICE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV",
}  # fmt: skip


def words_of(codes: Iterable[types.CodeType]) -> frozenset[str]:
    """The names that a trace may have looked for."""
    found = (x for code in codes for x in (*code.co_names, *code.co_consts))
    return frozenset(x for x in found if isinstance(x, str) and x.isidentifier()) - {SLOT}


def seen_by(
    guards: Sequence[Guard], words: frozenset[str], frame: types.FrameType, d: Describer
) -> Iterator[str]:
    """With which of ``words`` each object has: Dynamo seldom guards an attribute that is absent."""
    from torch._dynamo.guards import _get_closure_vars

    @functools.cache
    def in_class(kind: type) -> str:
        return digest([sorted(vars(each).keys() & words) for each in kind.__mro__])[:8]

    def attributes(x: object) -> str:
        if is_literal(x) or type(x) in (dict, list, tuple):
            return ""
        own = {} if isinstance(x, type) else getattr(x, "__dict__", {})
        if isinstance(x, torch.nn.Module):
            own = {**own, **x._parameters, **x._buffers, **x._modules}
        # Any import adds to a package.
        names = sorted(name for name in own.keys() & words if not inspect.ismodule(own[name]))
        return f"{_HAS}{digest(names, in_class(x if isinstance(x, type) else type(x)))[:12]}"

    scope, values = {"L": frame.f_locals, "G": frame.f_globals}, dict[object, object]()
    names, numbers = _get_closure_vars(), dict[int, int]()
    for guard in guards:
        if guard.kind in _AMBIENT:
            yield ""
            continue
        try:
            x = guard.subject.get_value(scope, names, values)
            is_object = guard.kind == "TYPE_MATCH" and hasattr(x, "__dict__")
            same = numbers.setdefault(id(x), len(numbers)) if is_object else ""  # for `is`
            yield f"{_SEEN[guard.kind](d, x, guard)}{attributes(x)}{same}"
        except Unaudited as error:
            raise Unaudited(f"{guard.source.name} is or holds {error}") from None


def difference(then: str, now: str) -> str:
    old, new = (text.partition(_HAS)[0][:80] for text in (then, now))
    is_same = then.partition(_HAS)[0] == now.partition(_HAS)[0]
    return (
        "has other attributes, or is shared in another way"
        if is_same
        else f"was {old}, and is {new}"
    )


def ambient() -> dict[str, str]:
    """All that a trace takes from the process with no source, but for the number of threads."""
    from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()
    if others := [mode for mode in modes if type(mode) is not DeviceContext]:
        raise Unaudited(f"it runs under the mode {type(others[0]).__name__}")
    if top_saved_tensors_hooks() or torch._C._functorch.peek_interpreter_stack():
        raise Unaudited("it runs under hooks for saved tensors, or under a function transform")
    state = json.loads(str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__()))
    del state["num_threads"]
    config: Any = torch._dynamo.config
    settings = [item for item in config.get_config_copy().items() if type(item[1]) in (bool, int)]
    ranks = torch.distributed
    is_rank = ranks.is_available() and ranks.is_initialized()
    return {
        **{f"torch's {name}": str(value) for name, value in state.items()},
        "the default device": str([mode.device for mode in modes]),
        "Dynamo's config": digest(sorted(settings)),
        "the rank": f"{ranks.get_rank()} of {ranks.get_world_size()}" if is_rank else "none",
        "the number of CUDA devices": str(torch.cuda.device_count()),
        "what is patched in torch": digest(sorted(_patches())),
    }


def _patches() -> Iterator[tuple[str, str]]:
    """Dynamo does not guard torch's own names, and a capture runs on through them."""
    d = Describer()
    for owner in (torch, torch.nn.functional, torch.Tensor):
        for name, x in list(vars(owner).items()):
            if isinstance(x, types.FunctionType) and not x.__code__.co_filename.startswith(
                PLUMBING
            ):
                yield name, d.value(x)
            elif isinstance(x, types.BuiltinFunctionType) and x.__name__ != name:
                yield name, x.__name__


def check_calls(graph: torch.fx.Graph) -> None:
    """A graph may call a function whose inside no guard covers, or hold a tensor's values."""
    for node in graph.nodes:
        target = node.target
        if node.op in ("get_attr", "call_module"):
            raise Unaudited(f"its graph holds {target}, which no guard describes")
        if node.op != "call_function":
            continue
        if isinstance(target, types.FunctionType):
            is_known = target.__code__.co_filename.startswith(PLUMBING)
        elif isinstance(target, OPS):
            is_known = str(target).startswith(_OPS_OF_LIBRARIES)
        else:
            is_known = isinstance(target, types.BuiltinFunctionType | operator.attrgetter)
            is_known |= isinstance(target, type | types.MethodDescriptorType)
        if not is_known:
            name = getattr(target, "__name__", target)
            raise Unaudited(f"its graph calls {name}, which Dynamo does not look into")
