"""Renames the keys of a mapping without losing any. Every renaming of tensors goes through here."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from restpoint._errors import MismatchError

_T = TypeVar("_T")


def renamed(items: Mapping[str, _T], new_name: Callable[[str], str | None], where: str) -> dict[str, _T]:
    """Return the items under their new names, in order, and without those whose new name is None.

    Raises MismatchError if two names become one, unless both stand for the very same item, as tied names do.
    `where` tells the user what the items belong to, such as an entry or a file.
    """
    result: dict[str, _T] = {}
    origins: dict[str, str] = {}
    for name, item in items.items():
        if (new := new_name(name)) is None:
            continue
        first = origins.setdefault(new, name)
        if result.setdefault(new, item) is not item:
            raise MismatchError(f"{where}: {first} and {name} would both become {new}, so one of them would be lost.")
    return result
