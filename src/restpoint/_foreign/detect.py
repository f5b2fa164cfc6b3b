"""Which format a folder or a file is in."""

import re

from restpoint._adapters.heads.file import HeadReader, is_head
from restpoint._errors import NotFoundError
from restpoint._foreign.base import TENSOR_FILE, Folder, ForeignReader
from restpoint._foreign.contents import as_state
from restpoint._foreign.formats.accelerate import AccelerateReader
from restpoint._foreign.formats.acestep import AceStepReader
from restpoint._foreign.formats.cosmos import CosmosReader
from restpoint._foreign.formats.dcp import DcpReader
from restpoint._foreign.formats.lightning import LightningReader, is_lightning
from restpoint._foreign.formats.models import ModelReader
from restpoint._foreign.formats.pipeline import PipelineReader
from restpoint._foreign.formats.saved import SavedReader
from restpoint._foreign.formats.trainer import TrainerReader
from restpoint._foreign.pickle.torchfile import is_torch_file
from restpoint._foreign.weights import INDEX, is_safetensors, is_shard
from restpoint._format.blobs import Blob, sniff_failed_download
from restpoint._format.reader import Reader
from restpoint._stores import Store

_POINTER = re.compile(rb'\{"restpoint": ?"(\w[\w.-]*)"')
# The more particular first: each of the others holds a model folder, or is one.
_FOLDER_FORMATS = (PipelineReader, CosmosReader, TrainerReader, AceStepReader, AccelerateReader, DcpReader, ModelReader)


def folder_format(folder: Folder) -> type[ForeignReader] | None:
    """From names alone."""
    return next((kind for kind in _FOLDER_FORMATS if kind.recognises(folder)), None)


def head_of(folder: Folder, key: str) -> bytes:
    return folder.store.read(key, 0, 256)


def pointed_at(folder: Folder, key: str) -> str | None:
    """The folder beside it that a .ckpt file of our Lightning plugin stands for."""
    match = _POINTER.match(head_of(folder, key)) if key.endswith(".ckpt") else None
    return match[1].decode() if match else None


def holds_tensors(head: bytes) -> bool:
    return is_safetensors(head) or is_torch_file(head)


def names_weights(folder: Folder, key: str) -> bool:
    """Whether a file could be a checkpoint of its own, rather than a config or the like."""
    if key.endswith(".distcp"):
        return False
    return bool(TENSOR_FILE.fullmatch(key) or INDEX.fullmatch(key)) or holds_tensors(head_of(folder, key))


def file_reader(store: Store, key: str) -> Reader:
    """One file by its content, whatever it is called. A shard stands for all that its index lists."""
    folder = Folder(store)
    head = head_of(folder, key)
    if INDEX.fullmatch(key) or is_shard(key) or key.startswith(("adapter_model.", "pytorch_lora_weights.")):
        return ModelReader(folder, key)
    if is_safetensors(head) or (key.endswith(".safetensors") and not is_torch_file(head)):
        reader = ModelReader(folder, key)
        entry = next(iter(reader.entries.values()))
        is_bare = entry.layout in ("module", "transformers", "diffusers")
        return HeadReader(store, key) if is_bare and is_head(entry.details.get("metadata", {})) else reader
    if is_torch_file(head) or TENSOR_FILE.fullmatch(key):
        lightning = is_lightning(as_state(folder.torch_file(key).value))
        return LightningReader(folder, key) if lightning else SavedReader(folder, key)
    if cause := sniff_failed_download(head):
        raise Blob(store, key, 0).damaged(cause)
    raise NotFoundError(f"{store.locate(key)} is not a checkpoint in any format that restpoint reads.")
