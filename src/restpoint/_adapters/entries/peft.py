"""The entry for a PEFT model, or for a model into which PEFT has injected adapters."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from restpoint._adapters.details import AdapterDetails, Settings
from restpoint._adapters.entries.partial import PartialEntry
from restpoint._adapters.entries.split import Split, in_training, statistics
from restpoint._adapters.names import LIVE, PEFT_PREFIX, TRAINED, check_adapter_name, peft_label
from restpoint._adapters.settings import differing_settings, peft_adapters
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.models import layout_of
from restpoint._log import listed
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import is_sharded
from restpoint._torch.wrappers import bare_name, unwrap

_INSIDE = ("base_layer.", "original_module.", "token_adapter.base_layer.")
"""Where PEFT's layers keep the module that they stand in for."""


def has_adapters(module: nn.Module) -> bool:
    """Tell whether a module is a PEFT model, or has adapters injected."""
    if isinstance(module, PeftModel):
        return True
    # After merge_and_unload a model may still have the configs, but no layers. It is then a whole model.
    return bool(vars(module).get("peft_config")) and any(isinstance(m, BaseTunerLayer) for m in module.modules())


@dataclasses.dataclass
class _KeyMap:
    """Where each key of the live state dict goes. Finding that out takes longer than a save, so it is kept."""

    keys: tuple[str, ...]
    adapter_tensors: dict[str, str] = dataclasses.field(default_factory=dict)
    base: dict[str, str] = dataclasses.field(default_factory=dict)
    stored: dict[str, str] = dataclasses.field(default_factory=dict)
    bypassed: set[str] = dataclasses.field(default_factory=set)
    computed: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """By adapter, the names in its file that PEFT works out when it saves."""
    layers: dict[str, Any] = dataclasses.field(default_factory=dict)


class PeftEntry(PartialEntry):
    """Saves a model's adapters in the files that PEFT or Diffusers loads."""

    def __init__(self, name: str, model: Any) -> None:
        wrapped = isinstance(model, PeftModel)
        super().__init__(name, model, unwrap(model.get_base_model()) if wrapped else model)
        lora = all(_plain(config.peft_type) == "LORA" for config in model.peft_config.values())
        self.layout = Layout.DIFFUSERS_LORA if lora and layout_of(model) == Layout.DIFFUSERS else Layout.PEFT
        self._inner = ""
        self._prefix = PEFT_PREFIX
        if wrapped:
            self._inner = "base_model." if model.active_peft_config.is_prompt_learning else PEFT_PREFIX
            self._prefix = ""
        elif self.layout == Layout.DIFFUSERS_LORA:
            self._prefix = "unet." if "unet" in type(model).__name__.lower() else "transformer."
        self._key_map: _KeyMap | None = None

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.state_of(self.module)[0]

    def split(self) -> Split:
        tensors, extra = self.state_of(self.module)
        if self._key_map is None or self._key_map.keys != tuple(tensors):
            self._key_map = self._map_keys(tensors)
        names = self._key_map
        if merged := [path for path, layer in names.layers.items() if getattr(layer, "merged_adapters", None)]:
            raise CheckpointError(
                f"state[{self.name!r}] has its adapter merged into the base ({listed(merged, 2)}), so the two "
                "cannot be told apart. Nothing was changed. Call unmerge_adapter() first."
            )
        base = {name: tensors[key] for name, key in names.base.items()}
        adapter_tensors = {name: tensors[key] for name, key in names.adapter_tensors.items()}
        extra = {key.removeprefix(self._inner): value for key, value in extra.items()}
        return Split(base, in_training(base) | statistics(base), names.stored, adapter_tensors, names.bypassed, extra)

    def computed(self, split: Split) -> dict[str, torch.Tensor]:
        assert self._key_map is not None
        found: dict[str, torch.Tensor] = {}
        for adapter, keys in self._key_map.computed.items():
            written = self._ask_peft(adapter, self.state_of(self.module)[0])
            found |= {self._stored(adapter, key): written[key].detach() for key in keys}
        return found

    def describe(self) -> AdapterDetails:
        assert self._key_map is not None
        configs = {name: self._settings(config) for name, config in self.module.peft_config.items()}
        main = self._main()
        return AdapterDetails(
            model_class=type(self.base).__name__,
            adapter=main,
            config=configs.pop(main),
            adapters=dict(configs) or None,
            transposed=[
                path.removeprefix(self._inner) for path, layer in self._key_map.layers.items() if _is_transposed(layer)
            ],
        )

    def label(self, name: str) -> str:
        return peft_label(name, self._prefix)

    def pair(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> dict[str, StoredTensor]:
        assert self._key_map is not None
        computed = {self._stored(adapter, key) for adapter, keys in self._key_map.computed.items() for key in keys}
        by_label = {self.label(name): name for name in (*split.stored.values(), *split.adapter_tensors, *computed)}
        theirs, configs = peft_adapters(saved, self._main(), list(self.module.peft_config))
        tensors = {by_label.get(label, label): tensor for label, tensor in theirs.items()}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in computed}
        if configs.keys() != self.module.peft_config.keys():
            here = listed(self.module.peft_config)
            plan.mismatch(f"{self.name} has the adapters {here} here, but {listed(configs)} in the checkpoint")
        same_places = split.adapter_tensors.keys() == tensors.keys() - split.stored.values()
        for adapter, config in self.module.peft_config.items():
            title = self.name if len(configs) == 1 else f"{self.name}, adapter {adapter}"
            if adapter in configs and configs[adapter] is None:
                plan.note(f"{title}: {plan.location} records no settings, so its alpha could not be checked.")
            for problem in differing_settings(configs.get(adapter) or {}, self._settings(config), same_places):
                plan.mismatch(f"{title}: {problem}")
        return tensors

    def origin(self) -> tuple[str | None, str | None]:
        name, revision = super().origin()
        config = self.module.peft_config[self._main()]
        return name or config.base_model_name_or_path or None, revision or config.revision

    def _main(self) -> str:
        """Name the adapter that lies at the top of the entry's folder."""
        return "default" if "default" in self.module.peft_config else str(next(iter(self.module.peft_config)))

    def _stored(self, adapter: str, key: str) -> str:
        return f"{'' if adapter == self._main() else f'{adapter}/'}{self._prefix}{key}"

    def _ask_peft(self, adapter: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Ask PEFT what it would write. "auto" embeddings would ask the Hub, and a prompt encoder may use the RNG."""
        devices = {tensor.device.index for tensor in tensors.values() if tensor.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(sorted(devices)):
            written: dict[str, torch.Tensor] = get_peft_model_state_dict(
                self.module, state_dict=dict(tensors), adapter_name=adapter, save_embedding_layers=False
            )
        return written

    def _map_keys(self, tensors: Mapping[str, torch.Tensor]) -> _KeyMap:
        names = _KeyMap(tuple(tensors))
        # An alias for each key shows which one PEFT took, also among tied ones. Given a DTensor, it would gather it.
        aliases = {key: _alias(tensor) for key, tensor in tensors.items()}
        key_of = {id(alias): key for key, alias in aliases.items()}
        for adapter in self.module.peft_config:
            check_adapter_name(adapter)
            written = self._ask_peft(adapter, aliases)
            if not written:
                raise CheckpointError(f"state[{self.name!r}] cannot be saved: its adapter {adapter!r} has no tensors.")
            for key, tensor in written.items():
                if id(tensor) in key_of:
                    names.adapter_tensors[self._stored(adapter, key)] = key_of[id(tensor)]
                else:
                    names.computed.setdefault(adapter, []).append(key)
        for path, module in self.module.named_modules(remove_duplicate=False):
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                names.layers[bare_name(self.module, path)] = module
        taken = set(names.adapter_tensors.values())
        plain = {key: self._name_in_base(key, names.layers) for key in tensors if key not in taken}
        held = {id(tensors[key]) for key in tensors if key in taken or plain[key]}
        for key, name in plain.items():
            if name:
                names.base[name] = key
                # PEFT loads whatever its file holds under a name of the model. Diffusers takes only LoRA's.
                names.stored[name] = self._prefix + key if self.layout == Layout.PEFT else TRAINED + name
                wrapper = names.layers.get(key.partition(".original_module.")[0])
                if self.module.peft_config.keys() <= set(getattr(wrapper, "modules_to_save", ())):
                    names.bypassed.add(name)
            elif id(tensors[key]) not in held:
                names.adapter_tensors[LIVE + key] = key
        return names

    def _name_in_base(self, key: str, layers: Mapping[str, Any]) -> str | None:
        """Translate a live key into the base's own name. None for a tensor that an adapter brought."""
        if not key.startswith(self._inner):
            return None
        parts = key.split(".")
        for count in range(1, len(parts)):
            if (path := ".".join(parts[:count])) in layers:
                rest = key[len(path) + 1 :]
                if not rest.startswith(_INSIDE):
                    return None
                while inside := next((step for step in _INSIDE if rest.startswith(step)), None):
                    rest = rest.removeprefix(inside)
                return f"{path}.{rest}".removeprefix(self._inner)
        return key.removeprefix(self._inner)

    def _settings(self, config: Any) -> Settings:
        settings: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=_plain))
        if self.layout == Layout.PEFT:
            settings["inference_mode"] = True
            settings["base_model_name_or_path"] = settings.get("base_model_name_or_path") or super().origin()[0]
            if settings.get("task_type") is None:
                kind = next(kind for kind in type(self.base).__mro__ if not kind.__name__.startswith("FSDP"))
                settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return settings


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if is_sharded(tensor) else tensor.detach()


def _is_transposed(layer: Any) -> bool:
    inner = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
    return isinstance(inner, nn.Embedding) or bool(vars(layer).get("fan_in_fan_out"))


def _plain(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.value if isinstance(value, enum.Enum) else str(value)
