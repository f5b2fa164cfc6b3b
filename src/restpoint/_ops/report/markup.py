"""Builds HTML in which every string is escaped, unless `tag` made it."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from restpoint._log import printable


class Markup(str):
    """A string that is already HTML, and so is not escaped again."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Make an element. `name` may end in classes, as in "td.number". In attribute names, "_" stands for "-"."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(f' {key.replace("_", "-")}="{escape(printable(str(value)))}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>" if name in ("meta", "link") else f"<{name}{pairs}>{_html(content)}</{name}>")


def _html(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return escape(printable(content))
    return "".join(map(_html, content))
