"""Asks PEFT which of a live model's tensors its files hold, and under which names."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import PeftModel, PeftType, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from restpoint._adapters.names import LIVE, PEFT_PREFIX, TRAINED, check_adapter_name
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout
from restpoint._torch.tensors import is_sharded
from restpoint._torch.wrappers import bare_name, unwrap

_INSIDE = ("base_layer.", "original_module.", "token_adapter.base_layer.")
"""Where PEFT's layers keep the module that they stand in for."""


def base_of(model: Any) -> Any:
    """Return the model that was adapted. It is the model itself if the adapters were injected."""
    return unwrap(model.get_base_model()) if isinstance(model, PeftModel) else model


def main_adapter(model: Any) -> str:
    """Name the adapter that lies at the top of the model's folder."""
    return "default" if "default" in model.peft_config else str(next(iter(model.peft_config)))


def file_prefix(model: Any, layout: Layout) -> str:
    """Return what the library's file has before each of the model's keys."""
    if layout == Layout.DIFFUSERS_LORA:
        return "unet." if "unet" in type(model).__name__.lower() else "transformer."
    return "" if isinstance(model, PeftModel) else PEFT_PREFIX


class KeyMap:
    """Where each key of a live state dict goes. Finding that out takes longer than a save, so an entry keeps it."""

    def __init__(self, model: Any, layout: Layout, tensors: Mapping[str, torch.Tensor], subject: str) -> None:
        self._model, self._prefix = model, file_prefix(model, layout)
        self.keys = tuple(tensors)
        self.inner = ""
        """What the model's keys have before the base's own names."""
        self.layers: dict[str, Any] = {}
        """PEFT's layers, by path."""
        self.adapter_tensors: dict[str, str] = {}
        """The key of each of the adapters' tensors, by its name in a checkpoint."""
        self.computed: dict[str, list[str]] = {}
        """By adapter, the names in its file that PEFT works out when it saves."""
        self.base: dict[str, str] = {}
        """The key of each of the base's tensors, by its name in the base."""
        self.stored: dict[str, str] = {}
        self.bypassed: set[str] = set()
        self._find_layers()
        tensors = {**tensors, **self.loose_tensors()}
        self._map_files(tensors, subject)
        self._map_rest(tensors, layout)

    def loose_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that PEFT saves although no state dict has them: the positions that SHiRA trains."""
        return {
            f"{path}.shira_indices.{adapter}": indices
            for path, layer in self.layers.items()
            for adapter, indices in vars(layer).get("shira_indices", {}).items()
        }

    def name_in_checkpoint(self, adapter: str, key: str) -> str:
        """Translate a name that PEFT gives one of this adapter's tensors."""
        return f"{'' if adapter == main_adapter(self._model) else f'{adapter}/'}{self._prefix}{key}"

    def ask_peft(self, adapter: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Ask PEFT what it would write. It is not left to decide on the embeddings, for which it would ask the Hub."""
        devices = {tensor.device.index for tensor in tensors.values() if tensor.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(sorted(devices)), _undisturbed(self._model, adapter):
            written: dict[str, torch.Tensor] = get_peft_model_state_dict(
                self._model, state_dict=dict(tensors), adapter_name=adapter, save_embedding_layers=False
            )
        return written

    def _find_layers(self) -> None:
        base = base_of(self._model)
        for path, module in self._model.named_modules(remove_duplicate=False):
            if module is base and path:
                self.inner = self.inner or f"{bare_name(self._model, path)}."
            elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                self.layers[bare_name(self._model, path)] = module

    def _map_files(self, tensors: Mapping[str, torch.Tensor], subject: str) -> None:
        # An alias for each key shows which one PEFT took, also among tied ones. Given a DTensor, it would gather it.
        loose = self.loose_tensors()
        aliases = {key: _alias(tensor) for key, tensor in tensors.items() if key not in loose}
        # Some methods take their tensors from the model, and not from the state dict that they are given.
        key_of = {id(tensor): key for each in (tensors, aliases) for key, tensor in each.items()}
        for adapter in self._model.peft_config:
            check_adapter_name(adapter)
            written = self.ask_peft(adapter, aliases)
            if not written:
                raise CheckpointError(f"{subject} cannot be saved: its adapter {adapter!r} has no tensors.")
            for key, tensor in written.items():
                if id(tensor) in key_of:
                    self.adapter_tensors[self.name_in_checkpoint(adapter, key)] = key_of[id(tensor)]
                else:
                    self.computed.setdefault(adapter, []).append(key)

    def _map_rest(self, tensors: Mapping[str, torch.Tensor], layout: Layout) -> None:
        taken = set(self.adapter_tensors.values())
        plain = {key: self._name_in_base(key) for key in tensors if key not in taken}
        held = {id(tensors[key]) for key in tensors if key in taken or plain[key]}
        for key, name in plain.items():
            if name:
                self.base[name] = key
                # PEFT loads whatever its file holds under a name of the model. Diffusers takes only LoRA's.
                self.stored[name] = self._prefix + key if layout == Layout.PEFT else TRAINED + name
                wrapper = self.layers.get(key.partition(".original_module.")[0])
                if self._model.peft_config.keys() <= set(getattr(wrapper, "modules_to_save", ())):
                    self.bypassed.add(name)
            elif id(tensors[key]) not in held:
                self.adapter_tensors[LIVE + key] = key

    def _name_in_base(self, key: str) -> str | None:
        """Translate a live key into the base's own name. None for a tensor that an adapter brought."""
        if not key.startswith(self.inner):
            return None
        parts = key.split(".")
        for count in range(1, len(parts)):
            if (path := ".".join(parts[:count])) in self.layers:
                rest = key[len(path) + 1 :]
                if not rest.startswith(_INSIDE):
                    return None
                while inside := next((step for step in _INSIDE if rest.startswith(step)), None):
                    rest = rest.removeprefix(inside)
                return f"{path}.{rest}".removeprefix(self.inner)
        return key.removeprefix(self.inner)


@contextmanager
def _undisturbed(model: Any, adapter: str) -> Iterator[None]:
    """Undo what PEFT's save changes in a model, and keep dropout out of a prompt that it computes."""
    config = model.peft_config[adapter]
    with ExitStack() as undo:
        if config.peft_type == PeftType.ADALORA:  # PEFT would rewrite it. The entry cuts the factors down itself.
            undo.callback(setattr, config, "rank_pattern", config.rank_pattern)
            config.rank_pattern = None
        if config.is_prompt_learning:
            encoder = model.prompt_encoder[adapter]
            for module in encoder.modules():
                undo.callback(setattr, module, "training", module.training)
            encoder.eval()
            if config.peft_type == PeftType.CPT:  # Its forward pass replaces the weight with a projection of it.
                undo.callback(setattr, encoder.delta_embedding.weight, "data", encoder.delta_embedding.weight.data)
        yield


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if is_sharded(tensor) else tensor.detach()
