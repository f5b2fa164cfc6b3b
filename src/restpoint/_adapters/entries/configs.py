"""Records the config that a base has in training, which may differ from the one in its files."""

import json
from collections.abc import Iterable

import torch

from restpoint._format.layouts import Layout
from restpoint._hf.models import PretrainedFiles, layout_of
from restpoint._hf.skeleton import Config
from restpoint._log import log


class LiveConfigs:
    """Renders the config and the generation config of a Transformers or Diffusers model, for the manifest."""

    def __init__(self, model: torch.nn.Module, subject: str) -> None:
        self._files = None if layout_of(model) == Layout.MODULE else PretrainedFiles(model)
        self._subject = subject

    def current(self, tensors: Iterable[torch.Tensor]) -> tuple[Config | None, Config | None]:
        """Return both as they are at this moment. Each is None if the model has none."""
        if self._files is None:
            return None, None
        try:
            files = self._files.configs(tensors)
        except Exception as error:  # A resume does not need them, so they must not cost a checkpoint.
            log.warning(
                f"The config of {self._subject} cannot be recorded ({type(error).__name__}: {error}). Its weights are "
                "saved, and a merge will use the config of its base."
            )
            self._files = None
            return None, None
        return _parsed(files.get("config.json")), _parsed(files.get("generation_config.json"))


def _parsed(text: bytes | None) -> Config | None:
    """Parse a config. The manifest is strict JSON, so infinity and NaN are spelled as Transformers spells them."""
    return json.loads(text, parse_constant=lambda name: {"__float__": name}) if text else None
