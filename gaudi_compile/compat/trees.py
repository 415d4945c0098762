"""Walks nested lists, tuples and dicts."""

from typing import Any

from torch.utils import _pytree
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

KeyPath = tuple[int | str, ...]


def tree_flatten_with_path(tree: object) -> tuple[list[tuple[KeyPath, object]], TreeSpec]:
    """Each leaf, with the indices and keys that lead to it."""
    found, spec = _pytree.tree_flatten_with_path(tree)
    return [(tuple(map(_index, keys)), leaf) for keys, leaf in found], spec


def _index(key: Any) -> int | str:
    if isinstance(key, _pytree.GetAttrKey):
        raise TypeError("a named tuple is not taken apart")
    return key.key if isinstance(key, _pytree.MappingKey) else key.idx
