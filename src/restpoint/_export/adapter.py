"""An adapter by itself, as its library loads it for inference."""

import dataclasses
from typing import Any

from restpoint._adapters.files import place
from restpoint._adapters.parts import LIVE, TRAINED
from restpoint._export.configs import cleaned, edited, is_local
from restpoint._export.folder import ModelFolder
from restpoint._export.options import Options
from restpoint._export.package import Model, Package, Tensor, Weights, is_castable
from restpoint._format.reader import StoredEntry
from restpoint._log import listed, log
from restpoint._stores import HubStore

_DETAILS = ("config", "adapter", "adapters", "transposed", "base", "class", "unchanged")


def add_adapter(package: Package, entry: StoredEntry, base: ModelFolder | None, options: Options) -> None:
    if options.rename or options.without or options.bundle_into or options.config or options.component:
        raise ValueError(
            "--rename, --without, --bundle-into, --config and --component work on a whole model. "
            "An adapter takes them only with --merge."
        )
    entry = dataclasses.replace(entry, details=_details(entry, base, options))
    placement = place(entry.layout, (name for name in entry.tensors if not name.startswith(LIVE)), entry.details)
    if beside := [name.removeprefix(TRAINED) for name in entry.tensors if name.startswith(TRAINED)]:
        log.warning(
            f"The run also trained {listed(beside)}. They ship beside the adapter, where restpoint loads them and its "
            "own library does not. --merge gives a model that has them."
        )
    model = Model("model", "", entry.layout, details=entry.details)
    for key, (names, metadata) in placement.weights.items():
        tensors: dict[str, Tensor] = {inner: entry.tensors[name] for inner, name in names.items()}
        # A scalar is a setting, such as alpha, and not a weight.
        floats = [name for name, tensor in tensors.items() if is_castable(tensor.dtype) and tensor.shape]
        dtypes = dict.fromkeys(floats, options.cast_to) if options.cast_to else {}
        inner, name = next(iter(names.items()))
        model.weights.append(Weights(key, tensors, dtypes, metadata, whole=True, prefix=name.removesuffix(inner)))
    package.models.append(model)
    for key, content in placement.configs.items():
        package.add(key, content)


def _details(entry: StoredEntry, base: ModelFolder | None, options: Options) -> dict[str, Any]:
    details = {key: entry.details[key] for key in _DETAILS if key in entry.details}
    hub = base.store if base and isinstance(base.store, HubStore) else None
    if "base" in details and (hub or is_local(details["base"].get("name") or "")):
        details["base"] = details["base"] | {"name": hub and hub.repo_id, "revision": hub and hub.commit}

    def final(config: dict[str, Any]) -> dict[str, Any]:
        if entry.layout == "peft":
            commit = details.get("base", {}).get("revision") or config.get("revision")
            config = config | {"inference_mode": True, "revision": hub.commit if hub else commit}
            config |= {"base_model_name_or_path": hub.repo_id} if hub else {}
        return cleaned(config, "the adapter's settings")

    if isinstance(details.get("config"), dict):
        details["config"] = final(edited(details["config"], options.set))
    elif options.set:
        raise ValueError("--set has nothing to edit: this adapter has no settings.")
    if "adapters" in details:
        details["adapters"] = {name: config and final(config) for name, config in details["adapters"].items()}
    return details
