"""Sorts what someone saved into entries: which dicts are weights, and which an optimizer, a scheduler or a scaler."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from restpoint._adapters.detect import adapter_layout
from restpoint._errors import UnsupportedError
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.containers import Container
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._foreign.values import count_in, resolved, tensors_in
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.names import WRAPPER_ATTRIBUTES
from restpoint._format.reader import Role, StoredEntry
from restpoint._format.tensors import StoredTensor

_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state")
_STEP_KEYS = ("global_step", "step", "global_steps", "iter_num")
"""The last two are DeepSpeed's and nanoGPT's."""
_PREFIXED_SETS = ("net", "net_ema")
_MODULE_LIMIT = 100_000
_OBJECT_LIMIT = 16
_ENTRY_LIMIT = 1000


class LazyTensors(Mapping[str, StoredTensor]):
    """Tensors that are found on first use, so that weights can be read without opening the optimizer's file."""

    def __init__(self, find: Callable[[], Mapping[str, StoredTensor]]) -> None:
        self._find = find

    @cached_property
    def _tensors(self) -> Mapping[str, StoredTensor]:
        return self._find()

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def state_entry(name: str, role: Role, read: Callable[[], Any], containers: Iterable[Container] = ()) -> ForeignEntry:
    """Make an entry that is not weights. `read` gives its value, and is not called until that is needed."""

    def tensors() -> dict[str, StoredTensor]:
        with suppress(UnsupportedError):  # They count as not read, and asking for the value raises it.
            return tensors_in(read(), name)
        return {}

    return ForeignEntry(name, role, LazyTensors(tensors), lambda: resolved(read()), containers=list(containers))


def entry_of_any(name: str, value: Any) -> Iterator[ForeignEntry]:
    """Sort out what a script has added to its tool's checkpoint under one key."""
    role = role_of(value, name) if isinstance(value, dict) else None
    if role == "weights":
        yield from weight_sets(name, value)
    else:
        yield state_entry("scaler" if role == "scaler" else name, role or "value", partial(_same, value))


def weights_entry(name: str, state: Mapping[str, Any], *, layout: str = "", folder: str = "") -> ForeignEntry:
    """Make a set of weights from a state dict, under the bare model's names. An adapter keeps its names on disk."""
    adapter = adapter_layout(state) if layout in ("", Layout.MODULE) else None
    entry = ForeignEntry(name, "weights", layout=adapter or layout or Layout.MODULE, folder=folder)
    if traits_of(entry.layout).whole_model:
        state, prefix = unwrapped(state)
        if prefix:
            entry.details["prefix"] = prefix
    entry.tensors = {key: value for key, value in state.items() if isinstance(value, StoredTensor)}
    if others := {key: value for key, value in state.items() if key not in entry.tensors}:
        entry.value = partial(resolved, others)
    return entry


def unwrapped(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """Take the wrappers out of the names, and give the prefix that all of them lost.

    DDP's `module.` goes only if every name has it: in any other place, it is a real child.
    """
    names = [".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES) for name in state]
    prefix = ""
    while names and len(prefix) < 50 and all(name.startswith("module.") for name in names):
        names, prefix = [name.removeprefix("module.") for name in names], prefix + "module."
    if len(set(names)) < len(names):
        return state, ""
    return dict(zip(names, state.values(), strict=True)), prefix


def weight_sets(name: str, state: Mapping[str, Any], *, split: bool = False) -> Iterator[ForeignEntry]:
    """Yield one set of weights, or two where `net.` lies beside `net_ema.`. `split` takes out a lone `net.` too."""
    entry = weights_entry(name, state)
    tops = {key.partition(".")[0] for key in entry.tensors}
    if not (split or tops == set(_PREFIXED_SETS)):
        yield entry
        return
    rest = dict(unwrapped(state)[0])
    for top in _PREFIXED_SETS:
        if part := {key[len(top) + 1 :]: rest.pop(key) for key in list(rest) if key.startswith(f"{top}.")}:
            entry = weights_entry(top, part)
            entry.details["prefix"] = f"{top}.{entry.details.get('prefix', '')}"
            yield entry
    if rest:
        yield weights_entry(name, rest)


def entries_of(tree: Any) -> list[ForeignEntry]:
    """Sort a saved tree into entries, weights first.

    The only set of weights is called "model". Among several, so is the one under a usual key, such as "state_dict".
    """
    tree = as_state(tree)
    if not isinstance(tree, dict):
        tree = dict(enumerate(tree)) if isinstance(tree, list | tuple) else {"value": tree}
    found = list(_sorted_out(tree, ()))
    if len(found) > _ENTRY_LIMIT:  # A table of something, not a few named objects.
        found = [item for item in found if item[1] == "weights"][:_ENTRY_LIMIT]
        found.append((("value",), "value", tree))
    last_keys = Counter(path[-1] for path, _, _ in found)
    sets = [path for path, role, _ in found if role == "weights"]
    main = sets[0] if len(sets) == 1 else next((path for key in _MODEL_KEYS for path in sets if path[-1] == key), None)
    entries: list[ForeignEntry] = []
    for path, role, value in found:
        name = path[-1] if last_keys[path[-1]] == 1 and not path[-1].isdigit() else ".".join(path)
        name = name.removesuffix("_state_dict") or name
        if role == "weights":
            entries += weight_sets("model" if path == main else name, value)
        else:
            entries.append(state_entry(name, role, partial(_same, value)))
    return sorted(entries, key=lambda entry: entry.role != "weights")


def step_of(tree: Any) -> int | None:
    """Find the step at the top of a saved tree."""
    if not isinstance(tree, dict):
        return None
    keys = (*_STEP_KEYS, "iteration") if "checkpoint_version" in tree else _STEP_KEYS  # Only Megatron's is known.
    return next((count for key in keys if (count := count_in(tree.get(key))) is not None), None)


def values_of(entries: Mapping[str, StoredEntry]) -> dict[str, Any]:
    """Read the entries that are plain values, by name."""
    return {name: entry.value() for name, entry in entries.items() if entry.role == "value"}


def _same(value: Any) -> Any:
    return value


def _sorted_out(tree: dict[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Role, Any]]:
    """Yield the path, role and value of each entry in a dict, down to three levels."""
    if role := role_of(tree, path[-1] if path else "model"):
        yield path or ("model" if role == "weights" else role,), role, tree
        return
    loose = {key: value for key, value in tree.items() if isinstance(key, str) and _is_state_item(key, value)}
    children = {key: value for key, value in tree.items() if key not in loose}
    objects = [key for key, value in children.items() if isinstance(value, Placeholder)] if not path else []
    children |= {key: as_state(children[key]) for key in objects[:_OBJECT_LIMIT]}
    below: list[tuple[tuple[str, ...], Role, Any]] = []
    for key, child in children.items():
        here = (*path, str(key)[:200])
        if isinstance(child, list) and len(child) <= 64 and all(isinstance(item, dict) for item in child):
            child = dict(enumerate(child))
        inner = list(_sorted_out(child, here)) if isinstance(child, dict) and len(path) < 3 else []
        below += inner if any(role != "value" for _, role, _ in inner) else [(here, "value", tree[key])]
    # Tensors beside other things are a model's if they are named like one's, or if nothing else could be.
    others = any(role == "weights" for _, role, _ in below)
    if _has_matrix(loose) and (any("." in key for key in loose) or not (others or path)):
        yield path or ("model",), "weights", loose
    else:
        yield from (((*path, key), "value", value) for key, value in loose.items())
    yield from below


def role_of(state: dict[Any, Any], name: str) -> Role | None:
    """Guess what kind of object a dict is the state of, from its keys."""
    if isinstance(state.get("param_groups"), list) or any(str(key).startswith("param_groups.") for key in state):
        return "optimizer"
    if "last_epoch" in state and ("_last_lr" in state or "base_lrs" in state or "patience" in state):
        return "scheduler"
    if "_schedulers" in state:
        return "scheduler"
    if "scale" in state and "_growth_tracker" in state:
        return "scaler"
    if state and all(isinstance(key, str) and _is_state_item(key, value) for key, value in state.items()):
        return "weights" if name in _MODEL_KEYS or _has_matrix(state) else None
    return None


def _is_state_item(key: str, value: Any) -> bool:
    if isinstance(value, StoredTensor) or (isinstance(value, Placeholder) and value.is_tensor):
        return True
    return key.endswith("_extra_state") or "._packed_params" in key


def _has_matrix(state: dict[str, Any]) -> bool:
    """Tell a model from a dict of losses or of RNG states."""
    return any(
        isinstance(value, Placeholder)
        or (isinstance(value, StoredTensor) and (len(value.shape) > 1 or (value.shape and value.dtype.kind == "float")))
        for value in state.values()
    )


def as_state(value: Any) -> Any:
    """Give the state dict of a module that was pickled whole, the items of a dict's subclass, or else the value."""
    if not isinstance(value, Placeholder):
        return value
    if "_parameters" not in value.fields:
        return value.items or value
    state: dict[str, Any] = {}
    waiting = [("", value)]
    for _ in range(_MODULE_LIMIT):
        if not waiting:
            return state
        prefix, module = waiting.pop()
        parameters, buffers, children = (_named(module, key) for key in ("_parameters", "_buffers", "_modules"))
        transient = module.fields.get("_non_persistent_buffers_set")
        for name, item in (parameters | buffers).items():
            if _is_state_item("", item) and not (isinstance(transient, set) and name in transient):
                state[prefix + name] = item
        waiting += [
            (f"{prefix}{n}.", child) for n, child in reversed(children.items()) if isinstance(child, Placeholder)
        ]
        if len(prefix) > 1000 or len(state) + len(waiting) > _MODULE_LIMIT:
            break
    return value


def _named(module: Placeholder, key: str) -> dict[str, Any]:
    items = module.fields.get(key)
    return (
        {name[:200]: item for name, item in items.items() if isinstance(name, str)} if isinstance(items, dict) else {}
    )
