"""The entry for a PEFT model, or for a model into which PEFT has injected adapters."""

import enum
import json
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from peft import PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from restpoint._adapters.details import AdapterDetails, Settings, details_of
from restpoint._adapters.entries import adalora
from restpoint._adapters.entries.embeddings import ResizedEmbeddings
from restpoint._adapters.entries.partial import PartialEntry
from restpoint._adapters.entries.peft_keys import KeyMap, base_of, file_prefix, main_adapter
from restpoint._adapters.entries.peft_labels import peft_adapters, peft_label
from restpoint._adapters.entries.split import Split, in_training, statistics
from restpoint._adapters.names import LIVE
from restpoint._adapters.settings import differing_settings
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.models import layout_of
from restpoint._log import listed
from restpoint._state.plan import RestorePlan


class PeftEntry(PartialEntry):
    """Saves a model's adapters in the files that PEFT or Diffusers loads."""

    _keys: KeyMap
    """Set by `split`, which comes before every other use."""

    def __init__(self, name: str, model: Any) -> None:
        super().__init__(name, model, base_of(model))
        lora = all(config.peft_type == PeftType.LORA for config in model.peft_config.values())
        self.layout = Layout.DIFFUSERS_LORA if lora and layout_of(model) == Layout.DIFFUSERS else Layout.PEFT
        self._prefix = file_prefix(model, self.layout)

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.state_of(self.module)[0]

    def split(self) -> Split:
        tensors, extra = self.state_of(self.module)
        if not hasattr(self, "_keys") or self._keys.keys != tuple(tensors):
            self._keys = KeyMap(self.module, self.layout, tensors, self._subject)
        keys = self._keys
        if merged := [path for path, layer in keys.layers.items() if getattr(layer, "merged_adapters", None)]:
            raise CheckpointError(
                f"state[{self.name!r}] has its adapter merged into the base ({listed(merged, 2)}), so the two "
                "cannot be told apart. Nothing was changed. Call unmerge_adapter() first."
            )
        tensors |= keys.loose_tensors()
        base = {name: tensors[key] for name, key in keys.base.items()}
        adapter_tensors = {name: tensors[key] for name, key in keys.adapter_tensors.items()}
        extra = {key.removeprefix(keys.inner): value for key, value in extra.items()}
        wanted = in_training(base) | statistics(base) | (self._embeddings.among(base) - keys.bypassed)
        return Split(base, wanted, keys.stored, adapter_tensors, keys.bypassed, extra)

    def held(self) -> dict[str, torch.Tensor]:
        # Where the file's tensor is cut down, the live one is stored under its own key.
        return {LIVE + key: tensor for key, tensor in self.parameters().items()} | super().held()

    def computed(self, split: Split) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for adapter, keys in self._keys.computed.items():
            written = self._keys.ask_peft(adapter, self.state_of(self.module)[0])
            found |= {self._keys.name_in_checkpoint(adapter, key): written[key].detach() for key in keys}
        for adapter in self.module.peft_config:
            for name, axis, mask in self._adalora_factors(adapter, self._ranks_in_file(adapter)):
                if (factor := split.adapter_tensors[name]).shape[axis] != sum(mask):
                    found |= {name: adalora.cut(factor, axis, mask), LIVE + self._keys.adapter_tensors[name]: factor}
        return found

    def describe(self) -> AdapterDetails:
        configs = {adapter: self._settings(adapter) for adapter in self.module.peft_config}
        main, inner = main_adapter(self.module), self._keys.inner
        return AdapterDetails(
            model_class=type(self.base).__name__,
            adapter=main,
            config=configs.pop(main),
            adapters=dict(configs) or None,
            transposed=[path.removeprefix(inner) for path, layer in self._keys.layers.items() if _is_transposed(layer)],
            parameters=self._adapted_parameters() or None,
        )

    def label(self, name: str) -> str:
        return peft_label(name, self._prefix)

    def pair(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> dict[str, StoredTensor]:
        keys = self._keys
        theirs, configs = peft_adapters(saved, main_adapter(self.module), list(self.module.peft_config))
        if not any(label.startswith(LIVE) for label in theirs):
            self._leave_what_peft_rebuilds(theirs, split, plan)
            self._expand_cut_factors(theirs, configs, split, plan)
        tensors = {}
        live = {name: (keys.adapter_tensors[name], tensor) for name, tensor in split.adapter_tensors.items()}
        live |= {keys.stored[name]: (keys.base[name], tensor) for name, tensor in split.base.items()}
        # The live tensor's own copy comes first, where the file has one that was computed from it.
        labels = {name: (self.label(LIVE + key), self.label(name)) for name, (key, _) in live.items()}
        for name, (_, tensor) in live.items():
            if found := [theirs[label] for label in labels[name] if label in theirs]:
                tensors[name] = next((stored for stored in found if stored.shape == tensor.shape), found[0])
        known = {label for pair in labels.values() for label in pair}
        known |= {self.label(keys.name_in_checkpoint(a, key)) for a, names in keys.computed.items() for key in names}
        plan.pass_over({stored for label, stored in theirs.items() if label in known} - set(tensors.values()))
        if surplus := {label: stored for label, stored in theirs.items() if label not in known}:
            tensors |= surplus
            split.adapter_tensors |= {label: t for label, t in self._second_copies().items() if label in surplus}
        same_places = split.adapter_tensors.keys() == tensors.keys() - split.stored.values()
        self._compare_settings(configs, same_places, plan)
        self._compare_parameters(details_of(saved).parameters or {}, plan)
        return tensors

    def saved_settings(self, saved: StoredEntry) -> Mapping[str, Settings | None]:
        return peft_adapters(saved, main_adapter(self.module), list(self.module.peft_config))[1]

    def origin(self) -> tuple[str | None, str | None]:
        name, revision = super().origin()
        config = self.module.peft_config[main_adapter(self.module)]
        return name or config.base_model_name_or_path or None, revision or config.revision

    @cached_property
    def _embeddings(self) -> ResizedEmbeddings:
        return ResizedEmbeddings(self.base, *self.origin())

    def _leave_what_peft_rebuilds(self, theirs: dict[str, StoredTensor], split: Split, plan: RestorePlan) -> None:
        """Do without the live tensors that only restpoint saves, as far as PEFT's own loading does."""
        keys, lost = self._keys, []
        for adapter in self.module.peft_config:
            prompt = self.label(keys.name_in_checkpoint(adapter, "prompt_embeddings"))
            encoder = [name for name in split.adapter_tensors if name.startswith(f"{LIVE}prompt_encoder.{adapter}.")]
            if prompt in theirs and encoder == [f"{LIVE}prompt_encoder.{adapter}.embedding.weight"]:
                theirs[encoder[0]] = theirs.pop(prompt)
        for name, tensor in list(split.adapter_tensors.items()):
            if name.startswith(LIVE) and name not in theirs:
                if not tensor.requires_grad and not (keys.computed and isinstance(tensor, nn.Parameter)):
                    del split.adapter_tensors[name]
                elif not plan.skips(self.name, self.label(name)):
                    lost.append(name)
        if lost and keys.computed:
            plan.mismatch(
                f"{self.name}: PEFT's file holds only what was computed from the trained tensors, so it serves "
                "PeftModel.from_pretrained but cannot be restored"
            )

    def _second_copies(self) -> dict[str, torch.Tensor]:
        """Label the adapters' tensors by their live keys. PEFT saves those in a resized embedding again under them."""
        return {
            self.label(self._keys.name_in_checkpoint(adapter, f"{key}.".replace(f".{adapter}.", ".")[:-1])): tensor
            for key, tensor in self.parameters().items()
            for adapter in self.module.peft_config
            if f".{adapter}." in f"{key}."
        }

    def _expand_cut_factors(
        self, theirs: dict[str, StoredTensor], configs: Mapping[str, Settings | None], split: Split, plan: RestorePlan
    ) -> None:
        """Plan to fill an AdaLoRA that has all its ranks from a file that has only the kept ones."""
        for adapter in self.module.peft_config:
            pattern = (configs.get(adapter) or {}).get("rank_pattern") if self._is_adalora(adapter) else None
            for name, axis, mask in self._adalora_factors(adapter, adalora.kept_ranks(pattern, self.base)):
                factor, stored = split.adapter_tensors[name], theirs.get(self.label(name))
                shape = (*factor.shape[:axis], sum(mask), *factor.shape[axis + 1 :])
                is_cut = stored is not None and stored.shape == shape and sum(mask) < len(mask) == factor.shape[axis]
                if is_cut and not plan.skips(self.name, self.label(name)):
                    values = plan.build(f"{self.name}.{self.label(name)}", stored)
                    plan.then(self.name, partial(adalora.fill_from_cut, factor, axis, mask, values))
                    plan.pass_over([theirs.pop(self.label(name))])
                    del split.adapter_tensors[name]

    def _compare_settings(self, configs: Mapping[str, Settings | None], same_places: bool, plan: RestorePlan) -> None:
        if configs.keys() != self.module.peft_config.keys():
            here = listed(self.module.peft_config)
            plan.mismatch(f"{self.name} has the adapters {here} here, but {listed(configs)} in the checkpoint")
        for adapter in self.module.peft_config:
            title = self.name if len(configs) == 1 else f"{self.name}, adapter {adapter}"
            if adapter in configs and configs[adapter] is None:
                plan.note(f"{title}: {plan.location} records no settings, so its alpha could not be checked.")
            for problem in differing_settings(configs.get(adapter) or {}, self._settings(adapter), same_places):
                plan.mismatch(f"{title}: {problem}")

    def _compare_parameters(self, recorded: Mapping[str, str], plan: RestorePlan) -> None:
        """Check that each adapter of a parameter adapts the one that it was trained on, which its name does not say."""
        live = self._adapted_parameters()
        if other := [path for path in live if recorded.get(path, live[path]) != live[path]]:
            path = other[0]
            plan.mismatch(f"{self.name}: {path} adapts {recorded[path]} in the checkpoint, but {live[path]} here")

    def _adapted_parameters(self) -> dict[str, str]:
        layers = {path: layer for path, layer in self._keys.layers.items() if "parameter_name" in vars(layer)}
        return {path.removeprefix(self._keys.inner): layer.parameter_name for path, layer in layers.items()}

    def _is_adalora(self, adapter: str) -> bool:
        return bool(self.module.peft_config[adapter].peft_type == PeftType.ADALORA)

    def _ranks_in_file(self, adapter: str) -> adalora.KeptRanks:
        """Return the ranks that an AdaLoRA's file keeps. It is empty if the file must have them all."""
        if not self._is_adalora(adapter):
            return {}
        kept = adalora.kept_ranks(self.module.peft_config[adapter].rank_pattern, self.base)
        values = {path: self._keys.layers[self._keys.inner + path].lora_E[adapter] for path in kept}
        return kept if adalora.can_be_cut(kept, values) else {}

    def _adalora_factors(self, adapter: str, kept: adalora.KeptRanks) -> Iterator[tuple[str, int, list[bool]]]:
        """Yield the name in a checkpoint of each factor of these modules, its axis of ranks, and the kept ones."""
        for path, mask in kept.items():
            for factor, axis in adalora.RANK_AXES.items():
                name = self._keys.name_in_checkpoint(adapter, f"{self._keys.inner}{path}.{factor}")
                if name in self._keys.adapter_tensors:
                    yield name, axis, mask

    def _settings(self, adapter: str) -> Settings:
        settings: dict[str, Any] = json.loads(json.dumps(self.module.peft_config[adapter].to_dict(), default=_plain))
        if self._is_adalora(adapter):
            settings["rank_pattern"] = adalora.file_pattern(self._ranks_in_file(adapter))
        if self.layout == Layout.PEFT:
            settings["inference_mode"] = True
            settings["base_model_name_or_path"] = settings.get("base_model_name_or_path") or super().origin()[0]
            if settings.get("task_type") is None:
                kind = next(kind for kind in type(self.base).__mro__ if not kind.__name__.startswith("FSDP"))
                settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return settings


def _is_transposed(layer: Any) -> bool:
    inner = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
    return isinstance(inner, nn.Embedding) or bool(vars(layer).get("fan_in_fan_out"))


def _plain(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.value if isinstance(value, enum.Enum) else str(value)
