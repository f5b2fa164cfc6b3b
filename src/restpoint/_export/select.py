"""Selects the set of weights to export, and the names of its tensors."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from restpoint._errors import CheckpointError, MismatchError, NotFoundError
from restpoint._foreign.contents import weights_entry
from restpoint._foreign.pickle.rebuild import Placeholder, Unreadable
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.names import is_ema_name
from restpoint._format.reader import Reader, StoredEntry, state_dicts_in
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log, option
from restpoint._stores import join

_T = TypeVar("_T")
_AVERAGE_PREFIXES = ("module.", "ema_model.")


class WeightChoice(NamedTuple):
    """A set of weights that can be exported."""

    entry: StoredEntry
    original: StoredEntry | None = None
    """The set that `entry` is an average of."""
    path: str = ""
    """Where it is stored, if not under its own name: an entry's name, or `entry.child` for a child of a module."""
    is_plain_data: bool = False
    """Whether it is a dict of tensors beside real sets, which may as well be statistics or a cache."""

    @property
    def is_ema(self) -> bool:
        return self.original is not None or is_ema_name(self.entry.name)

    @property
    def model(self) -> str:
        """The name of the set that this one is, or is an average of."""
        return (self.original or self.entry).name


def choices_in(reader: Reader, wanted: str | None = None) -> dict[str, WeightChoice]:
    """List a checkpoint's sets of weights by name, each average paired with the model that it averages.

    If the `wanted` name is that of a module's top-level child, that module's children take its place.
    """
    modules = reader.weight_sets()
    dicts = _state_dicts(reader, modules)
    found = {name: WeightChoice(entry) for name, entry in modules.items()} | _shadows(reader)
    found |= {name: WeightChoice(e, is_plain_data=bool(modules) and name != "model") for name, e in dicts.items()}
    if not found:
        raise NotFoundError(f"{reader.location} holds no weights.")
    plain = {name: c.entry for name, c in found.items() if not (is_ema_name(name) or c.is_plain_data)}
    if wanted and wanted not in found and (parent := _parent_of(wanted, found, reader.location)):
        children = _children(found.pop(parent).entry, {*found, parent}, wanted)
        plain = {name: c.entry for name, c in children.items() if not is_ema_name(name)}
        return _paired(children, plain) | _paired(found, {n: c.entry for n, c in found.items() if not is_ema_name(n)})
    return _paired(found, plain)


def _paired(found: Mapping[str, WeightChoice], plain: Mapping[str, StoredEntry]) -> dict[str, WeightChoice]:
    choices = dict(found)
    for name, choice in found.items():
        if is_ema_name(name):
            entry, original = _as_average(choice.entry, plain)
            choices[name] = WeightChoice(entry, original, choice.path, choice.is_plain_data and original is None)
    return choices


def _state_dicts(reader: Reader, modules: Mapping[str, StoredEntry]) -> dict[str, StoredEntry]:
    """Find the state dicts that were saved as plain data. One with a module's names shares that module's config."""
    found: dict[str, StoredEntry] = {}
    for name, entry in state_dicts_in(reader.entries).items() if reader.traits.declares_entries else ():
        found[name] = entry = weights_entry(name, entry.tensors, folder=name if modules else "")
        if twin := next((m for m in modules.values() if m.tensors.keys() == entry.tensors.keys()), None):
            found[name] = dataclasses.replace(twin, name=name, tensors=entry.tensors)
    return found


def _parent_of(wanted: str, found: Mapping[str, WeightChoice], location: str) -> str | None:
    """Name the set that has a top-level child called `wanted`, or `set.wanted`."""
    parents = [name for name, c in found.items() if {wanted, wanted.removeprefix(f"{name}.")} & {*child_names(c.entry)}]
    if len(parents) > 1:
        names = listed(f"{parent}.{wanted}" for parent in parents)
        raise NotFoundError(
            f"{location} has several modules called {wanted}. Choose one with {option('weights')}: {names}."
        )
    return parents[0] if parents else None


def child_names(entry: StoredEntry) -> list[str]:
    """List the top-level children of a whole model."""
    tops = (name.partition(".")[0] for name in entry.tensors if "." in name)
    return list(dict.fromkeys(tops)) if traits_of(entry.layout).whole_model else []


def _children(parent: StoredEntry, taken: Collection[str], wanted: str) -> dict[str, WeightChoice]:
    """Make a set of each top-level child of a module, and of each tensor that the module holds itself."""
    children = {}
    state = {**parent.tensors, **(parent.value() or {})}
    for top in dict.fromkeys(name.partition(".")[0] for name in state):
        path = f"{parent.name}.{top}"
        name = path if top in taken or top in state or path == wanted else top
        inner = {top: state[top]} if top in state else below(state, f"{top}.")
        # Its parent's config and base are not its own.
        entry = weights_entry(name, inner, folder=join(parent.folder, name))
        entry.details["prefix"] = f"{top}.{entry.details.get('prefix', '')}"
        children[name] = WeightChoice(entry, path=path)
    return children


def choose(choices: Mapping[str, WeightChoice], name: str | None, component: str | None, location: str) -> WeightChoice:
    """Pick the named set. The default is the main model's average, or else that model."""
    if name in choices and name:
        return choices[name]
    names = [*choices, *(f"{key}.{child}" for key, choice in choices.items() for child in child_names(choice.entry))]
    choices = {key: choice for key, choice in choices.items() if not choice.is_plain_data}
    main = next(
        (choices[key] for key in (component, "model", "net", "unet", "transformer") if key in choices and key), None
    )
    averages = [choice for choice in choices.values() if choice.is_ema]
    fitting = [choice for choice in averages if main is None or choice.original is main.entry]
    if name:
        problem = f"has no weights called {name!r}"
        raise NotFoundError(f"{location} {problem}. Choose one with {option('weights')}: {listed(names, 20)}.")
    if len(fitting) > 1 or not (fitting or main or len(choices) == 1):
        problem = "has several sets of weights"
        raise NotFoundError(f"{location} {problem}. Choose one with {option('weights')}: {listed(choices, 20)}.")
    if fitting:
        if original := fitting[0].original:
            others = option("weights", original.name)
            log.info(f"Exporting the EMA weights, {fitting[0].entry.name}. For the others, give {others}.")
        return fitting[0]
    if averages and main:
        others = listed(choice.entry.name for choice in averages)
        log.warning(
            f"Exporting {main.entry.name}, and not {others}, which has other tensors. Choose with {option('weights')}."
        )
    chosen = main or next(iter(choices.values()))
    if inner := [child for child in child_names(chosen.entry) if is_ema_name(child) and not chosen.is_ema]:
        log.warning(
            f"{chosen.entry.name} holds an average, {inner[0]}, beside its other weights, and all are exported. "
            f"For the average alone, give {option('weights', inner[0])}."
        )
    return chosen


def other_models(choices: Mapping[str, WeightChoice], chosen: WeightChoice) -> list[WeightChoice]:
    """List the checkpoint's other models: each one's average if an average was chosen, and else each one itself."""
    others = [choice for choice in choices.values() if choice.model != chosen.model and not choice.is_plain_data]
    averages = {choice.model: choice for choice in others if choice.original and chosen.is_ema}
    return [averages.get(choice.model, choice) for choice in others if choice.original is None]


def _as_average(entry: StoredEntry, plain: Mapping[str, StoredEntry]) -> tuple[StoredEntry, StoredEntry | None]:
    """Make an average exportable: drop its wrapper's prefix and counters, and add its model's other tensors.

    Also returns that model, if it is among the `plain` sets.
    """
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
        return dataclasses.replace(entry, tensors=tensors), None
    if tensors.keys() <= original.tensors.keys():
        averaged = {
            id(original.tensors[name]): tensor for name, tensor in tensors.items()
        }  # Ties hold for the average.
        tensors = {name: tensors.get(name) or averaged.get(id(own), own) for name, own in original.tensors.items()}
    inherits = entry.layout == Layout.MODULE and not traits_of(original.layout).needs_base
    layout = original.layout if inherits else entry.layout
    details = {key: value for key, value in original.details.items() if key != "prefix"} | entry.details
    return dataclasses.replace(entry, tensors=tensors, layout=layout, details=details), original


def _shadows(reader: Reader) -> dict[str, WeightChoice]:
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
                tensors = dict(zip(order, shadows or (), strict=True))
                found[key] = WeightChoice(StoredEntry(key, "weights", tensors, layout=Layout.MODULE), path=name)
                break
        else:
            log.warning(f"{name} holds averaged weights without their names, so they cannot be exported.")
    return found


def readable_tensors(entry: StoredEntry) -> dict[str, StoredTensor]:
    """Return a set's tensors. Raises if one cannot be read."""
    extra = entry.value() or {}
    if lost := [f"{name} ({value.why_unread})" for name, value in extra.items() if isinstance(value, Unreadable)]:
        raise CheckpointError(f"{entry.name} has tensors that cannot be read: {listed(lost)}.")
    if unread := [name for name, value in extra.items() if isinstance(value, Placeholder) and value.is_tensor]:
        raise CheckpointError(f"{entry.name} has tensors that safetensors cannot hold: {listed(unread)}.")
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


def below(tensors: Mapping[str, _T], prefix: str) -> dict[str, _T]:
    """Return the tensors whose names start with a prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def outside(tensors: Mapping[str, _T], modules: Iterable[str]) -> dict[str, _T]:
    """Return the tensors that belong to none of these modules."""
    prefixes = tuple(f"{module}." for module in modules)
    return {name: tensor for name, tensor in tensors.items() if not f"{name}.".startswith(prefixes)}
