"""The name and revision of the pretrained model inside a module."""

import os
import re
import sys

import torch

from restpoint._errors import StorageError
from restpoint._state.modules import origin_of
from restpoint._stores import LocalStore

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/?")
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")


def find_origin(model: torch.nn.Module) -> tuple[str | None, str | None]:
    """Of the first submodule that was loaded by Transformers or Diffusers. Asks no server."""
    origin = next(filter(None, map(origin_of, model.modules())), {})
    name, revision = origin.get("name"), origin.get("revision")
    if name and (snapshot := _SNAPSHOT.fullmatch(name)):
        return snapshot[1].replace("--", "/"), snapshot[2]
    return name, revision or (_cached_revision(name) if name and is_hub_id(name) else None)


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.startswith(".") and not os.path.exists(name)


def _cached_revision(name: str) -> str | None:
    """Transformers no longer keeps the commit that it loaded. If the Hub's cache has just one, that is it."""
    constants = sys.modules.get("huggingface_hub.constants")
    if constants is None:
        return None
    try:
        commits = LocalStore(constants.HF_HUB_CACHE).list(f"models--{name.replace('/', '--')}/snapshots").folders
    except StorageError:  # The revision only labels the base; its content is what binds.
        return None
    return commits[0] if len(commits) == 1 else None
