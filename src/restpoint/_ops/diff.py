"""Compares the weights of two checkpoints, in any two formats and in bounded memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from restpoint._foreign.locate import moving_on, open_reader
from restpoint._format.dtypes import COMPONENT, Array, DType
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.run_config import ConfigChange, changes_between
from restpoint._format.spans import load_spans
from restpoint._format.tensors import Region, Shape, StoredTensor, tiles
from restpoint._log import listed
from restpoint._progress import ProgressCallback, ProgressFactory, no_bar
from restpoint._stores import Location
from restpoint._threads import for_each

_BATCH = 64 << 20
"""Bytes of both sides that are in memory at once."""
_TILE = 16 << 20
_BLOCK = 1 << 17
"""Values that are widened at once, so that they stay in the processor's cache."""

_Pair = tuple[StoredTensor, StoredTensor]


@dataclass
class TensorChange:
    """How much one tensor's values differ between the two checkpoints."""

    name: str
    count: int = 0
    differing: int = 0
    """How many elements differ: in their bits, or in their values if the two dtypes differ."""
    largest: float = 0.0
    """The largest absolute change. It is infinite if a value became NaN or Inf, or stopped being so."""
    change_norm: float = 0.0
    old_norm: float = 0.0
    """The norm of the old values that are finite."""

    @property
    def relative(self) -> float:
        """The norm of the change divided by that of the old values; infinite if those were all zero."""
        return self.change_norm / self.old_norm if self.old_norm else math.inf if self.change_norm else 0.0

    def add(self, other: "TensorChange") -> None:
        """Add the figures of another part of this tensor or module."""
        self.count += other.count
        self.differing += other.differing
        self.largest = max(self.largest, other.largest)
        self.change_norm = math.hypot(self.change_norm, other.change_norm)
        self.old_norm = math.hypot(self.old_norm, other.old_norm)


@dataclass
class ModuleChange(TensorChange):
    """The changes of a module's tensors, added up."""

    tensors: int = 0
    changed: int = 0


@dataclass
class Diff:
    """How the weights of the checkpoint at `b` differ from those of the one at `a`."""

    a: str
    b: str
    sets: list[tuple[str, str]] = field(default_factory=list)
    """The weight sets that were compared. If there are several, each name below starts with that of its set."""
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The tensors whose dtype changed, with both dtypes. Their values are compared too."""
    changed: list[TensorChange] = field(default_factory=list)
    """The tensors whose values differ, with the largest relative change first."""
    unchanged: list[TensorChange] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)
    """The tensors of a kind that restpoint cannot read, such as sparse ones."""
    notes: list[str] = field(default_factory=list)
    config: list[ConfigChange] = field(default_factory=list)
    """The settings that differ, if both have a config. They do not count for `equal`, which is about weights."""

    @property
    def different(self) -> bool:
        """Whether a difference was found."""
        return bool(self.added or self.removed or self.reshaped or self.retyped or self.changed)

    @property
    def equal(self) -> bool:
        """Whether every tensor was compared, and none differs."""
        return not (self.different or self.uncompared)

    def modules(self, depth: int | None = None) -> list[ModuleChange]:
        """Group the changes by the first `depth` parts of each name, or else by the module that owns the tensor."""
        modules: dict[str, ModuleChange] = {}
        for change in (*self.changed, *self.unchanged):
            name = ".".join(change.name.split(".")[:-1][:depth]) or change.name
            module = modules.setdefault(name, ModuleChange(name))
            module.add(change)
            module.tensors += 1
            module.changed += bool(change.differing)
        return sorted(modules.values(), key=_movement, reverse=True)


def _movement(change: TensorChange) -> tuple[float, float, int]:
    return change.relative, change.largest, change.differing


def diff(
    a: Reader | Location,
    b: Reader | Location,
    *,
    weights: str | None = None,
    new_weights: str | None = None,
    progress: ProgressFactory = no_bar,
) -> Diff:
    """Compare two checkpoints. `weights` names the weight set of both, unless `new_weights` names that of `b`."""

    def attempt() -> Diff:
        old, new = (side if isinstance(side, Reader) else open_reader(side) for side in (a, b))
        return _diff_readers(old, new, weights, new_weights, progress)

    return moving_on(attempt, *(side.location if isinstance(side, Reader) else side for side in (a, b)))


def _diff_readers(
    old: Reader, new: Reader, weights: str | None, new_weights: str | None, progress: ProgressFactory
) -> Diff:
    result, pairs = _match(old, new, weights, new_weights)
    if old.config is not None and new.config is not None:
        result.config = [*changes_between(old.config, new.config)]
    distinct = dict.fromkeys(pairs.values())  # Tied names are read once.
    with progress("compare", sum(tensor.nbytes for pair in distinct for tensor in pair)) as on_progress:
        totals = _measure(distinct, on_progress)
    for name, pair in pairs.items():
        change = TensorChange(name)
        change.add(totals[pair])
        (result.changed if change.differing else result.unchanged).append(change)
    result.changed.sort(key=_movement, reverse=True)
    return result


def _match(old: Reader, new: Reader, weights: str | None, new_weights: str | None) -> tuple[Diff, dict[str, _Pair]]:
    """Pair the tensors that can be compared, and start a result with all that their headers show."""
    result = Diff(old.location, new.location)
    old_sets, new_sets = old.weight_sets(), new.weight_sets()
    chosen = weights or new_weights or old.default_set or new.default_set
    if not chosen and min(len(old_sets), len(new_sets)) > 1 and old_sets.keys() & new_sets.keys():
        nothing = StoredEntry("", "weights")
        sides = [(f"{n}.", old_sets.get(n, nothing), new_sets.get(n, nothing)) for n in old_sets | new_sets]
    else:
        # One name serves both sides, unless a side has just one set, under another name.
        names = (weights, new_weights or weights)
        if weights and not new_weights and (weights in old_sets or weights in new_sets):
            names = (weights if len(old_sets) > 1 else None, weights if len(new_sets) > 1 else None)
        sides = [("", old.weight_set(names[0]), new.weight_set(names[1]))]
        for reader, sets, entry in ((old, old_sets, sides[0][1]), (new, new_sets, sides[0][2])):
            if not chosen and (rest := [name for name in sets if name != entry.name]):
                result.notes.append(f"{reader.location} also has {listed(rest)}, which was not compared.")
    pairs: dict[str, _Pair] = {}
    for prefix, before, after in sides:
        if before.name and after.name:
            result.sets.append((before.name, after.name))
        pairs |= _match_tensors(result, prefix, before, after)
    if result.added and result.removed and not pairs and not result.reshaped:
        result.notes.append(f"No name is in both: compare {result.removed[0]} with {result.added[0]}.")
    return result, pairs


def _match_tensors(result: Diff, prefix: str, before: StoredEntry, after: StoredEntry) -> dict[str, _Pair]:
    pairs = {}
    for name in {**before.tensors, **after.tensors}:
        a, b = before.tensors.get(name), after.tensors.get(name)
        if a and b and a.shape != b.shape:
            result.reshaped[prefix + name] = a.shape, b.shape
        elif a and b:
            pairs[prefix + name] = a, b
            if a.dtype != b.dtype:
                result.retyped[prefix + name] = a.dtype.name, b.dtype.name
    for own, other, names in ((before, after, result.removed), (after, before, result.added)):
        shared = {tensor: name for name, tensor in own.tensors.items() if name in other.tensors}
        for name in (name for name in own.tensors if name not in other.tensors):
            if twin := shared.get(own.tensors[name]):  # Most tools store tied weights under one name only.
                result.notes.append(f"{prefix}{name} is on one side only, where it is tied to {twin}.")
            else:
                names.append(prefix + name)
    extras = {name: value for entry in (before, after) for name, value in (entry.value() or {}).items()}
    result.uncompared += [prefix + name for name, value in extras.items() if getattr(value, "is_tensor", False)]
    if rest := [prefix + name for name in extras if prefix + name not in result.uncompared]:
        result.notes.append(f"Extra state is not compared: {listed(rest)}.")
    return pairs


def _measure(pairs: Iterable[_Pair], on_progress: ProgressCallback) -> dict[_Pair, TensorChange]:
    totals = {pair: TensorChange("") for pair in pairs}
    for batch in _batches(totals):
        arrays = [[np.empty(region.shape, tensor.dtype.bits) for tensor in pair] for pair, region in batch]
        load_spans(
            span
            for (pair, region), targets in zip(batch, arrays, strict=True)
            for tensor, target in zip(pair, targets, strict=True)
            for span in tensor.spans_into(target, region)
        )
        parts = [TensorChange("") for _ in batch]
        work = list(zip(parts, (pair for pair, _ in batch), arrays, strict=True))
        for_each(lambda item: _compare(*item), work, threads=4)
        for part, pair, targets in work:
            totals[pair].add(part)
            on_progress(sum(target.nbytes for target in targets))
        del arrays, work
    return totals


def _batches(pairs: Iterable[_Pair]) -> Iterator[list[tuple[_Pair, Region]]]:
    batch: list[tuple[_Pair, Region]] = []
    filled = 0
    for a, b in pairs:
        width = a.dtype.size + b.dtype.size
        for region in tiles(a.shape, width, _TILE) if a.count else ():
            if batch and filled + width * math.prod(region.shape) > _BATCH:
                yield batch
                batch, filled = [], 0
            batch.append(((a, b), region))
            filled += width * math.prod(region.shape)
    if batch:
        yield batch


def _compare(total: TensorChange, pair: _Pair, arrays: list[Array]) -> None:
    (a, b), (old_bits, new_bits) = pair, (array.reshape(-1) for array in arrays)
    is_narrow = all(tensor.dtype.kind == "float" and tensor.dtype.size <= 4 for tensor in pair)
    for first in range(0, len(old_bits), _BLOCK):
        sides = (old_bits[first : first + _BLOCK], a.dtype), (new_bits[first : first + _BLOCK], b.dtype)
        with np.errstate(all="ignore"):
            part = _compare_block(*sides, np.float32) if is_narrow else None
            # Single precision is twice as fast, but its squares overflow and underflow early.
            if part is None or not all(1e-15 < norm < 1e15 for norm in _norms_that_matter(part)):
                part = _compare_block(*sides, np.float64)
        total.add(part)


def _norms_that_matter(part: TensorChange) -> list[float]:
    return [part.old_norm, part.change_norm] if part.differing else [part.old_norm]


def _compare_block(before: tuple[Array, DType], after: tuple[Array, DType], precision: type) -> TensorChange:
    (x, dtype), (y, new_dtype) = before, after
    old = _widened(*before, precision)
    part = TensorChange("", len(x), old_norm=_norm(old))
    if not math.isfinite(part.old_norm):
        part.old_norm = _norm(old[np.isfinite(old)])
    if dtype == new_dtype:
        differs = x != y if dtype.size <= 8 else (x.view("u8") != y.view("u8")).reshape(-1, 2).any(1)
    else:
        new = _widened(*after, precision)
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
    part.differing = int(np.count_nonzero(differs))
    if part.differing:
        change = np.abs(_widened(*after, precision) - old)
        if not math.isfinite(change.max()):
            change = np.where(differs, np.where(np.isnan(change), math.inf, change), 0.0)
        part.largest, part.change_norm = float(change.max()), _norm(change)
    return part


def _widened(bits: Array, dtype: DType, precision: type) -> Array:
    if dtype.kind == "complex":
        return bits.view(COMPONENT[dtype.code].numpy).astype(np.float64).view(np.complex128)
    # Shifting bfloat16 spares the import of ml_dtypes.
    values = (
        np.left_shift(bits, 16, dtype=np.uint32).view(np.float32) if dtype.code == "BF16" else bits.view(dtype.numpy)
    )
    return values.astype(precision, copy=False)


def _norm(values: Array) -> float:
    parts = values.view(np.float64) if values.dtype.kind == "c" else values
    return math.sqrt(np.einsum("i,i->", parts, parts))
