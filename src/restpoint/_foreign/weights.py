"""Files of weights: safetensors or torch.save, one file or shards under an index, and the names that libraries use."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from restpoint._adapters.detect import PEFT_CONFIG, declared_layout, settings_in_metadata
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.containers import Container, PlainFile, TorchSaveFile, UnguardedFile
from restpoint._foreign.contents import as_state, entries_of, weights_entry
from restpoint._foreign.folder import Folder
from restpoint._foreign.pickle.torchfile import is_torch_file
from restpoint._format.blobs import is_safe_key
from restpoint._format.layouts import Layout
from restpoint._format.tensorfile import is_safetensors, read_tensor_file
from restpoint._hf.config import library_of
from restpoint._log import listed
from restpoint._stores import join

INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.[\w-]+)?\.json")
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-\d{5}(?P<variant>\.[\w-]+)?\.(?P<kind>safetensors|bin)")
# In the order in which their libraries prefer them.
_MODEL_NAMES = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"diffusion_pytorch_model\.safetensors\.index\.json",
    r"diffusion_pytorch_model\.safetensors",
    r"pytorch_model\.bin",
    r"(diffusion_)?pytorch_model\.bin\.index\.json",
    r"diffusion_pytorch_model\.bin",
    INDEX.pattern,
    r"(model|(diffusion_)?pytorch_model)\.(b?fp?\d+|non_ema|ema)\.(safetensors|bin)",
    _SHARD.pattern,
)
_ADAPTER_NAMES = (
    r"(adapter_model|pytorch_lora_weights|lokr_weights)\.safetensors",
    r"(adapter_model|pytorch_lora_weights)\.bin",
)


class _Stored(NamedTuple):
    """What a file of weights holds, or all the shards of an index."""

    state: dict[str, Any]
    metadata: dict[str, str]
    containers: list[Container]


def reads_as_safetensors(key: str, head: bytes) -> bool:
    """Tell whether a file is safetensors, or is named so and is nothing else, so that the error says what is wrong."""
    return is_safetensors(head) or (key.endswith(".safetensors") and not is_torch_file(head))


def is_shard(key: str) -> bool:
    """Tell whether a file is named like a shard, as model-00001-of-00002.safetensors is."""
    return bool(_SHARD.fullmatch(key))


def main_files(folder: Folder, at: str = "") -> list[str]:
    """List the files that a library would load from a folder: a model's, an adapter's, or both. None is read."""
    model, adapter = (
        next((key for pattern in patterns for key in folder.matching(pattern, at)), None)
        for patterns in (_MODEL_NAMES, _ADAPTER_NAMES)
    )
    if adapter is None and folder.has(join(at, PEFT_CONFIG)):
        adapter = join(at, "adapter_model.safetensors")
    return [key for key in (model, adapter) if key]


def sets_in(folder: Folder, at: str = "", name: str = "model") -> Iterator[ForeignEntry]:
    """Yield the model in a folder, the adapter in it, or both."""
    for number, key in enumerate(main_files(folder, at)):
        entry = read_weights(folder, key, "adapter" if number else name)
        if entry.layout == Layout.PEFT:
            _add_further_adapters(entry, folder)
        yield entry


def _add_further_adapters(entry: ForeignEntry, folder: Folder) -> None:
    """Add PEFT's other adapters to the default one's entry. Each lies in a folder of its name."""
    for name in folder.list(entry.folder).folders:
        at = join(entry.folder, name)
        is_checkpoint = re.search(r"^\.|checkpoint|^epoch_|^final$", name)
        if not is_checkpoint and folder.has(join(at, PEFT_CONFIG)):
            other = read_weights(folder, main_files(folder, at)[-1], name)
            entry.tensors = {**entry.tensors, **{f"{name}/{key}": tensor for key, tensor in other.tensors.items()}}
            entry.details.setdefault("adapters", {})[name] = other.details.get("config")
            entry.containers += other.containers


def sets_below(folder: Folder, *, besides: Iterable[ForeignEntry] = ()) -> Iterator[ForeignEntry]:
    """Yield the weights in each sub-folder, as save hooks lay them out, unless one of `besides` is read from it."""
    taken = {key.partition("/")[0] for entry in besides for key in entry.file_keys}
    for name in folder.folders:
        if name not in taken:
            yield from sets_in(folder, name, name)


def read_weights(folder: Folder, key: str, name: str) -> ForeignEntry:
    """Read the headers of a file of weights, or of all the shards of an index, with the config beside them."""
    at = key.rpartition("/")[0]
    if is_shard(key):
        key = _index_of(folder, key)
    state, metadata, containers = _read_shards(folder, key) if INDEX.fullmatch(key) else _read_file(folder, key)
    entry = described_weights(folder, at, name, state, containers, declared_layout(key, metadata))
    if metadata.keys() - {"format"} or metadata.get("format", "pt") != "pt":
        entry.details = {"metadata": metadata} | entry.details
    if (settings := settings_in_metadata(entry.layout, metadata, folder.blob(key))) is not None:
        entry.details["config"] = settings
    return entry


def described_weights(
    folder: Folder, at: str, name: str, state: Mapping[str, Any], containers: list[Container], layout: str | None = None
) -> ForeignEntry:
    """Make a set of weights from a state dict, with what the configs in `at` say of it."""

    def config_in(file: str) -> dict[str, Any] | None:
        if not folder.has(join(at, file)):
            return None
        containers.append(PlainFile(join(at, file)))
        return folder.json(join(at, file))

    config = {} if layout else config_in("config.json") or {}
    entry = weights_entry(name, state, layout=layout or library_of(config), folder=at)
    classes = config.get("architectures") or [config.get("_class_name")]
    if isinstance(classes, list) and isinstance(classes[0], str):
        entry.details["class"] = classes[0]
    if entry.layout == Layout.PEFT and (settings := config_in(PEFT_CONFIG)) is not None:
        entry.details["config"] = settings
    entry.containers = containers
    return entry


def _index_of(folder: Folder, key: str) -> str:
    """Give the key of the index that lists a shard."""
    parts = _SHARD.fullmatch(key)
    assert parts is not None
    stem, variant = parts["stem"], parts["variant"] or ""
    base, _, tail = stem.rpartition(".")
    names = [f"{stem}.{parts['kind']}.index{variant}.json", f"{base}.{parts['kind']}.index.{tail}.json"]
    return next((name for name in names if folder.has(name)), names[0])


def _read_file(folder: Folder, key: str) -> _Stored:
    blob = folder.blob(key)
    head = blob.read(0, min(blob.size, 64))
    if reads_as_safetensors(key, head):
        tensors, metadata = read_tensor_file(blob)
        return _Stored(dict(tensors), metadata, [UnguardedFile(key, "safetensors")])
    state = as_state(folder.torch_file(key).value)
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
        raise blob.damaged("holds no state dict")
    wrapped = [entry for entry in entries_of(state) if entry.role == "weights"]
    if len(wrapped) == 1 and any(isinstance(state.get(name), dict) for name in ("state_dict", "model", "module")):
        state = {**wrapped[0].tensors, **(wrapped[0].value() or {})}
    return _Stored(state, {}, [TorchSaveFile(key, folder)])


def _read_shards(folder: Folder, key: str) -> _Stored:
    homes = folder.json(key).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(file, str) for file in homes.values()):
        raise folder.damaged(key, "has no weight_map of tensor names to file names")
    promised: dict[str, set[str]] = {}
    for name, file in homes.items():
        promised.setdefault(file, set()).add(name)
    for file in promised:
        if not is_safe_key(file) or not file.isprintable():
            raise folder.damaged(key, f"names the shard {file[:200]!r}, which leads out of the folder")
    at = key.rpartition("/")[0]
    if missing := sorted(join(at, file) for file in promised if not folder.has(join(at, file))):
        raise folder.damaged(listed(missing), f"{'is' if len(missing) == 1 else 'are'} missing, though {key} lists it")
    if is_shard(first := next(iter(promised))):
        siblings = {name for name in folder.list(at).files if _unnumbered(name) == _unnumbered(first)}
        if unlisted := sorted(siblings - promised.keys()):
            raise folder.damaged(key, f"does not list {listed(unlisted)}, which is one of its shards")
    whole = _Stored({}, {}, [PlainFile(key)])
    for file, names in sorted(promised.items()):
        part, metadata, containers = _read_file(folder, join(at, file))
        if absent := sorted(names - part.keys()):
            raise folder.damaged(join(at, file), f"lacks {listed(absent)}, which {key} puts there")
        if surplus := sorted(part.keys() - names):
            raise folder.damaged(join(at, file), f"holds {listed(surplus)}, which {key} does not put there")
        whole.state.update(part)
        whole.metadata.update(metadata)
        whole.containers.extend(containers)
    return whole


def _unnumbered(shard: str) -> str:
    return re.sub(r"-\d{5}-of-", "-of-", shard)
