"""Walks nested lists, tuples and dicts."""

from torch.utils import _pytree
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

KeyPath = tuple[int | str, ...]


def tree_flatten_with_path(tree: object) -> tuple[list[tuple[KeyPath, object]], TreeSpec]:
    """Each leaf, with the indices and keys that lead to it."""
    found, spec = _pytree.tree_flatten_with_path(tree)
    return [(tuple(vars(key).get("key", vars(key).get("idx")) for key in keys), x) for keys, x in found], spec
