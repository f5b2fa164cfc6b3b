"""Finds the name and revision of the pretrained model inside a module."""

import os
import re
import sys

import torch

from restpoint._errors import StorageError
from restpoint._hf.cache import snapshot_at, snapshots_folder
from restpoint._hf.models import origin_of
from restpoint._stores import LocalStore

_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")


def find_origin(model: torch.nn.Module) -> tuple[str | None, str | None]:
    """Return the name and revision of the first submodule that Transformers or Diffusers loaded. Asks no server."""
    origin = next(filter(None, map(origin_of, model.modules())), {})
    name, revision = origin.get("name"), origin.get("revision")
    if name and (snapshot := snapshot_at(name)) and not snapshot.subfolder:
        return snapshot.repository, snapshot.revision
    return name, revision or (_cached_revision(name) if name and is_hub_id(name) else None)


def is_hub_id(name: str) -> bool:
    """Tell whether a model's name is a Hub id, and not a local path."""
    return bool(_HUB_ID.fullmatch(name)) and not name.startswith(".") and not os.path.exists(name)


def _cached_revision(name: str) -> str | None:
    """Return the model's commit if the Hub's cache has just one. Transformers 5 does not keep the one it loaded."""
    constants = sys.modules.get("huggingface_hub.constants")
    if constants is None:
        return None
    try:
        commits = LocalStore(constants.HF_HUB_CACHE).list(snapshots_folder(name)).folders
    except StorageError:  # The revision only labels the base; its content is what binds.
        return None
    return commits[0] if len(commits) == 1 else None
