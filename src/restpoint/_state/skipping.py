"""Decides which entries and tensors a pattern of `skip` means."""

from collections.abc import Collection
from fnmatch import fnmatchcase


class WholeEntry(str):
    """A pattern that means the entry of this very name, and no like-named part of another."""

    __slots__ = ()


def means(pattern: str, entry: str, tensor: str | None, entries: Collection[str]) -> bool:
    """Tell whether a pattern means an entry, or this tensor of it. `entries` names all that the state has."""
    if isinstance(pattern, WholeEntry):
        return tensor is None and entry == pattern
    if tensor is None:
        return name_matches(entry, pattern)
    first = pattern.partition(".")[0]
    if first != entry and first in entries:  # It starts with one entry's name, so it means no part of another.
        return False
    return name_matches(f"{entry}.{tensor}", pattern) or name_matches(tensor, pattern)


def name_matches(name: str, pattern: str) -> bool:
    """Tell whether a pattern fits a dotted name, or something that the name is a part of."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
