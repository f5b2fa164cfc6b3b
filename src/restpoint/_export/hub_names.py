"""Gives a model's tensors the names and shapes that `save_pretrained` writes, or warns that they differ."""

from collections.abc import Collection, Mapping

from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.left_out import Reason, Supplier
from restpoint._export.package import Package, PackagedWeights
from restpoint._export.spec import ModelSpec
from restpoint._format.computed import AnyTensor
from restpoint._format.renaming import renamed
from restpoint._hf.conventions import conventions_of
from restpoint._hf.skeleton import Config, is_installed, skeleton_of
from restpoint._log import log, option


def use_hub_names(package: Package, weights: PackagedWeights, spec: ModelSpec, config: Config) -> None:
    """Rename and convert the weights in place. Those that already have the Hub's form, or no live place, stay."""
    if not is_installed("transformers"):
        raise CheckpointError(f"{option('hub_names', True)} needs Transformers, to ask it. Nothing was written.")
    if (skeleton := skeleton_of(config)) is None:
        log.warning(f"Transformers cannot build {spec.subject} from its config, so its tensors keep their names.")
        return
    places = skeleton.live_places(weights.tensors)
    stored = {live: name for name, live in places.items()}
    live = renamed(weights.tensors, places.get, spec.subject)
    package.leave_out(Supplier.SOURCE, Reason.RECOMPUTED, (stored[name] for name in skeleton.unsaved if name in live))
    rules = skeleton.saving_rules(_base_names(spec))
    saved = rules.apply({name: tensor for name, tensor in live.items() if name not in skeleton.unsaved})
    tensors: dict[str, AnyTensor] = {name: tensor for name, tensor in weights.tensors.items() if name not in places}
    dtypes = {name: weights.dtype_of(name) for name in tensors}
    for name, tensor, origin in saved:
        if tensors.setdefault(name, tensor) is not tensor:
            raise MismatchError(f"{spec.subject} has two tensors that would be saved as {name}. Nothing was written.")
        dtypes[name] = weights.dtype_of(stored[origin])
    weights.tensors, weights.dtypes = tensors, dtypes


def warn_of_live_names(tensors: Mapping[str, AnyTensor], spec: ModelSpec, config: Config) -> None:
    """Warn if `save_pretrained` would write other names. The library is asked only if nothing else tells."""
    base = _base_names(spec)
    # A checkpoint's record is of the architecture's usual rules, and a base's names may have called for others.
    conventions = conventions_of(config) or (None if base else spec.conventions)
    if (conventions and not conventions.renamed) or spec.has_hub_names or tensors.keys() <= {*base}:
        return
    if (skeleton := skeleton_of(config)) is None:
        return
    live = [name for name, place in skeleton.live_places(tensors).items() if name == place]
    if skeleton.saving_rules(base).changes(live):
        log.warning(
            f"{spec.subject} is exported under its names in memory, which differ from those that save_pretrained "
            "writes. Transformers 5 loads both. Older releases, vLLM and other tools may fail, or leave tensors at "
            f"random values: for them, give {option('hub_names', True)}."
        )


def _base_names(spec: ModelSpec) -> Collection[str]:
    """List the names in the base's files, unless restpoint wrote those, which may then be live names too."""
    return spec.base.tensors.keys() if spec.base and not spec.base.is_checksummed else ()
