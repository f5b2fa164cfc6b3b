"""Checks that a set of tensors is exactly what a model needs: none missing, none unexpected, each tie stored once."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from restpoint._export.mismatches import Mismatches
from restpoint._export.package import main_dtype
from restpoint._format.computed import AnyTensor, same_values
from restpoint._format.dtypes import DType
from restpoint._format.tensors import StoredTensor
from restpoint._hf.conventions import Conventions
from restpoint._hf.outline import ModelOutline, outlines_of
from restpoint._hf.skeleton import Config, Skeleton


class FittedTensors(NamedTuple):
    """The result of fitting tensors to a model."""

    tensors: dict[str, AnyTensor]
    """The tensors to write: without tied copies, and without those that the loader would ignore."""
    dtypes: dict[str, DType]
    """The dtype that each tensor has in the base."""
    mismatches: Mismatches
    tied: list[str]
    """The copies that are not among `tensors`."""
    spare: list[str]
    """The others that are not: those that the loader would ignore, and `droppable` ones without a place."""
    outline: ModelOutline


def fit(
    tensors: Mapping[str, AnyTensor],
    config: Config | None,
    base: Mapping[str, StoredTensor],
    *,
    must_fit_base: bool,
    ask_library: bool,
    droppable: Collection[str] = (),
    recorded: Conventions | None = None,
) -> FittedTensors:
    """Fit tensors to a base's, if any. The library has the last word if they differ, and always with `ask_library`.

    Unless they `must_fit_base`, only the library can find a mismatch, and the base gives only dtypes. Tensors that are
    `droppable` are spare if the library's model has no place for them. `recorded` is what the live model declared.
    """
    for outline in outlines_of(config or {}, base or tensors, recorded=recorded):
        is_library = isinstance(outline, Skeleton)
        fitted = _fit_to(outline, tensors, base, droppable if is_library else (), may_tie=bool(config))
        if not fitted.mismatches and not ask_library:
            break
    return fitted if must_fit_base or is_library else fitted._replace(mismatches=Mismatches())


def _fit_to(
    outline: ModelOutline,
    tensors: Mapping[str, AnyTensor],
    base: Mapping[str, StoredTensor],
    droppable: Collection[str],
    *,
    may_tie: bool,
) -> FittedTensors:
    routes = outline.routes(tensors)
    kept, places, untied, tied = _stored_once(tensors, routes.renamed, outline.ties)
    unknown = [name for name in routes.unknown if name not in droppable]
    if may_tie and not outline.knows_ties:
        tied += [name for name in unknown if _is_tied_copy(tensors[name], kept.values())]
        unknown = [name for name in unknown if name not in tied]
    firsts = {live: name for name, live in reversed(places.items())}
    twice = [name for name, live in places.items() if firsts[live] != name]
    # The loader passes over one prefix too many, such as a Lightning module's "model.". Other tools would not.
    names = {name: live if name.endswith(f".{live}") else name for name, live in places.items()}
    kept, places = {names[name]: kept[name] for name in kept}, {names[name]: places[name] for name in places}
    shapes = {live: kept[name].shape for name, live in places.items()}
    shapes |= {live: tensor.shape for live, tensor in routes.converted.items()}
    mismatches = Mismatches(
        missing=[live for live in outline.required if live not in shapes],
        unexpected=twice + unknown + [live for live in shapes if live not in outline.shapes],
        reshaped={
            live: (shape, needed)
            for live, shape in shapes.items()
            if (needed := outline.shapes.get(live, shape)) != shape
        },
        untied={} if untied and outline.always_ties else untied,
        can_untie=not untied or outline.can_untie,
    )
    # Parts are written as they are stored, for the loader to convert. Unknown tensors stay in case nothing can judge.
    unplaced = {name: name for name in (*routes.parts, *unknown)}
    kept |= {name: tensors[name] for name in unplaced}
    settled = {*routes.renamed, *unplaced, *tied}
    spare = [name for name in tensors if name not in settled]
    return FittedTensors(kept, _base_dtypes(outline, places | unplaced, base), mismatches, tied, spare, outline)


def _is_tied_copy(tensor: AnyTensor, others: Iterable[AnyTensor]) -> bool:
    """Tell whether a tensor that the base does without repeats another. Two vectors can be equal by chance."""
    return any(tensor is other or (len(tensor.shape) > 1 and same_values(tensor, other)) for other in others)


class _Placed(NamedTuple):
    tensors: dict[str, AnyTensor]
    places: dict[str, str]
    """The live name of each tensor."""
    untied: dict[str, str]
    """Those that should be tied, but differ from the tensor named here. They are kept."""
    copies: list[str]


def _stored_once(tensors: Mapping[str, AnyTensor], places: Mapping[str, str], ties: Mapping[str, str]) -> _Placed:
    """Keep the tensors that have `places`, and each tied one once: under its first name, where loaders look for it."""
    owners = {place: name for name, place in places.items() if place not in ties}
    placed = _Placed({}, {}, {}, [])
    for name, place in places.items():
        tensor = tensors[name]
        if place in ties and ties[place] not in owners:
            owners[ties[place]] = name
            name = place = ties[place]
        elif place in ties:
            if same_values(tensor, tensors[owners[ties[place]]]):
                placed.copies.append(name)
                continue
            placed.untied[name] = owners[ties[place]]
        placed.tensors[name], placed.places[name] = tensor, place
    return placed


def _base_dtypes(
    outline: ModelOutline, places: Mapping[str, str], base: Mapping[str, StoredTensor]
) -> dict[str, DType]:
    """Give each tensor the dtype that its place has in the base, or else the base's most common one."""
    routes = outline.routes(base)
    known = {live: base[name].dtype for name, live in routes.renamed.items()}
    known = {outline.ties.get(live, live): dtype for live, dtype in known.items()} | known
    known |= {name: tensor.dtype for name, tensor in routes.converted.items()}
    known |= {name: base[name].dtype for name in routes.parts}
    usual = main_dtype({name: (tensor.dtype, tensor.shape) for name, tensor in base.items()})
    return {name: dtype for name, place in places.items() if (dtype := known.get(place, usual))}
