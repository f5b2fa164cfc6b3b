"""The plan of a restore, which is worked out in full before anything changes."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from restpoint._errors import CheckpointError, MismatchError
from restpoint._format.reader import RNG_ENTRY, StoredEntry
from restpoint._format.tensors import Shape, StoredTensor, row_major, same_bits, tiles
from restpoint._log import listed
from restpoint._state.building import Reuse, TreeBuilder, empty_for
from restpoint._state.entry import MIXED_PRECISION, Entry
from restpoint._state.expectations import Converted, Expected
from restpoint._state.growing import Growth, is_within
from restpoint._state.skipping import means
from restpoint._state.strides import recorded_strides
from restpoint._state.terms import BASE_CHECK, RUN_TERMS, CallerTerms
from restpoint._torch.reserved import ReservedMemory
from restpoint._torch.shards import LiveTensor
from restpoint._torch.tensors import TORCH_DTYPES, identity, unsavable

Fill = tuple[StoredTensor, LiveTensor]
"""A stored tensor, and the live tensor that takes its values."""

_ALWAYS_SKIPPABLE = (RNG_ENTRY, BASE_CHECK)
"""The names that `skip` always accepts: the global RNGs, and the check of an adapter's base."""
_MOST_PROBLEMS = 30


class RestorePlan:
    """Collects the mismatches, the tensors to fill and the actions of one restore.

    Each entry adds to it. Then it is checked, the tensors are filled, the actions run in order, and the result is
    read back.
    """

    def __init__(
        self,
        location: str,
        *,
        skip: Iterable[str] = (),
        grow: Iterable[str] = (),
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
        self.growth = Growth(grow, self._entries)
        self.skips_used: set[str] = set()
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.fills: list[Fill] = []
        self._actions: list[tuple[str, Callable[[], object]]] = []
        self._sources: dict[Hashable, tuple[str, StoredTensor]] = {}
        self.reserved = ReservedMemory()
        """The memory through whose aliases no plain value may be filled."""
        self.built: dict[StoredTensor, torch.Tensor] = {}
        """The tensor that stands for each stored one in a built tree, so that tied ones come back tied."""
        self.casts: set[StoredTensor] = set()
        """The stored tensors that go into another dtype."""
        self.may_change: set[StoredTensor] = set()
        """The stored tensors that their module may convert as it loads, so that a difference is only a warning."""
        self._expectations: list[tuple[str, Callable[[], Iterable[Expected | Converted]]]] = []
        self._filled: list[Expected] = []
        self._strides: dict[StoredTensor, Shape] = {}
        self._any_precision = False
        self._noted_casts: set[str] = set()
        self._used: set[StoredTensor] = set()
        self._passed_over: set[StoredTensor] = set()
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

    def expect(self, entry: str, look: Callable[[], Iterable[Expected | Converted]]) -> None:
        """Add a look at an object after the actions, which pairs what it then holds with what was saved."""
        self._expectations.append((entry, look))

    def expectations(self) -> Iterator[Expected | Converted]:
        """Yield all that the read-back compares: what the objects show, and each live tensor that was filled."""
        for entry, look in self._expectations:
            with self._blaming(entry):
                yield from look()
        yield from self._filled

    def add(self, entry: Entry, saved: StoredEntry) -> None:
        """Let an entry plan its restore. Each stored weight must then have a use, and be found again afterwards."""
        self._strides.update(recorded_strides(saved))
        problems = len(self.problems)
        with self.any_precision(entry.takes_any_precision or bool(saved.details.get(MIXED_PRECISION))):
            entry.plan_restore(saved, self)
        if entry.role != "weights" or len(self.problems) > problems:
            return
        used = {name: tensor for name, tensor in saved.tensors.items() if tensor not in self._passed_over}
        self._used |= self.growth.originals
        if unused := [name for name, tensor in used.items() if tensor not in self._used]:
            self.mismatch(f"{entry.name}: {_count(unused)} in the checkpoint with no place here: {listed(unused)}")

        def look() -> Iterator[Expected]:
            held = entry.held()
            for name in (name for name in used if name in held):
                yield Expected(f"{entry.name}.{name}", self.growth.of(used[name], held[name]), held[name])

        self.expect(entry.name, look)

    @contextmanager
    def any_precision(self, allowed: bool = True) -> Iterator[None]:
        """Let the floats that are planned meanwhile come from another dtype, with a note, even in a resume."""
        before, self._any_precision = self._any_precision, allowed
        try:
            yield
        finally:
            self._any_precision = before

    def lastly(self, check: Callable[[], None]) -> None:
        """Put off a piece of planning until every entry has made its plan."""
        self._last.append(check)

    def settle(self) -> None:
        """Do the planning that `lastly` put off."""
        while self._last:
            self._last.pop(0)()

    def skips(self, entry: str, name: str | None = None) -> bool:
        """Tell whether the user asked for this entry, or this tensor of it, to start fresh."""
        hits = [pattern for pattern in self.skip if means(pattern, entry, name, self._entries)]
        self.skips_used.update(hits)
        return bool(hits)

    def match(self, entry: str, saved: Mapping[str, StoredTensor], live: Mapping[str, LiveTensor]) -> None:
        """Fill the live tensors from the saved ones of the same names. Each must be accounted for, on both sides."""
        saved = self.growth.apply(entry, saved, live) if self.growth.patterns else saved
        skipped = {name for name in (*saved, *live) if self.skips(entry, name)} if self.skip else set()
        fresh = {identity(live[name]) for name in skipped if name in live and not unsavable(live[name])}
        self.fresh |= fresh
        if missing := [name for name in live if name not in saved and name not in skipped]:
            self.mismatch(f"{entry}: {_count(missing)} not in the checkpoint: {listed(missing)}")
        if surplus := [name for name in saved if name not in live and name not in skipped]:
            self.mismatch(f"{entry}: {_count(surplus)} only in the checkpoint: {listed(surplus)}")
        for name, stored in saved.items():
            if name in skipped or (
                fresh and name in live and not unsavable(live[name]) and identity(live[name]) in fresh
            ):
                self.pass_over([stored])
            elif name in live:
                self.fill(f"{entry}.{name}", stored, live[name])

    def fill(self, label: str, stored: StoredTensor, target: LiveTensor, *, strict: bool = True) -> None:
        """Fill one live tensor in place, or report why it does not fit. `strict` is that of `Expected`."""
        if cause := unsavable(target):
            return self.mismatch(f"{label} cannot be filled: {cause}")
        if stored.shape != target.shape:
            shapes = f"{label} has shape {list(stored.shape)} in the checkpoint, {list(target.shape)} here"
            return self.mismatch(shapes + self._on_growing(stored, target))
        if not self.accepts_dtype(label, stored, target):
            return None
        self._used.add(stored)
        key = identity(target)
        if key not in self._sources:
            self._sources[key] = label, stored
            self.fills.append((stored, target))
            self._filled.append(Expected(label, stored, target, strict))
            self.reserved.add(target)
        elif (first := self._sources[key])[1] is not stored and not same_bits(first[1], stored):
            self.mismatch(f"{first[0]} and {label} are one tensor here, but differ in the checkpoint")
        return None

    def accepts_dtype(self, label: str, stored: StoredTensor, target: LiveTensor) -> bool:
        """Tell whether a live tensor's dtype can take the stored values, and report it if not."""
        if TORCH_DTYPES.get(stored.dtype) == target.dtype:
            return True
        here = str(target.dtype).removeprefix("torch.")
        may_cast = self.cast or self._any_precision
        if not (may_cast and stored.dtype.kind == "float" and target.dtype.is_floating_point):
            self.mismatch(f"{label} is {stored.dtype.name} in the checkpoint, {here} here")
            return False
        self._note_cast(label, stored, target, here)
        return True

    def new_tensor(self, stored: StoredTensor, *, like: torch.Tensor | None = None, live: Any = None) -> torch.Tensor:
        """Return a tensor that will have the stored values, placed as `live` or else `like` is. Tied names share it."""
        if stored not in self.built:
            self.built[stored] = empty_for(stored, self.strides_of(stored), like, live)
            self.fills.append((stored, self.built[stored]))
            self._used.add(stored)
        return self.built[stored]

    def strides_of(self, stored: StoredTensor) -> Shape | None:
        """Return the strides that a tensor had when it was saved, if they are known and were not the usual ones."""
        if stored in self._strides or len(stored.chunks) != 1:
            return self._strides.get(stored)
        strides = stored.chunks[0].strides  # `torch.save` writes a tensor as it lies.
        return None if strides == row_major(stored.shape) else strides

    def pass_over(self, tensors: Iterable[StoredTensor]) -> None:
        """Declare that no live tensor takes these stored ones, as when they were only computed for a library's file."""
        self._passed_over.update(tensors)

    def divert(self, start: int, copies: Mapping[int, torch.Tensor]) -> None:
        """From fill number `start` on, fill copies in place of the live tensors with these ids."""
        self.fills[start:] = [(stored, copies.get(id(target), target)) for stored, target in self.fills[start:]]
        self._filled = [expected for expected in self._filled if id(expected.live) not in copies]

    def targets(self) -> Collection[Hashable]:
        """Return the `identity` of each live tensor that gets stored values."""
        return self._sources.keys()

    def is_filled_with(self, tensor: torch.Tensor, stored: StoredTensor) -> bool:
        """Tell whether the plan already gives a live tensor these very values."""
        source = self._sources.get(identity(tensor))
        return source is not None and same_bits(source[1], stored)

    def build(
        self,
        label: str,
        saved: Any,
        live: Any = None,
        *,
        like: torch.Tensor | None = None,
        reuse: Reuse | None = None,
        libraries: Collection[str] = (),
    ) -> Any:
        """Rebuild a saved tree with new containers and new tensors, which have their values once the plan has run.

        The `live` tree shows the classes, devices and sharding to use, and `like` those of tensors that it lacks.
        None of its tensors is in the result, unless `reuse` chooses it. Only `libraries` may have objects in it.
        """
        return TreeBuilder(self, label, live, like, reuse, libraries).build(saved)

    def check(self) -> None:
        """Raise one MismatchError that lists everything that does not fit."""
        self.settle()
        if unused := [
            pattern for pattern in self.skip if pattern not in self.skips_used and pattern not in _ALWAYS_SKIPPABLE
        ]:
            self.mismatch(f"skip names {listed(map(repr, unused))}, but there is no such entry or tensor")
        if self.growth.unused:
            self.mismatch(f"grow names {listed(map(repr, sorted(self.growth.unused)))}, but there is no such tensor")
        if self.problems:
            lines = self.problems[:_MOST_PROBLEMS]
            if len(self.problems) > len(lines):
                lines.append(f"and {len(self.problems) - len(lines):,} more")
            raise MismatchError(
                f"{self.location} does not fit {self.terms.target}:\n"
                + "".join(f"  {line}\n" for line in lines)
                + f"Nothing was changed. {self.terms.on_mismatch}".rstrip()
            )

    def finish(self, read_back: Callable[[], None]) -> None:
        """Run the actions and then `read_back`, once the tensors are filled. The global RNGs come after both."""
        self._run(pair for pair in self._actions if pair[0] != RNG_ENTRY)
        read_back()
        self._run(pair for pair in self._actions if pair[0] == RNG_ENTRY)

    def release(self) -> None:
        """Let go of all tensors. The plan and its actions refer to each other, and would outlive the restore."""
        for held in (self.fills, self.built, self._actions, self._expectations, self._filled, self.reserved):
            held.clear()

    def _run(self, actions: Iterable[tuple[str, Callable[[], object]]]) -> None:
        for entry, action in actions:
            with self._blaming(entry):
                action()

    @contextmanager
    def _blaming(self, entry: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise MismatchError(
                f"{self.terms.name_of(entry)} refused what {self.location} holds for it: "
                f"{type(error).__name__}: {error}\n"
                "The state is now partly restored; do not train on it. The checkpoint is unchanged."
            ) from error

    def _on_growing(self, stored: StoredTensor, target: LiveTensor) -> str:
        if self.growth.allows(target):
            return "; grow cannot make a tensor smaller, or change its number of axes"
        return self.terms.on_larger if is_within(stored.shape, tuple(target.shape)) else ""

    def _note_cast(self, label: str, stored: StoredTensor, target: LiveTensor, here: str) -> None:
        self.casts.add(stored)
        if (cast := f"{stored.dtype.name} to {here}") not in self._noted_casts:
            self._noted_casts.add(cast)
            self.note(f"Weights were cast from {cast}, such as {label}.")
        limit = torch.finfo(target.dtype).max
        if torch.finfo(TORCH_DTYPES[stored.dtype]).max > 2 * limit and not stored.buffer:
            for region in tiles(stored.shape, 8):
                values = np.abs(stored.read(region).astype(np.float64))
                if (values[np.isfinite(values)] > limit).any():
                    return self.mismatch(f"{label} holds values that overflow {here}")
        return None


def _count(names: list[str]) -> str:
    return "1 tensor is" if len(names) == 1 else f"{len(names):,} tensors are"
