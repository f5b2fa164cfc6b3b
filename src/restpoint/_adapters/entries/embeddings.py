"""Finds the embeddings that a script has resized, whose new rows are in none of the base's files."""

from collections.abc import Mapping
from typing import Any

import torch

from restpoint._adapters.fingerprints.live import is_packed
from restpoint._format.layouts import Layout
from restpoint._hf.models import layout_of
from restpoint._log import log
from restpoint._torch.tensors import local, unsavable


class ResizedEmbeddings:
    """Compares a live Transformers model's vocabulary with the one in its files, as PEFT does, but asks no server."""

    def __init__(self, model: Any, name: str | None, revision: str | None) -> None:
        self._model = model
        self._stored_size = _stored_size(model, name, revision) if layout_of(model) == Layout.TRANSFORMERS else None

    def among(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """Name the tensors that have a row or a value for each token, if the vocabulary has been resized.

        They are found by shape, since some models cannot name their embeddings, and some resize a bias with them.
        """
        if self._stored_size is None or (size := _vocabulary_size(self._model.config)) == self._stored_size:
            return set()
        by_token = {name: t for name, t in tensors.items() if t.ndim and size in (t.shape[0], t.numel())}
        return {
            name for name, t in by_token.items() if t.is_floating_point() and not (is_packed(local(t)) or unsavable(t))
        }


def _stored_size(model: Any, name: str | None, revision: str | None) -> int | None:
    if not name:
        return None
    try:
        from transformers.utils import cached_file

        # Given a folder without a config, `from_pretrained` would return the default settings.
        file = cached_file(name, "config.json", revision=revision, local_files_only=True)
        return _vocabulary_size(type(model.config).from_pretrained(file)) if file else None
    except Exception as error:  # The fingerprints still guard the embeddings, so this must not stop training.
        log.debug(f"The config of {name} cannot be read, so its embeddings count as not resized: {error}")
        return None


def _vocabulary_size(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)
