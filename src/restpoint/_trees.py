"""Walks nested dicts, lists, tuples, deques and sets, without torch.

Any dict is a container. Of the other kinds only the exact types are, so a named tuple is a leaf.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

KeyPath = tuple[Any, ...]
"""The keys and indices that lead from the root of a tree to one value."""

_T = TypeVar("_T")
_COLLECTIONS = (list, tuple, deque, set, frozenset)


def tree_map(
    function: Callable[[Any, KeyPath], Any],
    tree: Any,
    *,
    keys: bool = False,
    path: KeyPath = (),
    container: Callable[[Any, KeyPath], Any] = lambda built, path: built,
    plain: Container[type] = (),
) -> Any:
    """Build a tree of new containers of the same types, with `function(leaf, path)` in place of each leaf.

    With `keys`, the keys of dicts that are not text are mapped too, under the path of their dict. `container` may
    exchange each new container. In a sequence, leaves of the types in `plain` stay as they are, with no call.
    """
    if isinstance(tree, dict):
        mapped = defaultdict(tree.default_factory) if isinstance(tree, defaultdict) else type(tree)()
        for key, item in tree.items():
            if keys and type(key) is not str:
                key = tree_map(function, key, keys=True, path=path)
            mapped[key] = tree_map(function, item, keys=keys, path=(*path, key), container=container, plain=plain)
        return container(mapped, path)
    if type(tree) in _COLLECTIONS:
        items = [
            item
            if type(item) in plain
            else tree_map(function, item, keys=keys, path=(*path, index), container=container, plain=plain)
            for index, item in enumerate(tree)
        ]
        return container(deque(items, tree.maxlen) if type(tree) is deque else type(tree)(items), path)
    return function(tree, path)


def copy_containers(tree: Any) -> Any:
    """Copy a tree's containers, and share its leaves."""
    return tree_map(lambda leaf, _: leaf, tree)


def value_at(tree: Any, path: KeyPath) -> Any:
    """Return the value at this path of a tree, or None if the tree has no such place."""
    for key in path:
        if isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(tree, Sequence) and isinstance(key, int) and 0 <= key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def leaves(tree: Any, kind: type[_T], path: KeyPath = ()) -> Iterator[tuple[KeyPath, _T]]:
    """Yield each leaf that is an instance of `kind`, with its path. `object` gives all of them."""
    if not _is_container(tree):
        if isinstance(tree, kind):
            yield path, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(item, kind) or _is_container(item):  # A long list of numbers then costs no generator each.
            yield from leaves(item, kind, (*path, key))


def _is_container(value: object) -> bool:
    return isinstance(value, dict) or type(value) in _COLLECTIONS
