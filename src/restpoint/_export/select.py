"""Which of a checkpoint's sets of weights is exported, and under which names."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from restpoint._adapters.parts import LAYOUTS
from restpoint._errors import CheckpointError, MismatchError, NotFoundError
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log

_T = TypeVar("_T")
_EMA = re.compile(r"(^|[_./-])ema($|[_./\d-])", re.IGNORECASE)
_AVERAGE_PREFIXES = ("module.", "ema_model.")


class Choice(NamedTuple):
    entry: StoredEntry
    twin: StoredEntry | None = None
    """The set that `entry` is an average of."""

    @property
    def is_ema(self) -> bool:
        return self.twin is not None or bool(_EMA.search(self.entry.name))


def choices_in(reader: Reader) -> dict[str, Choice]:
    sets = reader.weight_sets() | _shadows(reader)
    if not sets:
        raise NotFoundError(f"{reader.location} holds no weights.")
    plain = {name: entry for name, entry in sets.items() if not _EMA.search(name)}
    return {name: Choice(entry) if name in plain else _as_average(entry, plain) for name, entry in sets.items()}


def choose(choices: Mapping[str, Choice], name: str | None, component: str | None, location: str) -> Choice:
    """The named set. By default, the main model's average, or else that model."""
    if name in choices and name:
        return choices[name]
    main = next((choices[key] for key in (component, "model", "net") if key in choices and key), None)
    averages = [choice for choice in choices.values() if choice.is_ema]
    fitting = [choice for choice in averages if main is None or choice.twin is main.entry]
    if name or len(fitting) > 1 or not (fitting or main or len(choices) == 1):
        problem = f"has no weights called {name!r}" if name else "has several sets of weights"
        raise NotFoundError(f"{location} {problem}. Choose one with --weights: {listed(choices, 20)}.")
    if fitting:
        if twin := fitting[0].twin:
            log.info(f"Exporting the EMA weights, {fitting[0].entry.name}. For the others, give --weights {twin.name}.")
        return fitting[0]
    if averages and main:
        names = listed(choice.entry.name for choice in averages)
        log.warning(f"Exporting {main.entry.name}, and not {names}, which has other tensors. --weights chooses.")
    return main or next(iter(choices.values()))


def companions(choices: Mapping[str, Choice], chosen: Choice) -> list[StoredEntry]:
    """The checkpoint's further models: each one's average if an average was chosen, and else each one itself."""
    others = [
        choice for choice in choices.values() if (choice.twin or choice.entry) is not (chosen.twin or chosen.entry)
    ]
    averages = {choice.twin.name: choice.entry for choice in others if choice.twin and chosen.is_ema}
    return [averages.get(choice.entry.name, choice.entry) for choice in others if choice.twin is None]


def _as_average(entry: StoredEntry, plain: Mapping[str, StoredEntry]) -> Choice:
    """An average without its wrapper's prefix and counters, and with the buffers and frozen parts of its model."""
    tensors = dict(entry.tensors)
    for prefix in _AVERAGE_PREFIXES:
        inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        if inner and tensors.keys() & {"n_averaged", "initted"}:
            tensors = inner

    def closeness(other: StoredEntry) -> tuple[int, bool]:
        shared = sum(name in other.tensors and other.tensors[name].shape == t.shape for name, t in tensors.items())
        return shared, other.name in entry.name

    twin = max(plain.values(), key=closeness, default=None)
    if twin is None or 2 * closeness(twin)[0] <= len(tensors):
        return Choice(dataclasses.replace(entry, tensors=tensors))
    if tensors.keys() <= twin.tensors.keys():
        averaged = {id(twin.tensors[name]): tensor for name, tensor in tensors.items()}  # Ties hold for the average.
        tensors = {name: tensors.get(name) or averaged.get(id(own), own) for name, own in twin.tensors.items()}
    layout = twin.layout if entry.layout == "module" and twin.layout not in LAYOUTS else entry.layout
    details = {key: value for key, value in twin.details.items() if key != "prefix"} | entry.details
    return Choice(dataclasses.replace(entry, tensors=tensors, layout=layout, details=details), twin)


def _shadows(reader: Reader) -> dict[str, StoredEntry]:
    """Averages that are a bare list in the order of a model's parameters, as Diffusers' EMAModel keeps them."""
    found = {}
    for name, entry in reader.entries.items():
        if entry.role != "object" or not (reader.native or _EMA.search(name) or name.startswith("custom")):
            continue
        if not any("shadow_params" in key for key in entry.tensors):
            continue
        value = entry.value()
        shadows = value.get("shadow_params") if isinstance(value, dict) else None
        shapes = [getattr(shadow, "shape", None) for shadow in shadows or ()]
        # Only our own checkpoints keep the order of the parameters, and tell them from buffers.
        for model in reader.weight_sets().values() if reader.native and shadows else ():
            names = {tensor: key for key, tensor in reversed(list(model.tensors.items())) if not tensor.buffer}
            order = [key for key in model.tensors if key in set(names.values())]
            if [model.tensors[key].shape for key in order] == shapes:
                key = name if _EMA.search(name) else f"{name}_ema"
                found[key] = StoredEntry(key, "weights", dict(zip(order, shadows or (), strict=True)), layout="module")
                break
        else:
            log.warning(f"{name} holds averaged weights without their names, so they cannot be exported.")
    return found


def readable_tensors(entry: StoredEntry) -> dict[str, StoredTensor]:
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
            raise MismatchError(f"--rename gives two tensors the name {new}. Nothing was written.")
        result[new] = tensor
    if idle := [old for old in rules if old not in used]:
        starts = dict.fromkeys(f"{stripped}{name.partition('.')[0]}" for name in tensors)
        raise MismatchError(
            f"--rename has nothing to do: no tensor's name starts with {idle[0]!r}. They start with {listed(starts)}. "
            "Nothing was written."
        )
    return result


def modules_called(names: Iterable[str], parts: Sequence[str]) -> dict[str, str]:
    """For each part that is a module of these tensors, its path: it may be given by the end of that, if unique."""
    paths = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
    found = {}
    for part in parts:
        wanted = part.rstrip(".")
        fitting = [wanted] if wanted in paths else sorted(path for path in paths if path.endswith(f".{wanted}"))
        if len(fitting) > 1:
            raise MismatchError(f"--without {part} could mean {listed(fitting)}. Give one in full.")
        if fitting:
            found[part] = fitting[0]
    return found


def outside(tensors: Mapping[str, _T], modules: Iterable[str]) -> dict[str, _T]:
    prefixes = tuple(f"{module}." for module in modules)
    return {name: tensor for name, tensor in tensors.items() if not f"{name}.".startswith(prefixes)}
