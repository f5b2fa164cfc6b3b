"""What the ranks tell the planner. Apart from it, so that a lone process need not import it."""

from typing import NamedTuple


class WriteItem(NamedTuple):
    """Something that a rank holds and could write: a box of a tensor, or a whole file."""

    name: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    itemsize: int
