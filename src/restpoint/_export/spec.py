"""Describes one model of an export before it is checked: its tensors and its config, with the user's edits."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from restpoint._errors import MismatchError, UsageError
from restpoint._export.configs import edited
from restpoint._export.folder import ModelFolder
from restpoint._export.mismatches import holds_adapter
from restpoint._export.options import ExportOptions
from restpoint._export.select import modules_called, outside, readable_tensors, renamed
from restpoint._foreign.base import ForeignEntry
from restpoint._format.computed import AnyTensor
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._hf.conventions import Conventions, recorded_conventions
from restpoint._hf.skeleton import Config
from restpoint._log import option


class ModelSpec(NamedTuple):
    """A model that is still to be checked against its config and its base."""

    subject: str
    """Its name in messages."""
    tensors: dict[str, AnyTensor]
    config: Config | None
    """The config that is written."""
    reference_config: Config | None
    """The config that the tensors must fit."""
    base: ModelFolder | None
    must_fit_base: bool
    """Whether the tensors must fit the base's too. If not, the base gives only their dtypes."""
    changed: bool = False
    """Whether names or the config were changed, so that only the library can tell whether they still fit."""
    merged: bool = False
    left_out: Sequence[str] = ()
    """The paths of the modules that the user left out."""
    generation_config: Config | None = None
    """For a merge, the one that the model had in training, which replaces the base's."""
    conventions: Conventions | None = None
    """What the live model declared when it was saved with this config."""
    has_hub_names: bool = False
    """Whether `save_pretrained` wrote these very names."""
    unused: Sequence[str] = ()
    """Tensors that an earlier export took over from its base, and that the model does not load."""


def whole_spec(
    entry: StoredEntry,
    own: Config | None,
    given: Config | None,
    base: ModelFolder | None,
    rename: Mapping[str, str],
    *,
    must_fit_base: bool,
) -> ModelSpec:
    """Describe a set of weights that is a whole model.

    Its config is the `given` one, or else the checkpoint's `own`, or else the base's. A base that supplies the config
    must always fit.
    """
    tensors: dict[str, AnyTensor] = {**renamed(readable_tensors(entry), rename, entry.details.get("prefix", ""))}
    of_base = base.config() if base else None
    config = given or own or of_base
    must_fit_base = base is not None and base.has_weights and not given and (must_fit_base or not own)
    changed = bool(rename or given or not own or holds_adapter(tensors)) and not must_fit_base
    spec = ModelSpec(entry.name, tensors, config, (must_fit_base and of_base) or config, base, must_fit_base, changed)
    as_saved = not rename and spec.reference_config is own
    return spec._replace(
        conventions=recorded_conventions(entry.details) if as_saved else None,
        has_hub_names=not rename and isinstance(entry, ForeignEntry) and entry.layout == Layout.TRANSFORMERS,
        unused=entry.details.get("unused", ()),
    )


def apply_edits(
    spec: ModelSpec, inlined: Mapping[str, AnyTensor], options: ExportOptions, other_parts: Collection[str]
) -> ModelSpec:
    """Add the `inlined` bundles' tensors, leave out the unwanted modules, and edit the config.

    `other_parts` are the bundles and components outside this model, which the option `without` can name as well.
    """
    tensors, edits = spec.tensors | dict(inlined), options["set"]
    found = modules_called(tensors, options["without"])
    rest = [name for name in options["without"] if name not in found and name not in other_parts]
    found |= modules_called(spec.base.tensors, rest) if spec.base and rest else {}
    if unknown := [name for name in options["without"] if name not in found and name not in other_parts]:
        raise MismatchError(
            f"{option('without', unknown[:1])}: there is no such module, bundle, component, file or folder. "
            "Nothing was written."
        )
    if edits and spec.config is None:
        raise UsageError(
            f"{option('set')} has nothing to edit: there is no config. Give {option('base')} or {option('config')}."
        )
    config = spec.config and edited(spec.config, edits)
    return spec._replace(
        tensors=outside(tensors, found.values()),
        config=config,
        # An edited config is its own reference, since the base's cannot be expected to have those keys.
        reference_config=config if edits else spec.reference_config,
        changed=spec.changed or bool(edits or found or inlined),
        left_out=list(found.values()),
        conventions=None if edits else spec.conventions,
    )
