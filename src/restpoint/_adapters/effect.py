"""Judges an adapter by what it does to each module. An untrained LoRA is half random numbers, and does nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from restpoint._adapters.fingerprints.record import as_float32
from restpoint._adapters.parts import LAYOUTS, Adapter, read_adapters
from restpoint._adapters.updates import MERGEABLE, Update, with_factors
from restpoint._errors import MismatchError
from restpoint._format.dtypes import Array
from restpoint._format.reader import Check, Reader, StoredEntry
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


@dataclass(frozen=True)
class ModuleEffect:
    """The figures are of the change to the module's weight; where `whole`, of the stored values themselves."""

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
    check: Check
    modules: list[ModuleEffect]


def adapter_entries(reader: Reader) -> list[StoredEntry]:
    return [entry for entry in reader.weight_sets().values() if entry.layout in LAYOUTS]


def effects(reader: Reader) -> list[Effect]:
    """The verdict on each adapter in a checkpoint, with the figures behind it."""
    found = []
    for entry in adapter_entries(reader):
        try:
            adapters = read_adapters(entry)
            for adapter in adapters:
                modules = list(_module_effects(entry, adapter))
                title = _title(entry, adapter, several=len(adapters) > 1)
                found.append(Effect(_verdict(f"effect of {title}", entry, adapter, modules), modules))
        except MismatchError as error:
            found.append(Effect(Check(f"effect of {entry.name}", "failed", str(error)), []))
    return found


def check_effect(reader: Reader) -> list[Check]:
    return [effect.check for effect in effects(reader)]


def warn_if_no_effect(reader: Reader) -> bool:
    """Warn of an entry in which training has changed nothing. It reads only as far as the first change."""
    warned = False
    for entry in adapter_entries(reader):
        modules = (module for adapter in read_adapters(entry) for module in _module_effects(entry, adapter))
        if all(module.changed is False for module in modules):
            warned = True
            log.warning(
                f"{entry.name} still has no effect after {reader.step} steps: training has changed none of its modules "
                f"in {reader.location}. Check that the optimizer holds its parameters, that they get gradients, and "
                "that the learning rate is above zero."
            )
    return warned


def _title(entry: StoredEntry, adapter: Adapter, *, several: bool) -> str:
    return f"{entry.name} ({' '.join(filter(None, (adapter.name, adapter.component)))})" if several else entry.name


def _verdict(name: str, entry: StoredEntry, adapter: Adapter, modules: list[ModuleEffect]) -> Check:
    if not modules:
        return Check(name, "failed", "it holds no tensors" if not adapter.replacements else "it holds only buffers")
    if empty := [module.module for module in modules if not module.parameters]:
        return Check(name, "failed", f"the tensors of {listed(empty)} are empty; a sharding engine leaves them so")
    if broken := [module.module for module in modules if not np.isfinite(module.largest)]:
        return Check(name, "failed", f"NaN or Inf in {listed(broken)}")
    # Diffusers loads a LoRA without settings: it takes the ranks from the shapes.
    if adapter.config is None and entry.layout in ("peft", "lycoris"):
        lacking = "adapter_config.json" if entry.layout == "peft" else f"{adapter.kind}_config in its metadata"
        return Check(name, "failed", f"its config is missing: there is no {lacking}")
    changed = [module for module in modules if module.changed]
    unchanged = [module.module for module in modules if module.changed is False]
    unknown = [module for module in modules if module.changed is None]
    count = sum(module.parameters for module in modules)
    size = f"{count:,} parameters in {len(modules):,} module{'s' * (len(modules) > 1)}"
    if not changed and unchanged and all(module.whole for module in unknown):
        aside = f" (but for {len(unknown):,} stored whole, which cannot be judged without the base)" if unknown else ""
        return Check(name, "failed", f"no effect: its {size} leave the base unchanged{aside}; it looks untrained")
    if not changed and not all(module.whole for module in unknown):
        why = adapter.shifts_base or adapter.kind
        return Check(name, "not checked", f"{size} are finite, but restpoint cannot work out the effect of {why}")
    judged = [module for module in changed if not module.whole] or changed or unknown
    share = sum(module.nonzero * module.parameters for module in judged) / sum(module.parameters for module in judged)
    detail = f"{size}, {share:.1%} non-zero, largest magnitude {number_text(max(m.largest for m in judged))}"
    if unchanged:
        detail += f"; leaves {len(unchanged):,} unchanged: {listed(unchanged)}"
    if not changed:
        detail += "; stored whole, with no record of the values before training"
    return Check(name, "passed", detail)


def _module_effects(entry: StoredEntry, adapter: Adapter) -> Iterator[ModuleEffect]:
    for update, factors in with_factors(adapter.updates):
        nonzero, largest, changed = _measure(update, factors)
        if changed and adapter.shifts_base:
            changed = None
        yield ModuleEffect(
            entry.name, adapter.name, update.module, update.algorithm, update.parameters, nonzero, largest, changed
        )
    watched = entry.details.get("unchanged")
    still = {id(entry.tensors[key]) for key in watched or () if key in entry.tensors}
    modules: dict[str, list[StoredTensor]] = {}
    for name, tensor in adapter.replacements.items():
        if not tensor.buffer:
            modules.setdefault(name.rpartition(".")[0] or name, []).append(tensor)
    for module, tensors in modules.items():
        nonzero, largest = _figures(block for tensor in tensors for block in _blocks(tensor))
        moved = None if watched is None else any(id(tensor) not in still for tensor in tensors)
        if moved is None and not nonzero and not adapter.updates:
            moved = False
        count = sum(tensor.count for tensor in tensors)
        yield ModuleEffect(entry.name, adapter.name, module, "whole", count, nonzero, largest, moved, whole=True)


def _measure(update: Update, factors: dict[str, Array]) -> tuple[float, float, bool | None]:
    share, size = _figures(factors.values())
    if not np.isfinite(size) or not update.parameters:
        return share, size, None
    if update.algorithm in MERGEABLE:
        # DoRA's magnitudes start as the base's own lengths, so they are no sign of training.
        biases = [factors["bias"] * update.scale] if "bias" in factors else []
        with np.errstate(over="ignore", invalid="ignore"):
            share, size = _figures(update.blocks(factors), biases)
        size *= abs(update.multiplier)
        return share, size, size != 0
    gates = {name: rest for name, rest in _GATES.get(update.algorithm, {}).items() if name in update.factors}
    if not gates:
        return share, size, None
    share, size = _figures(factors[name] - rest for name, rest in gates.items())
    return share, size, size != 0


def _blocks(tensor: StoredTensor) -> Iterator[Array]:
    for region in tiles(tensor.shape, tensor.dtype.size, 8 << 20):
        bits = tensor.read_bits(region)
        yield (
            np.abs(bits.view(tensor.dtype.numpy)) if tensor.dtype.kind == "complex" else as_float32(bits, tensor.dtype)
        )


def _figures(*sources: Iterable[Array]) -> tuple[float, float]:
    """The non-zero share and the largest magnitude."""
    count, nonzero, peaks = 0, 0, [0.0]
    for block in (block for source in sources for block in source if block.size):
        count += block.size
        nonzero += int(np.count_nonzero(block != 0))
        peaks += [float(block.max()), -float(block.min())]
    return nonzero / max(count, 1), abs(float(np.max(peaks)))
