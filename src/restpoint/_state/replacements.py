"""Records whether training changes a tensor in place or puts another in its stead, so that a restore can do likewise.

A tensor that training replaces may start as an alias of something outside the state, such as the first rows of the
data. Filling it in place would overwrite that, and nothing but the record tells it from one that must be filled so.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from restpoint._format.reader import StoredEntry

IN_PLACE = "in place"
"""Training wrote to the memory that the script started with."""
MOVED = "moved"
"""Training went on in other memory. No one else holds the first tensor, so it can be given that memory."""
REPLACED = "replaced"
"""Training put another tensor in its place, and someone still holds the first, which must stay as it is."""

_KEY = "updates"


class _First(NamedTuple):
    tensor: "weakref.ref[Any]"
    address: int
    version: int


class UpdateLog:
    """Compares the tensors and arrays of one entry with those that it had when they were first seen."""

    def __init__(self) -> None:
        self._first: dict[str, _First] = {}
        self._in_place: set[str] = set()

    def details(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record for a checkpoint. It leaves out the tensors that show no change."""
        updates, own = {}, set(map(id, tensors.values()))
        for name, tensor in tensors.items():
            address, version = _address_and_version(tensor)
            if (first := self._first.get(name)) is None:
                first = self._first[name] = _First(weakref.ref(tensor), address, version)
            if (original := first.tensor()) is not tensor:
                updates[name] = MOVED if original is None or id(original) in own else REPLACED
            elif address != first.address:
                updates[name] = MOVED
            elif (version != first.version or name in self._in_place) and is_partial_view(tensor):
                updates[name] = IN_PLACE
        return {_KEY: updates} if updates else {}

    def recorded(self, saved: StoredEntry) -> Mapping[str, str]:
        """Return how each tensor was updated before a checkpoint. A restore leaves no trace, so this is remembered."""
        updates: dict[str, str] = saved.details.get(_KEY, {})
        self._in_place = {name for name, how in updates.items() if how == IN_PLACE}
        return updates


def is_partial_view(tensor: Any) -> bool:
    """Tell whether a tensor's memory belongs to something larger, or to another tensor or array."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return tensor._base is not None or storage.nbytes() > tensor.nbytes or not storage.resizable()


def _address_and_version(tensor: Any) -> tuple[int, int]:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return 0, 0
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
