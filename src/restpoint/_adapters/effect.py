"""Judges an adapter by what it does to each module of its base.

Its stored values do not tell: an untrained LoRA is half random numbers, and does nothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from restpoint._adapters.details import details_of
from restpoint._adapters.detect import PEFT_CONFIG
from restpoint._adapters.loadable import why_peft_cannot_load
from restpoint._adapters.parts import Adapter, read_adapters
from restpoint._adapters.updates import MERGEABLE, UnknownFactorsError, Update, with_factors
from restpoint._errors import MismatchError
from restpoint._format.dtypes import Array, as_float32
from restpoint._format.integrity import Check
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor, tiles
from restpoint._log import listed, log, number_text

# For algorithms whose change we do not work out: the factors that start at a value which turns the adapter off.
_GATES = {
    "adalora": {"lora_E": 0},
    "boft": {"boft_R": 0, "boft_s": 1},
    "glora": {"a2.weight": 0, "b2.weight": 0},
    "ia3": {"ia3_l": 1, "weight": 0},
    "oft": {"oft_R.weight": 0, "oft_blocks": 0, "rescale": 1},
    "vera": {"vera_lambda_b": 0},
}


class EffectOutcome(Enum):
    """What the check of an adapter's effect found."""

    EFFECTIVE = auto()
    UNTRAINED = auto()
    """Its data is sound, but it leaves the base as it is."""
    BROKEN = auto()
    """Tensors or settings are missing or unusable."""
    UNLOADABLE = auto()
    """Its data is sound, but its library would refuse it, or load only a part of it."""
    UNKNOWN = auto()
    """restpoint cannot work out what it does."""


_CHECK_OUTCOMES: dict[EffectOutcome, Literal["passed", "failed", "not checked"]] = {
    EffectOutcome.EFFECTIVE: "passed",
    EffectOutcome.UNTRAINED: "failed",
    EffectOutcome.BROKEN: "failed",
    EffectOutcome.UNLOADABLE: "failed",
    EffectOutcome.UNKNOWN: "not checked",
}


@dataclass(frozen=True)
class ModuleEffect:
    """Figures of the change to one module's weight, or, where it is stored `whole`, of the stored values."""

    entry: str
    adapter: str
    module: str
    algorithm: str
    parameters: int
    nonzero: float
    """A share, from 0 to 1."""
    largest: float
    """NaN or Inf if any value is."""
    changed: bool | None
    """None where that cannot be told from the checkpoint."""
    whole: bool = False


@dataclass(frozen=True)
class Effect:
    """The verdict on one adapter, with the figures behind it."""

    title: str
    outcome: EffectOutcome
    detail: str
    modules: list[ModuleEffect]

    @property
    def check(self) -> Check:
        """Return the verdict as `verify` reports it."""
        return Check(f"effect of {self.title}", _CHECK_OUTCOMES[self.outcome], self.detail)

    @property
    def damaged(self) -> bool:
        """Tell whether the verdict shows missing or broken data, and not merely a lack of training."""
        return self.outcome is EffectOutcome.BROKEN


class EffectMonitor:
    """Warns a run whose adapter or head is not learning. It reads back only the first checkpoint after step 0."""

    def __init__(self) -> None:
        self._done = False

    def after_commit(self, reader: Reader) -> None:
        """Look at a checkpoint that the run has just committed. A failure is logged, and never raised."""
        if self._done or not reader.step:
            return
        self._done = True
        try:
            _warn_if_no_effect(reader)
        except Exception as error:  # This is only advice, so nothing in it may stop training.
            log.warning(
                f"Could not check whether training changes the weights in {reader.location} "
                f"({type(error).__name__}: {error}). The checkpoint is saved, and training goes on."
            )


def effects(reader: Reader) -> list[Effect]:
    """Judge each adapter, head or trained part of a model that a checkpoint holds."""
    found = []
    for entry in _entries_with_base(reader):
        try:
            adapters = read_adapters(entry)
        except MismatchError as error:
            found.append(Effect(entry.name, EffectOutcome.BROKEN, str(error), []))
            continue
        for adapter in adapters:
            which = " ".join(filter(None, (adapter.name, adapter.component)))
            found.append(_judge(f"{entry.name} ({which})" if len(adapters) > 1 else entry.name, entry, adapter))
    return found


def _warn_if_no_effect(reader: Reader) -> None:
    """Warn of each entry in which training has changed nothing. It reads only as far as the first change."""
    for entry in _entries_with_base(reader):
        modules = (module for adapter in read_adapters(entry) for module in _module_effects(entry, adapter, []))
        if all(module.changed is False for module in modules):
            log.warning(
                f"{entry.name} still has no effect after {reader.step} steps: training has changed none of its modules "
                f"in {reader.location}. Check that the optimizer holds its parameters, that they get gradients, and "
                "that the learning rate is above zero."
            )


def _entries_with_base(reader: Reader) -> list[StoredEntry]:
    return [entry for entry in reader.weight_sets().values() if traits_of(entry.layout).needs_base]


def _judge(title: str, entry: StoredEntry, adapter: Adapter) -> Effect:
    misfits: list[MismatchError] = []
    modules = list(_module_effects(entry, adapter, misfits))
    proven = [str(error) for error in misfits if not adapter.variant and not isinstance(error, UnknownFactorsError)]
    if fault := next(iter(proven), None) or _fault(entry, adapter, modules):
        return Effect(title, EffectOutcome.BROKEN, fault, modules)
    settings = adapter.config if entry.layout == Layout.PEFT else None
    if settings is not None and (reason := why_peft_cannot_load(settings, adapter.tensors)):
        return Effect(title, EffectOutcome.UNLOADABLE, f"PEFT cannot load it: {reason}", modules)
    if misfits:
        detail = f"its values are finite, but restpoint cannot work out its effect. {misfits[0]}"
        return Effect(title, EffectOutcome.UNKNOWN, detail, modules)
    return Effect(title, *_verdict(adapter, modules), modules)


def _fault(entry: StoredEntry, adapter: Adapter, modules: list[ModuleEffect]) -> str | None:
    """Describe what is missing or broken in an adapter, if anything is."""
    if not adapter.updates and not adapter.replacements:
        return "it holds no tensors"
    pruned = {update.module for update in adapter.updates if _is_pruned(update)}
    if empty := [module.module for module in modules if not module.parameters and module.module not in pruned]:
        return f"the tensors of {listed(empty)} are empty; a sharding engine leaves them so"
    if broken := [module.module for module in modules if not np.isfinite(module.largest)]:
        return f"NaN or Inf in {listed(broken)}"
    # Diffusers loads a LoRA without settings: it takes the ranks from the shapes.
    if adapter.config is None and entry.layout in (Layout.PEFT, Layout.LYCORIS):
        lacking = PEFT_CONFIG if entry.layout == Layout.PEFT else f"{adapter.kind}_config in its metadata"
        return f"its config is missing: there is no {lacking}"
    return None


def _verdict(adapter: Adapter, modules: list[ModuleEffect]) -> tuple[EffectOutcome, str]:
    """Judge an adapter whose data is sound."""
    if not modules:
        return EffectOutcome.UNTRAINED, "it holds only buffers"
    changed = [module for module in modules if module.changed]
    unchanged = [module.module for module in modules if module.changed is False]
    unknown = [module for module in modules if module.changed is None]
    count = sum(module.parameters for module in modules)
    size = f"{count:,} parameters in {len(modules):,} module{'s' * (len(modules) > 1)}"
    if not changed and unchanged and all(module.whole for module in unknown):
        aside = f" (but for {len(unknown):,} stored whole, which cannot be judged without the base)" if unknown else ""
        return EffectOutcome.UNTRAINED, f"no effect: its {size} leave the base unchanged{aside}; it looks untrained"
    if not changed and not all(module.whole for module in unknown):
        why = adapter.shifts_base or adapter.variant or adapter.kind
        return EffectOutcome.UNKNOWN, f"{size} are finite, but restpoint cannot work out the effect of {why}"
    judged = [module for module in changed if not module.whole] or changed or unknown
    share = sum(module.nonzero * module.parameters for module in judged) / sum(module.parameters for module in judged)
    detail = f"{size}, {share:.1%} non-zero, largest magnitude {number_text(max(m.largest for m in judged))}"
    if unchanged:
        detail += f"; leaves {len(unchanged):,} unchanged: {listed(unchanged)}"
    if not changed:
        detail += "; stored whole, with no record of the values before training"
    return EffectOutcome.EFFECTIVE, detail


def _module_effects(entry: StoredEntry, adapter: Adapter, misfits: list[MismatchError]) -> Iterator[ModuleEffect]:
    """Measure each module in turn. One whose factors cannot be combined is unknown, and adds to `misfits`."""
    recorded = details_of(entry).unchanged
    unchanged = {id(entry.tensors[name]) for name in recorded or () if name in entry.tensors}

    def was_trained(*tensors: StoredTensor) -> bool | None:
        return None if recorded is None else any(id(tensor) not in unchanged for tensor in tensors)

    for update, factors in with_factors(adapter.updates):
        try:
            nonzero, largest, changed = _measure(update, factors)
        except MismatchError as error:
            misfits.append(error)
            (nonzero, largest), changed = _figures(factors.values()), None
        # DoRA's magnitudes start as the base's own lengths, so only the run's record shows whether they were trained.
        if changed is False and "magnitude" in factors and was_trained(update.factors["magnitude"]):
            changed = None
        if changed and adapter.shifts_base:
            changed = None
        yield ModuleEffect(
            entry.name, adapter.name, update.module, update.algorithm, update.parameters, nonzero, largest, changed
        )
    modules: dict[str, list[StoredTensor]] = {}
    for name, tensor in adapter.replacements.items():
        if not tensor.buffer:
            modules.setdefault(name.rpartition(".")[0] or name, []).append(tensor)
    for module, tensors in modules.items():
        nonzero, largest = _figures(block for tensor in tensors for block in _blocks(tensor))
        changed = was_trained(*tensors)
        if changed is None and not nonzero and not adapter.updates:
            changed = False
        count = sum(tensor.count for tensor in tensors)
        yield ModuleEffect(entry.name, adapter.name, module, "whole", count, nonzero, largest, changed, whole=True)


def _measure(update: Update, factors: dict[str, Array]) -> tuple[float, float, bool | None]:
    """Return the non-zero share and the largest magnitude of an update, and whether it changes its module."""
    share, size = _figures(factors.values())
    if not np.isfinite(size) or not update.parameters:
        return share, size, False if _is_pruned(update) else None
    if update.algorithm in MERGEABLE:
        biases = [factors["bias"] * update.scale] if "bias" in factors else []
        with np.errstate(over="ignore", invalid="ignore"):
            share, size = _figures(update.blocks(factors) if update.changes_weight else (), biases)
        size *= abs(update.multiplier)
        return share, size, size != 0
    gates = {name: rest for name, rest in _GATES.get(update.algorithm, {}).items() if name in update.factors}
    if not gates:
        return share, size, None
    share, size = _figures(factors[name] - rest for name, rest in gates.items())
    return share, size, size != 0


def _is_pruned(update: Update) -> bool:
    """Tell whether AdaLoRA cut a module's rank to zero. Its factors stay matrices; a sharding engine's do not."""
    matrices = all(len(tensor.shape) == 2 for tensor in update.factors.values())
    return update.algorithm == "adalora" and matrices and not update.parameters


def _blocks(tensor: StoredTensor) -> Iterator[Array]:
    for region in tiles(tensor.shape, tensor.dtype.size, 8 << 20):
        bits = tensor.read_bits(region)
        yield (
            np.abs(bits.view(tensor.dtype.numpy)) if tensor.dtype.kind == "complex" else as_float32(bits, tensor.dtype)
        )


def _figures(*sources: Iterable[Array]) -> tuple[float, float]:
    """Return the non-zero share and the largest magnitude of all the blocks."""
    count, nonzero, peaks = 0, 0, [0.0]
    for block in (block for source in sources for block in source if block.size):
        count += block.size
        nonzero += int(np.count_nonzero(block != 0))
        peaks += [float(block.max()), -float(block.min())]
    return nonzero / max(count, 1), abs(float(np.max(peaks)))
