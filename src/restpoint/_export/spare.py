"""Decides about tensors that a model's loader does not use, such as a draft head for speculative decoding."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from restpoint._errors import MismatchError
from restpoint._export.fit import FittedTensors
from restpoint._export.left_out import Reason, Supplier
from restpoint._export.package import Package
from restpoint._export.spec import ModelSpec
from restpoint._format.computed import AnyTensor
from restpoint._format.tensors import StoredTensor
from restpoint._hf.outline import ModelOutline
from restpoint._hf.skeleton import Skeleton, skeleton_of

# Masks and position tables, which old releases saved.
_RECOMPUTED = re.compile(r"(\b(attn|attention|crossattention)\.(masked_)?bias|inv_freq|position_ids|causal_mask)$")
# They serve a task of the pre-training, and would not fit the trained model.
_PRETRAINING_HEAD = re.compile(r"\b(pooler|seq_relationship|(discriminator|mask|lm)_predictions)\.")


def spare_tensors(
    package: Package, spec: ModelSpec, fitted: FittedTensors, stock: Mapping[str, StoredTensor]
) -> dict[str, AnyTensor]:
    """Return the tensors without a place in the model that ship all the same, and record the others.

    The checkpoint's own always ship. The base's ship if the export is the same model, with other values.
    """
    own = {} if spec.merged else {name: spec.tensors[name] for name in fitted.spare}
    names = fitted.spare if spec.merged else _unplaced(fitted.outline, stock, spec.tensors)
    of_base = {name: spec.tensors[name] if spec.merged else stock[name] for name in names}
    for place, tensors in ((Supplier.SOURCE, own), (Supplier.BASE, of_base)):
        package.leave_out(place, Reason.RECOMPUTED, _take(tensors, filter(_RECOMPUTED.search, tensors)))
    unfit = filter(_PRETRAINING_HEAD.search, of_base) if of_base and _is_same_model(spec, fitted.outline) else of_base
    package.leave_out(Supplier.BASE, Reason.NO_PLACE, _take(of_base, unfit))
    package.carried.setdefault(Supplier.BASE, []).extend(of_base)
    return own | of_base


def _take(tensors: dict[str, AnyTensor], names: Iterable[str]) -> list[str]:
    """Remove these tensors, and return their names."""
    return [name for name in list(names) if tensors.pop(name)]


def _unplaced(outline: ModelOutline, stock: Mapping[str, StoredTensor], own: Mapping[str, AnyTensor]) -> list[str]:
    """List the base's tensors that the checkpoint has nothing in the place of."""
    routes = outline.routes(stock)
    filled = {*outline.routes(own).renamed.values(), *outline.ties, *outline.ties.values()}
    # The outline of a base has a place for each of its tensors, and the library's only for those that it loads.
    placed = {name for name, live in routes.renamed.items() if isinstance(outline, Skeleton) or live in filled}
    placed.update(routes.parts)
    return [name for name in stock if name not in placed and name not in own]


def _is_same_model(spec: ModelSpec, outline: ModelOutline) -> bool:
    config = spec.base.config() if spec.base else None
    if config is None or not isinstance(outline, Skeleton):
        return False
    with suppress(MismatchError):  # The base's config does not build, so it is not the export's.
        original = outline if config == spec.reference_config else skeleton_of(config)
        return original is not None and original.shapes == outline.shapes
    return False
