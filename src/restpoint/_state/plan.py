"""The plan of a restore, which is worked out in full before anything changes."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from restpoint._errors import CheckpointError, MismatchError
from restpoint._format.reader import RNG_ENTRY
from restpoint._format.tensors import StoredTensor, same_bits, tiles
from restpoint._format.tree import Tagged
from restpoint._log import listed
from restpoint._state.terms import BASE_CHECK, RUN_TERMS, CallerTerms
from restpoint._torch.shards import GlobalTensor, LiveTensor, local_values
from restpoint._torch.tensors import (
    TORCH_DTYPES,
    advise_huge_pages,
    identity,
    is_sharded,
    local,
    read_tensor,
    unsavable,
)
from restpoint._trees import KeyPath, tree_map

Fill = tuple[StoredTensor, LiveTensor]
"""A stored tensor, and the live tensor that takes its values."""

_ALWAYS_SKIPPABLE = (RNG_ENTRY, BASE_CHECK)
"""The names that `skip` always accepts: the global RNGs, and the check of an adapter's base."""
_MOST_PROBLEMS = 30


class RestorePlan:
    """Collects the mismatches, the tensors to fill and the actions of one restore.

    Each entry adds to it. Then it is checked, the tensors are filled, and the actions run in order.
    """

    def __init__(
        self,
        location: str,
        *,
        skip: Iterable[str] = (),
        cast: bool = False,
        entries: Iterable[str] = (),
        terms: CallerTerms = RUN_TERMS,
        guess_overrides: bool = True,
    ) -> None:
        self.guess_overrides = guess_overrides
        """Whether to warn of each setting that differs from the saved one, though training may have changed it."""
        self.location = location
        self.terms = terms
        self.cast = cast
        """Whether floats may come from another precision, as starting weights may."""
        self.skip = tuple(skip)
        self.fresh: set[Hashable] = set()
        """The `identity` of each live tensor that is skipped, under any of its names."""
        self.containers: set[int] = set()
        """The ids of the live dicts and lists that have been filled. One can stand in two entries."""
        self._entries = set(entries)
        self.skips_used: set[str] = set()
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.fills: list[Fill] = []
        self._actions: list[tuple[str, Callable[[], object]]] = []
        self._sources: dict[Hashable, tuple[str, StoredTensor]] = {}
        self._taken: dict[torch.device, list[tuple[int, int]]] = defaultdict(list)
        self._built: dict[StoredTensor, torch.Tensor] = {}
        self._casts: set[str] = set()
        self._accounted: set[StoredTensor] = set()
        self._last: list[Callable[[], None]] = []

    def mismatch(self, problem: str) -> None:
        """Record something that does not fit. `check` reports all of these together."""
        self.problems.append(problem)

    def note(self, text: str) -> None:
        """Add a warning to log once the restore has succeeded."""
        self.notes.append(text)

    def then(self, entry: str, action: Callable[[], object]) -> None:
        """Add an action to run once every tensor is checked and filled."""
        self._actions.append((entry, action))

    def lastly(self, check: Callable[[], None]) -> None:
        """Put off a piece of planning until every entry has made its plan."""
        self._last.append(check)

    def settle(self) -> None:
        """Do the planning that `lastly` put off."""
        while self._last:
            self._last.pop(0)()

    def skips(self, entry: str, name: str | None = None) -> bool:
        """Tell whether the user asked for this entry, or this tensor of it, to start fresh."""
        hits = []
        for pattern in self.skip:
            # A pattern that starts with one entry's name must not hit a like-named part of another.
            elsewhere = pattern.partition(".")[0] in self._entries - {entry}
            names = [entry] if name is None else [] if elsewhere else [f"{entry}.{name}", name]
            if any(n == pattern or fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in names):
                hits.append(pattern)
        self.skips_used.update(hits)
        return bool(hits)

    def match(self, entry: str, saved: Mapping[str, StoredTensor], live: Mapping[str, LiveTensor]) -> None:
        """Fill the live tensors from the saved ones of the same names. Each must be accounted for, on both sides."""
        skipped = {name for name in (*saved, *live) if self.skips(entry, name)} if self.skip else set()
        fresh = {identity(live[name]) for name in skipped if name in live and not unsavable(live[name])}
        self.fresh |= fresh
        if missing := [name for name in live if name not in saved and name not in skipped]:
            self.mismatch(f"{entry}: {_count(missing)} not in the checkpoint: {listed(missing)}")
        if surplus := [name for name in saved if name not in live and name not in skipped]:
            self.mismatch(f"{entry}: {_count(surplus)} only in the checkpoint: {listed(surplus)}")
        for name, target in live.items():
            if name in saved and name not in skipped and not (fresh and identity(target) in fresh):
                self.fill(f"{entry}.{name}", saved[name], target)

    def fill(self, label: str, stored: StoredTensor, target: LiveTensor) -> None:
        """Fill one live tensor in place, or report why it does not fit."""
        if cause := unsavable(target):
            return self.mismatch(f"{label} cannot be filled: {cause}")
        if stored.shape != target.shape:
            return self.mismatch(f"{label} has shape {list(stored.shape)} in the checkpoint, {list(target.shape)} here")
        if TORCH_DTYPES.get(stored.dtype) != target.dtype:
            here = str(target.dtype).removeprefix("torch.")
            if not (self.cast and stored.dtype.kind == "float" and target.dtype.is_floating_point):
                return self.mismatch(f"{label} is {stored.dtype.name} in the checkpoint, {here} here")
            self._note_cast(label, stored, target, here)
        first_label, first = self._sources.setdefault(identity(target), (label, stored))
        if first_label == label:
            self.fills.append((stored, target))
            self.reserve(target)
        elif first is not stored and not same_bits(first, stored):
            self.mismatch(f"{first_label} and {label} are one tensor here, but differ in the checkpoint")
        return None

    def pass_over(self, tensors: Iterable[StoredTensor]) -> None:
        """Declare that no live tensor takes these stored ones, as when they were only computed for a library's file."""
        self._accounted.update(tensors)

    def reserve(self, tensor: LiveTensor) -> None:
        """Mark a tensor's memory as taken, so that `build` does not reuse an alias of it for another stored tensor."""
        for part in () if unsavable(tensor) else local_values(tensor):
            if not self._is_taken(part):
                insort(self._taken[part.device], _extent(part))

    def _is_taken(self, part: torch.Tensor) -> bool:
        (start, stop), taken = _extent(part), self._taken[part.device]
        before = bisect_left(taken, (stop, 0))
        return start < stop and before > 0 and taken[before - 1][1] > start

    def build(self, label: str, saved: Any, live: Any = None, *, like: torch.Tensor | None = None) -> Any:
        """Rebuild a saved tree with real tensors: the live tree's where they fit, or new ones placed as `like` is.

        The containers are new. The tensors have their values once the plan has been carried out.
        """

        def build_leaf(leaf: Any, path: KeyPath) -> Any:
            if not isinstance(leaf, StoredTensor | Tagged):
                return leaf
            name, counterpart = ".".join((label, *map(str, path))), _counterpart(live, path)
            if isinstance(leaf, StoredTensor):
                return self._tensor(name, leaf, counterpart, like)
            return self._tagged(name, leaf, counterpart, like)

        return tree_map(build_leaf, saved, keys=True)

    def check(self) -> None:
        """Raise one MismatchError that lists everything that does not fit."""
        self.settle()
        if unused := [
            pattern for pattern in self.skip if pattern not in self.skips_used and pattern not in _ALWAYS_SKIPPABLE
        ]:
            self.mismatch(f"skip names {listed(map(repr, unused))}, but there is no such entry or tensor")
        if self.problems:
            lines = self.problems[:_MOST_PROBLEMS]
            if len(self.problems) > len(lines):
                lines.append(f"and {len(self.problems) - len(lines):,} more")
            raise MismatchError(
                f"{self.location} does not fit {self.terms.target}:\n"
                + "".join(f"  {line}\n" for line in lines)
                + f"Nothing was changed. {self.terms.on_mismatch}".rstrip()
            )

    def finish(self) -> None:
        """Run the actions. Call this when the tensors are filled."""
        for entry, action in self._actions:
            try:
                action()
            except CheckpointError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"{self.terms.name_of(entry)} refused what {self.location} holds for it: "
                    f"{type(error).__name__}: {error}\n"
                    "The state is now partly restored; do not train on it. The checkpoint is unchanged."
                ) from error

    def _tensor(self, label: str, stored: StoredTensor, live: Any, like: torch.Tensor | None) -> Any:
        if isinstance(live, GlobalTensor):  # Only its engine could make another.
            self.fill(label, stored, live)
            return live
        if isinstance(live, torch.Tensor) and not live.is_sparse:
            if live.requires_grad and live.is_leaf:  # An optimizer may hold it, so it cannot be replaced.
                self.fill(label, stored, live)
                self._built.setdefault(stored, live)
                return live
            if stored not in self._built and self._can_reuse(stored, live):
                self.fill(label, stored, live)
                self._built[stored] = live
        if stored not in self._built:
            self._built[stored] = _new_tensor(stored, like, live)
            self.fills.append((stored, self._built[stored]))
        return self._built[stored]

    def _can_reuse(self, stored: StoredTensor, live: torch.Tensor) -> bool:
        """Tell whether a live tensor can be filled in place. A new object often starts with one tensor in two roles."""
        if unsavable(live) or live.requires_grad or live.is_inference():
            return False
        part = local(live)
        expanded = any(size > 1 and not stride for size, stride in zip(part.shape, part.stride(), strict=True))
        taken = self._is_taken(part)
        return (live.shape, live.dtype) == (stored.shape, TORCH_DTYPES.get(stored.dtype)) and not (expanded or taken)

    def _tagged(self, label: str, saved: Tagged, live: Any, like: torch.Tensor | None) -> Any:
        if saved.tag == "dtype":
            dtype = vars(torch).get(saved.content)
            if not isinstance(dtype, torch.dtype):
                self.mismatch(f"{label} is the dtype {saved.content}, which this torch does not have")
            return dtype
        if saved.tag == "device":
            return torch.device(saved.content)
        if saved.tag == "size":
            return torch.Size(saved.content)
        if saved.tag == "parameter":
            tensor = self._tensor(label, saved.content[0], live, like)
            return tensor if tensor is live else torch.nn.Parameter(tensor, saved.content[1])
        indices, values, shape, coalesced = saved.content
        sparse = torch.sparse_coo_tensor(
            read_tensor(indices), read_tensor(values), shape, is_coalesced=coalesced, check_invariants=True
        )
        return sparse.to(_device_for(values, like, live))

    def _note_cast(self, label: str, stored: StoredTensor, target: LiveTensor, here: str) -> None:
        if (cast := f"{stored.dtype.name} to {here}") not in self._casts:
            self._casts.add(cast)
            self.note(f"Weights were cast from {cast}, such as {label}.")
        limit = torch.finfo(target.dtype).max
        if torch.finfo(TORCH_DTYPES[stored.dtype]).max > 2 * limit and not stored.buffer:
            for region in tiles(stored.shape, 8):
                values = np.abs(stored.read(region).astype(np.float64))
                if (values[np.isfinite(values)] > limit).any():
                    return self.mismatch(f"{label} holds values that overflow {here}")
        return None


def _counterpart(live: Any, path: KeyPath) -> Any:
    """Return the value at this path of a live tree, or None if the tree has no such place."""
    for key in path:
        if isinstance(live, Mapping):
            live = live.get(key)
        elif isinstance(live, list | tuple | deque) and isinstance(key, int) and 0 <= key < len(live):
            live = live[key]
        else:
            return None
    return live


def _new_tensor(stored: StoredTensor, like: torch.Tensor | None, live: Any) -> torch.Tensor:
    dtype = TORCH_DTYPES[stored.dtype]
    if like is not None and stored.shape and stored.shape == like.shape:
        tensor = torch.empty_like(like, dtype=dtype)
    elif like is not None and stored.shape and is_sharded(like):
        tensor = like.new_empty(stored.shape, dtype=dtype)
    elif is_sharded(live) and stored.shape == live.shape:
        tensor = torch.empty_like(live, dtype=dtype)
    else:
        tensor = torch.empty(stored.shape, dtype=dtype, device=_device_for(stored, like, live))
    advise_huge_pages(local(tensor))
    return tensor


def _device_for(stored: StoredTensor, like: torch.Tensor | None, live: Any) -> torch.device:
    if isinstance(live, torch.Tensor) and not live.is_meta:
        return live.device
    if like is not None and (stored.shape or stored.device != "cpu"):
        return like.device
    accelerator = torch.accelerator.current_accelerator(check_available=True) if stored.device != "cpu" else None
    return accelerator or torch.device("cpu")


def _extent(part: torch.Tensor) -> tuple[int, int]:
    """Return the range of addresses that a local tensor's values span."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return (part.data_ptr(), part.data_ptr() + reach * part.element_size()) if part.numel() else (0, 0)


def _count(names: list[str]) -> str:
    return "1 tensor is" if len(names) == 1 else f"{len(names):,} tensors are"
