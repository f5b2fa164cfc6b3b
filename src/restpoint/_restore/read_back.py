"""Proves a restore: reads back what the live objects hold afterwards, and compares it with the checkpoint."""

import math
import numbers
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from restpoint._errors import MismatchError
from restpoint._format.dtypes import Array
from restpoint._format.tensors import Region, StoredTensor
from restpoint._log import listed
from restpoint._progress import ProgressCallback
from restpoint._restore.digests import Digest, ReadDigests, readable
from restpoint._state.expectations import ABSENT, Converted, Expected
from restpoint._state.plan import RestorePlan
from restpoint._threads import for_each
from restpoint._torch.shards import GlobalTensor, local_parts, parts_by_index
from restpoint._torch.tensors import TORCH_DTYPES, holds, identity, is_sharded, unsavable

_HeldParts = list[tuple[Region, torch.Tensor]]


class _Outcome(Enum):
    SAME = 0
    ROUNDED = 1
    DIFFERENT = 2


def read_back(plan: RestorePlan, digests: ReadDigests, on_progress: ProgressCallback) -> None:
    """Raise MismatchError if a module or an optimizer does not hold a saved tensor. Note any other difference."""
    tensors: dict[tuple[StoredTensor, Hashable], Expected] = {}
    changed = []
    for item in list(plan.expectations()):  # All objects are asked first, since asking one may change another.
        if isinstance(item, Converted):
            _note_conversion(item, digests, plan)
        elif isinstance(item.saved, StoredTensor):
            if not digests.proves_small(item.saved, item.live):
                tensors.setdefault((item.saved, id(item.live) if _is_opaque(item.live) else identity(item.live)), item)
        elif not _same_value(item.saved, item.live):
            changed.append(item.label)
    wrong: list[str] = []
    rounded = []
    for item in _without_matching_digests(list(tensors.values()), digests, on_progress):
        outcome = _compare(item.saved, item.live)
        if outcome is _Outcome.DIFFERENT:
            (wrong if item.strict and item.saved not in plan.may_change else changed).append(item.label)
        elif outcome is _Outcome.ROUNDED and item.saved not in plan.casts:
            rounded.append(item.label)
    if wrong:
        raise MismatchError(
            f"{plan.location} was loaded, but {listed(wrong)} did not come back as saved. An object may change its "
            "values as it loads them, or two tensors may share memory here that did not when they were saved.\n"
            "The state is now partly restored; do not train on it. The checkpoint is unchanged."
        )
    if changed:
        plan.note(
            f"After loading, {listed(changed)} did not hold what was saved. Unless the object changes that on purpose "
            "as it loads, the run is not what it would have been."
        )
    if rounded:
        plan.note(f"Loading rounded {listed(rounded)} to another dtype, so the run is not bit for bit the same.")


def _is_opaque(live: Any) -> bool:
    """Tell whether a live value is anything but a tensor whose values can be read."""
    return not isinstance(live, torch.Tensor | GlobalTensor) or unsavable(live) is not None


def _parts(live: Any) -> _HeldParts:
    # The offsets that a DTensor reports were used to fill it, so they cannot vouch for the result.
    parts = parts_by_index(live) if is_sharded(live) else None
    return [(region, part.detach()) for region, part in (local_parts(live) if parts is None else parts) if part.numel()]


def _checks(saved: StoredTensor, live: Any, digests: ReadDigests) -> list[tuple[Digest, Any]] | None:
    """List the digests that together prove a live tensor, each with its values, or None if there are not enough."""
    if _is_opaque(live) or live.shape != saved.shape:
        return None
    found = [(digests.of(saved, region, live.dtype), readable(part)) for region, part in _parts(live)]
    return [(digest, part) for its, part in found for digest in its] if all(its for its, _ in found) else None


def _without_matching_digests(
    items: Sequence[Expected], digests: ReadDigests, on_progress: ProgressCallback
) -> Iterable[Expected]:
    """Return the items that their digests do not prove. Only those are read from the checkpoint again."""
    doubtful: set[int] = set()
    work = []
    for index, item in enumerate(items):
        if (checks := _checks(item.saved, item.live, digests)) is None:
            doubtful.add(index)
        work += [(index, digest, part) for digest, part in checks or ()]

    def check(job: tuple[int, Digest, Any]) -> None:
        index, digest, part = job
        if not digest.matches(part):
            doubtful.add(index)
        on_progress(0)

    # Loading ran on this thread's stream, and a copy from another thread would not wait for it.
    for_each(check, work, threads=4 if all(isinstance(part, np.ndarray) for _, _, part in work) else 1)
    return [items[index] for index in sorted(doubtful)]


def _compare(saved: StoredTensor, live: Any) -> _Outcome:
    if isinstance(live, numbers.Number | np.ndarray):  # An object may keep a saved tensor in a plainer form.
        array = np.array(live)
        live = torch.as_tensor(array).reshape(saved.shape) if array.size == saved.count else ABSENT
    if _is_opaque(live) or live.shape != saved.shape:
        return _Outcome.DIFFERENT
    parts = _parts(live)
    if not all(holds(part, saved, region) for region, part in parts):
        return _Outcome.DIFFERENT
    dtype = TORCH_DTYPES[saved.dtype]
    exact = live.dtype == dtype or all(holds(part.to(dtype), saved, region) for region, part in parts)
    return _Outcome.SAME if exact else _Outcome.ROUNDED


def _same_array(saved: Array, live: Array) -> bool:
    """Compare a few megabytes at a time, since a replay buffer may fill most of the memory."""
    if saved is live or saved.size != live.size:
        return saved is live
    flat, step = live.reshape(-1) if live.flags.c_contiguous else live.flat, 1 << 20
    parts = ((saved.reshape(-1)[at : at + step], flat[at : at + step]) for at in range(0, saved.size, step))
    return all(a.tobytes() == b.tobytes() if a.dtype == b.dtype else np.array_equal(a, b) for a, b in parts)


def _same_value(saved: Any, live: Any) -> bool:
    if isinstance(saved, np.ndarray):
        return _same_array(saved, live) if type(live) is np.ndarray else live is not ABSENT and live is not None
    if isinstance(live, torch.Tensor) and not _is_opaque(live) and live.numel() == 1 and not isinstance(saved, str):
        return bool(live == saved)  # torch turns the plain step of an old checkpoint into a tensor.
    if not isinstance(live, numbers.Number | np.generic | str):
        return live is not ABSENT and live is not None  # The object has made something else of it.
    return bool(saved == live) or (isinstance(saved, float) and math.isnan(saved) and live != live)


def _note_conversion(item: Converted, digests: ReadDigests, plan: RestorePlan) -> None:
    """Find each renamed tensor by its values, and name those that the hooks did more to, since they prove nothing."""
    unfilled, unknown = dict(item.live), []
    for name, saved in item.saved.items():
        for candidate, live in unfilled.items():
            checks = _checks(saved, live, digests)
            if checks is not None and all(digest.matches(part) for digest, part in checks):
                del unfilled[candidate]
                break
        else:
            unknown.append(name)
    sides = [f"took {listed(unknown)} from the checkpoint"] * bool(unknown)
    sides += [f"saw to {listed(unfilled)} here"] * bool(unfilled)
    if sides:
        plan.note(f"The load hooks of {item.entry} {', and '.join(sides)}. What they made of that was not checked.")
