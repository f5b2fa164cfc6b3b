"""The entry of a sentence-transformers model, which records its pooling, prompts and tokenizer for an export."""

import json
from typing import Any

import torch

from restpoint._format.layouts import Layout
from restpoint._hf.models import PretrainedFiles, layout_of, origin_of
from restpoint._hf.sentence_encoders import FILES_FOLDER, LORA, MODULES, SETTINGS
from restpoint._log import log
from restpoint._state.entry import EntryState
from restpoint._state.modules import ModuleEntry
from restpoint._state.processors import ProcessorEntry
from restpoint._stores import join
from restpoint._torch.wrappers import bare_name, is_instance, unwrap


def bind_sentence_encoder(name: str, value: object, app_state: object) -> "SentenceEncoderEntry | None":
    """Bind a model of sentence-transformers whose first module holds a Transformers model."""
    model = unwrap(value)
    if not (isinstance(model, torch.nn.Sequential) and is_instance(model, "sentence_transformers", "BaseModel")):
        return None
    backbone = unwrap(getattr(unwrap(model[0]), "auto_model", None))
    return SentenceEncoderEntry(name, model, backbone) if layout_of(backbone) == Layout.TRANSFORMERS else None


class SentenceEncoderEntry(ModuleEntry):
    """A module's weights, and all other files that the model's own `save` would write."""

    def __init__(self, name: str, module: Any, backbone: Any) -> None:
        super().__init__(name, module)
        self._backbone = backbone
        self._configs = PretrainedFiles(backbone)
        first = unwrap(module[0])
        self._processor = ProcessorEntry(name, getattr(first, "processor", None) or first.tokenizer)
        self._renders = True

    def capture(self) -> EntryState:
        state = super().capture()
        if origin := origin_of(self._backbone):
            state.details["base"] = origin
        try:
            files = self._files() if self._renders else {}
            state.details |= self._lora()
        except Exception as error:  # A resume does not need them, so they must not cost a checkpoint.
            log.warning(
                f"The modules of state[{self.name!r}] cannot be recorded ({type(error).__name__}: {error}). Its "
                "weights are saved, and an export will take its pooling and its tokenizer from its base."
            )
            files, self._renders = {}, False
        state.files |= {join(self.folder, f"{FILES_FOLDER}/{key}"): data for key, data in files.items()}
        return state

    def _lora(self) -> dict[str, Any]:
        """Describe the LoRA that `add_adapter` has put in the Transformers model, if that is its only adapter."""
        adapters = getattr(self._backbone, "peft_config", {})
        if len(adapters) != 1 or (config := next(iter(adapters.values()))).peft_type != "LORA":
            return {}
        trained = [bare_name(self._backbone, n) for n, p in self._backbone.named_parameters() if p.requires_grad]
        settings = json.loads(json.dumps(config.to_dict(), default=sorted))
        return {LORA: {"name": next(iter(adapters)), "config": settings, "trained": trained}}

    def _files(self) -> dict[str, bytes]:
        configs: dict[str, Any] = {SETTINGS: self.module._get_model_config(), MODULES: []}
        for index, (name, wrapped) in enumerate(self.module._modules.items()):
            kind = type(part := unwrap(wrapped))
            path = f"{index}_{kind.__name__}" if index else ""
            configs[join(path, part.config_file_name)] = part.get_config_dict()
            record = {"idx": index, "name": name, "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
            arguments = (self.module.module_kwargs or {}).get(name)
            configs[MODULES].append(record | ({"kwargs": arguments} if arguments else {}))
        files = {key: json.dumps(config, indent=2).encode() + b"\n" for key, config in configs.items()}
        return self._processor.capture().files | self._configs.configs(self._backbone.parameters()) | files
