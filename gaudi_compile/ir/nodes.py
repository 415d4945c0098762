"""Questions about nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.operators import (
    OpOverload,
    schema_of,
)
from gaudi_compile.ir import facts
from gaudi_compile.ir.facts import origin
from gaudi_compile.ir.spec import Size, Spec, is_symbolic, tidy
from gaudi_compile.report import Refusal

aten = torch.ops.aten

# Elementwise, though torch does not tag them so.
_ALSO_POINTWISE = frozenset(
    """_to_copy where masked_fill gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu
    softplus log_sigmoid relu6 celu selu floor_divide rsub square polar complex isclose isinf
    isnan isfinite true_divide multiply divide subtract negative absolute clip not_equal greater
    less greater_equal less_equal special_erf special_expit threshold type_as""".split()  # noqa: SIM905
)

# In the `meta` of a lowered node: its kernel draws random numbers, which its tags do not say.
DRAWS = "draws"

_UNSAFE_SPLITS = (aten.unsafe_split, aten.unsafe_chunk)


def blamed(node: fx.Node) -> list[int]:
    """For ``Unsupported``: the place in Dynamo's graph that a node was captured from."""
    step = facts.step(node)
    return [] if step is None else [step]


def refusal(pattern: str, node: fx.Node, reason: str) -> Refusal:
    return Refusal(pattern, origin(node).module, reason, origin(node).source)


def spec(node: object) -> Spec:
    """Of a node that is one tensor."""
    assert isinstance(node, fx.Node), f"{node!r} is not a node"
    return node.meta["spec"]


def shape(node: object) -> tuple[Size, ...]:
    return spec(node).shape


def operand(node: fx.Node, index: int = 0) -> fx.Node:
    """An argument that is a tensor."""
    found = node.args[index]
    assert isinstance(found, fx.Node), f"argument {index} of {node} is not a node"
    return found


def operand_list(node: fx.Node, index: int = 0) -> list[fx.Node]:
    """An argument that is a list of tensors."""
    return [item for item in listed(node, index) if isinstance(item, fx.Node)]


def listed(node: fx.Node, index: int) -> Sequence[Size]:
    """An argument that is a list: of sizes, of axes, or of indices that may be ``None``."""
    found = node.args[index]
    assert isinstance(found, list | tuple), f"argument {index} of {node} is not a list"
    return found


def integer(node: fx.Node, index: int) -> int:
    """An argument that is never symbolic, such as an axis."""
    found = node.args[index]
    assert isinstance(found, int), f"argument {index} of {node} is not an int"
    return found


def overload_of(node: fx.Node) -> OpOverload:
    assert isinstance(node.target, OpOverload), f"{node} does not call an op"
    return node.target


def is_tensor(node: fx.Node) -> bool:
    """Whether the node has one result, and that is a tensor."""
    return isinstance(facts.result_specs(node), Spec)


def specs(node: fx.Node) -> Sequence[Spec]:
    """The specs of a node that has any number of results."""
    found = facts.result_specs(node)
    return [found] if isinstance(found, Spec) else [x for x in found or () if isinstance(x, Spec)]


def is_op(node: object, *ops: object) -> TypeGuard[fx.Node]:
    """Whether ``node`` calls one of ``ops``, each an overload or all overloads of a name."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return False
    return node.target in ops or getattr(node.target, "overloadpacket", None) in ops


def op_of(node: fx.Node) -> Callable[..., Any]:
    """What a ``call_function`` node calls."""
    assert callable(node.target)
    return node.target


def op_name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "__name__", None) or str(packet)


def is_pointwise(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or is_random(node):
        return False
    return torch.Tag.pointwise in node.target.tags or op_name(node) in _ALSO_POINTWISE


_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_SOMETIMES_RANDOM = (aten.scaled_dot_product_attention, *_DROPOUTS)
_pure = CACHES.add("pure ops", set[object]())  # asked of every node, several times for each bucket


def is_random(node: fx.Node) -> bool:
    if is_op(node, aten.scaled_dot_product_attention):
        return arguments(node)["dropout_p"] != 0
    if is_op(node, *_DROPOUTS):
        return bool(node.args[1] and node.args[2])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_split(node: object) -> TypeGuard[fx.Node]:
    """Whether the node's results are consecutive parts of one axis."""
    if is_op(node, aten.tensor_split.indices, aten.tensor_split.sections):
        axis = arguments(node)["dim"]
        return tidy(sum(part.shape[axis] for part in specs(node))) == shape(node.args[0])[axis]
    return is_op(node, aten.split, aten.split_with_sizes, aten.chunk, *_UNSAFE_SPLITS)


def sort_result(node: object, index: int) -> fx.Node | None:
    """The sort of which ``node`` is the values (0) or the indices (1), if it is."""
    if is_op(node, operator.getitem) and node.args[1] == index and is_op(node.args[0], aten.sort):
        return operand(node)
    return None


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def is_view(node: fx.Node) -> bool:
    """Whether the result may share its first argument's storage."""
    return getattr(node.target, "is_view", False)


def is_collective(node: fx.Node) -> bool:
    """Whether other ranks wait for this one to run the node."""
    namespace = getattr(node.target, "namespace", None) or ""
    return "c10d" in namespace or (namespace == "gaudi" and op_name(node).startswith("all_"))


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run even though nothing uses it."""
    if node.op != "call_function":
        return node.op != "get_attr"
    if "dropout" in node.kwargs and "seed" not in node.kwargs:  # attention that has none yet
        return True
    if node.meta.get(DRAWS):
        return True
    if node.target in _pure:
        return False
    if is_collective(node) or op_name(node) == "at_true_sizes":
        return True
    found = is_mutation(node) or is_random(node) or op_name(node).startswith("_assert")
    if not found and isinstance(node.target, OpOverload) and not is_op(node, *_SOMETIMES_RANDOM):
        _pure.add(node.target)
    return found


def arguments(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the op's schema, defaults included."""
    found = {}
    for index, argument in enumerate(schema_of(node.target).arguments):
        default = node.kwargs.get(argument.name, argument.default_value)
        found[argument.name] = node.args[index] if index < len(node.args) else default
    return found


def sizes_in(node: fx.Node) -> list[Size]:
    """The symbolic sizes in a node's arguments and results."""
    found = [size for item in specs(node) for size in item.shape]
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return [size for size in found if is_symbolic(size)]
