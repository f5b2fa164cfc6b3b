"""Selects the set of weights to export, and the names of its tensors."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from restpoint._errors import CheckpointError, MismatchError, NotFoundError
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.names import is_ema_name
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log, option

_T = TypeVar("_T")
_AVERAGE_PREFIXES = ("module.", "ema_model.")


class WeightChoice(NamedTuple):
    """A set of weights that can be exported."""

    entry: StoredEntry
    original: StoredEntry | None = None
    """The set that `entry` is an average of."""

    @property
    def is_ema(self) -> bool:
        return self.original is not None or is_ema_name(self.entry.name)


def choices_in(reader: Reader) -> dict[str, WeightChoice]:
    """List a checkpoint's sets of weights by name, each average paired with the model that it averages."""
    sets = reader.weight_sets() | _shadows(reader)
    if not sets:
        raise NotFoundError(f"{reader.location} holds no weights.")
    plain = {name: entry for name, entry in sets.items() if not is_ema_name(name)}
    return {name: WeightChoice(entry) if name in plain else _as_average(entry, plain) for name, entry in sets.items()}


def choose(choices: Mapping[str, WeightChoice], name: str | None, component: str | None, location: str) -> WeightChoice:
    """Pick the named set. The default is the main model's average, or else that model."""
    if name in choices and name:
        return choices[name]
    main = next(
        (choices[key] for key in (component, "model", "net", "unet", "transformer") if key in choices and key), None
    )
    averages = [choice for choice in choices.values() if choice.is_ema]
    fitting = [choice for choice in averages if main is None or choice.original is main.entry]
    if name or len(fitting) > 1 or not (fitting or main or len(choices) == 1):
        problem = f"has no weights called {name!r}" if name else "has several sets of weights"
        raise NotFoundError(f"{location} {problem}. Choose one with {option('weights')}: {listed(choices, 20)}.")
    if fitting:
        if original := fitting[0].original:
            others = option("weights", original.name)
            log.info(f"Exporting the EMA weights, {fitting[0].entry.name}. For the others, give {others}.")
        return fitting[0]
    if averages and main:
        names = listed(choice.entry.name for choice in averages)
        log.warning(
            f"Exporting {main.entry.name}, and not {names}, which has other tensors. Choose with {option('weights')}."
        )
    return main or next(iter(choices.values()))


def other_models(choices: Mapping[str, WeightChoice], chosen: WeightChoice) -> list[StoredEntry]:
    """List the checkpoint's other models: each one's average if an average was chosen, and else each one itself."""
    others = [
        choice
        for choice in choices.values()
        if (choice.original or choice.entry) is not (chosen.original or chosen.entry)
    ]
    averages = {choice.original.name: choice.entry for choice in others if choice.original and chosen.is_ema}
    return [averages.get(choice.entry.name, choice.entry) for choice in others if choice.original is None]


def _as_average(entry: StoredEntry, plain: Mapping[str, StoredEntry]) -> WeightChoice:
    """Make an average exportable: drop its wrapper's prefix and counters, and add its model's other tensors."""
    tensors = dict(entry.tensors)
    for prefix in _AVERAGE_PREFIXES:
        inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        if inner and tensors.keys() & {"n_averaged", "initted"}:
            tensors = inner

    def closeness(other: StoredEntry) -> tuple[int, bool]:
        shared = sum(name in other.tensors and other.tensors[name].shape == t.shape for name, t in tensors.items())
        return shared, other.name in entry.name

    original = max(plain.values(), key=closeness, default=None)
    if original is None or 2 * closeness(original)[0] <= len(tensors):
        return WeightChoice(dataclasses.replace(entry, tensors=tensors))
    if tensors.keys() <= original.tensors.keys():
        averaged = {
            id(original.tensors[name]): tensor for name, tensor in tensors.items()
        }  # Ties hold for the average.
        tensors = {name: tensors.get(name) or averaged.get(id(own), own) for name, own in original.tensors.items()}
    inherits = entry.layout == Layout.MODULE and not traits_of(original.layout).needs_base
    layout = original.layout if inherits else entry.layout
    details = {key: value for key, value in original.details.items() if key != "prefix"} | entry.details
    return WeightChoice(dataclasses.replace(entry, tensors=tensors, layout=layout, details=details), original)


def _shadows(reader: Reader) -> dict[str, StoredEntry]:
    """Name the averages that are a bare list in the order of a model's parameters, as in Diffusers' EMAModel."""
    found = {}
    for name, entry in reader.entries.items():
        may_average = reader.traits.declares_entries or is_ema_name(name) or name.startswith("custom")
        if entry.role != "object" or not may_average:
            continue
        if not any("shadow_params" in key for key in entry.tensors):
            continue
        value = entry.value()
        shadows = value.get("shadow_params") if isinstance(value, dict) else None
        shapes = [getattr(shadow, "shape", None) for shadow in shadows or ()]
        # Only our own checkpoints keep the order of the parameters, and tell them from buffers.
        for model in reader.weight_sets().values() if reader.traits.marks_buffers and shadows else ():
            names = {tensor: key for key, tensor in reversed(list(model.tensors.items())) if not tensor.buffer}
            order = [key for key in model.tensors if key in set(names.values())]
            if [model.tensors[key].shape for key in order] == shapes:
                key = name if is_ema_name(name) else f"{name}_ema"
                found[key] = StoredEntry(
                    key, "weights", dict(zip(order, shadows or (), strict=True)), layout=Layout.MODULE
                )
                break
        else:
            log.warning(f"{name} holds averaged weights without their names, so they cannot be exported.")
    return found


def readable_tensors(entry: StoredEntry) -> dict[str, StoredTensor]:
    """Return a set's tensors. Raises if one cannot be read, and warns of other state, which is left out."""
    extra = entry.value() or {}
    if unread := [name for name, value in extra.items() if isinstance(value, Placeholder) and value.is_tensor]:
        raise CheckpointError(f"{entry.name} has tensors that safetensors cannot hold: {listed(unread)}.")
    if others := [name for name in extra if name != "n_averaged"]:
        log.warning(f"{entry.name} has extra state that is not a tensor, which is left out: {listed(others)}.")
    return dict(entry.tensors)


def renamed(tensors: Mapping[str, _T], rules: Mapping[str, str], stripped: str = "") -> dict[str, _T]:
    """Change each name's leading prefix by the longest rule that fits.

    A rule may also spell out the prefix that was `stripped` from the names when the set was read.
    """
    spelled = {old for old in rules if stripped and old.startswith(stripped[:-1])}
    spelled = {old for old in spelled if any((stripped + name).startswith(old) for name in tensors)}
    used = set()
    result: dict[str, _T] = {}
    for name, tensor in tensors.items():
        new = name
        for old in sorted(rules, key=len, reverse=True):
            if (whole := stripped + name if old in spelled else name).startswith(old):
                new = rules[old] + whole[len(old) :]
                used.add(old)
                break
        if new in result:
            raise MismatchError(f"{option('rename')} gives two tensors the name {new}. Nothing was written.")
        result[new] = tensor
    if idle := [old for old in rules if old not in used]:
        starts = dict.fromkeys(f"{stripped}{name.partition('.')[0]}" for name in tensors)
        raise MismatchError(
            f"{option('rename')} has nothing to do: no tensor's name starts with {idle[0]!r}. "
            f"They start with {listed(starts)}. Nothing was written."
        )
    return result


def modules_called(names: Iterable[str], parts: Sequence[str]) -> dict[str, str]:
    """Find the full path of each part that is a module of these tensors. A unique ending of the path names it too."""
    paths = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
    found = {}
    for part in parts:
        wanted = part.rstrip(".")
        fitting = [wanted] if wanted in paths else sorted(path for path in paths if path.endswith(f".{wanted}"))
        if len(fitting) > 1:
            raise MismatchError(f"{option('without', [part])} could mean {listed(fitting)}. Give one in full.")
        if fitting:
            found[part] = fitting[0]
    return found


def outside(tensors: Mapping[str, _T], modules: Iterable[str]) -> dict[str, _T]:
    """Return the tensors that belong to none of these modules."""
    prefixes = tuple(f"{module}." for module in modules)
    return {name: tensor for name, tensor in tensors.items() if not f"{name}.".startswith(prefixes)}
