"""HTML in which every string is text unless `tag` made it."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from restpoint._log import printable


class Markup(str):
    """Already HTML."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in "td.number". In an attribute's name, "_" stands for "-"."""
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
