"""Checks, in both directions, that tensors are what a config and a base call for."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from restpoint._export.configs import Config
from restpoint._export.mismatches import Differences
from restpoint._export.package import Tensor, main_dtype
from restpoint._format.dtypes import DType
from restpoint._format.tensors import StoredTensor, tiles
from restpoint._hf.declared import Declared, declared_by
from restpoint._hf.skeleton import Skeleton, skeleton_of


class Fit(NamedTuple):
    tensors: dict[str, Tensor]
    """Without tied copies, and without what the loader would ignore."""
    dtypes: dict[str, DType]
    """What each tensor's type is in the base."""
    differences: Differences


def fit(
    tensors: Mapping[str, Tensor],
    config: Config | None,
    base: Mapping[str, StoredTensor],
    *,
    app_state: bool,
    ask_library: bool,
    spare: Collection[str] = (),
) -> Fit:
    """Compare with the base's tensors, if any. The library has the last word where they differ, or if `ask_library`.

    A base that is not `binding` gives only types. `spare` are the names that may go if the model has no use for them.
    """
    quick = _against_base(tensors, config or {}, base)
    if config and (quick.differences or ask_library) and (skeleton := skeleton_of(config)):
        return _against_skeleton(tensors, skeleton, base, spare)
    return quick if app_state else quick._replace(differences=Differences([], [], {}))


def tied_by(config: Config, declared: Declared, base: Collection[str]) -> dict[str, str]:
    """The ties that hold. Where the config is silent, the base shows it: it stores a tied tensor only once."""
    flags = (part.get("tie_word_embeddings") for part in (config, config.get("text_config")) if isinstance(part, dict))
    flag = next((flag for flag in flags if flag is not None), None)
    stored = {name.removeprefix(f"{declared.prefix}.") for name in base}
    return {
        name: source
        for name, source in declared.ties.items()
        if flag or (flag is None and sum(n.removeprefix(f"{declared.prefix}.") in stored for n in (name, source)) == 1)
    }


def _against_base(tensors: Mapping[str, Tensor], config: Config, base: Mapping[str, StoredTensor]) -> Fit:
    declared = declared_by(config)

    def plain(name: str) -> str:
        return name.removeprefix(f"{declared.prefix}.")

    def is_ignored(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in declared.ignored)

    if any(len({*map(plain, names)}) < len(names) for names in (tensors, base)):
        declared = declared._replace(prefix="")
    ties = {plain(name): plain(source) for name, source in tied_by(config, declared, base).items()}
    mine = {plain(name): name for name in tensors}
    theirs = {ties.get(plain(name), plain(name)): tensor for name, tensor in base.items()}
    # The patterns are loose ("attn.bias" fits "c_attn.bias"), so they excuse only a name that one side lacks and that
    # no weight of its module goes with.
    stale = {
        key
        for key in (mine.keys() ^ theirs.keys() if base else ())
        if is_ignored(key) and not {f"{key.rpartition('.')[0]}.weight"} & {*mine, *theirs}
    }
    places = {name: key for key, name in mine.items() if key not in stale}
    kept, places, parted = _stored_once(tensors, places, ties, {plain(name): name for name in declared.ties.values()})
    if not base:
        return Fit(kept, {}, Differences([], [], {}, parted))
    names = {ties.get(plain(name), plain(name)): name for name in base}
    if not declared.ties and config and config.get("tie_word_embeddings") is not False:
        # No declaration can be read for a model with code of its own, so a copy that the base does without is a tie.
        shared = [kept[name] for name, key in places.items() if key in theirs and len(kept[name].shape) > 1]
        for name in [name for name, key in places.items() if key not in theirs]:
            if any(same_values(kept[name], other) for other in shared):
                del kept[name], places[name]
    filled = {*places.values(), *stale}
    differences = Differences(
        [names[key] for key in theirs if key not in filled],
        [name for name, key in places.items() if key not in theirs and name not in parted],
        {
            name: (kept[name].shape, theirs[key].shape)
            for name, key in places.items()
            if key in theirs and kept[name].shape != theirs[key].shape
        },
        parted,
    )
    return Fit(kept, _dtypes(places, {key: tensor.dtype for key, tensor in theirs.items()}, base), differences)


def _against_skeleton(
    tensors: Mapping[str, Tensor], skeleton: Skeleton, base: Mapping[str, StoredTensor], spare: Collection[str]
) -> Fit:
    routes = skeleton.routes(tensors)
    kept, places, parted = _stored_once(tensors, routes.renamed, skeleton.ties, {})
    firsts = {live: name for name, live in reversed(places.items())}
    twice = [name for name, live in places.items() if firsts[live] != name]
    # The loader passes over one prefix too many, such as a Lightning module's "model.". Other tools would not.
    names = {name: live if name.endswith(f".{live}") else name for name, live in places.items()}
    kept, places = {names[name]: kept[name] for name in kept}, {names[name]: places[name] for name in places}
    shapes = {live: kept[name].shape for name, live in places.items()}
    shapes |= {live: tensor.shape for live, tensor in routes.converted.items()}
    differences = Differences(
        [live for live in skeleton.required if live not in shapes],
        twice
        + [name for name in routes.unknown if name not in spare]
        + [n for n in shapes if n not in skeleton.shapes],
        {
            live: (shape, needed)
            for live, shape in shapes.items()
            if (needed := skeleton.shapes.get(live, shape)) != shape
        },
        {} if parted and skeleton.always_ties else parted,
    )
    stock = skeleton.routes(base)
    dtypes = {live: base[name].dtype for name, live in stock.renamed.items()}
    dtypes |= {name: tensor.dtype for name, tensor in (*stock.converted.items(), *((n, base[n]) for n in stock.parts))}
    kept |= {name: tensors[name] for name in routes.parts}
    return Fit(kept, _dtypes(places | {name: name for name in routes.parts}, dtypes, base), differences)


class _Placed(NamedTuple):
    tensors: dict[str, Tensor]
    places: dict[str, str]
    """The place in the model that each one fills."""
    parted: dict[str, str]
    """Those that should be tied, but differ from the tensor named here. They are kept."""


def _stored_once(
    tensors: Mapping[str, Tensor], places: Mapping[str, str], ties: Mapping[str, str], spelling: Mapping[str, str]
) -> _Placed:
    """The tensors that have `places`, each tied one once: under its first name, where every loader looks for it."""
    owners = {place: name for name, place in places.items() if place not in ties}
    placed = _Placed({}, {}, {})
    for name, place in places.items():
        tensor = tensors[name]
        if place in ties and ties[place] not in owners:
            owners[ties[place]] = name
            name, place = spelling.get(ties[place], ties[place]), ties[place]
        elif place in ties:
            if same_values(tensor, tensors[owners[ties[place]]]):
                continue
            placed.parted[name] = owners[ties[place]]
        placed.tensors[name], placed.places[name] = tensor, place
    return placed


def _dtypes(
    places: Mapping[str, str], known: Mapping[str, DType], base: Mapping[str, StoredTensor]
) -> dict[str, DType]:
    usual = main_dtype({name: (tensor.dtype, tensor.shape) for name, tensor in base.items()})
    return {name: dtype for name, place in places.items() if (dtype := known.get(place, usual))}


def same_values(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    if not isinstance(a, StoredTensor) or not isinstance(b, StoredTensor) or a.shape != b.shape:
        return False
    if a.dtype == b.dtype:
        return a.chunks == b.chunks or all(
            np.array_equal(a.read_bits(region), b.read_bits(region)) for region in tiles(a.shape, a.dtype.size)
        )
    return all(
        np.array_equal(a.read(region).astype(np.float64), b.read(region).astype(np.float64))
        for region in tiles(a.shape, 8)
    )
