"""Works out the config of a merged model: the one that it was trained with, which need not be its base's."""

import re
from collections.abc import Mapping

from restpoint._adapters.details import details_of
from restpoint._adapters.parts import Adapter
from restpoint._export.folder import ModelFolder
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.config import library_of
from restpoint._hf.outline import embeddings_in
from restpoint._hf.skeleton import Config, class_for_task, skeleton_of
from restpoint._hf.versions import as_written
from restpoint._log import listed, log, option

_HEAD = re.compile(r"(score|classifier|classifier\.out_proj|classification_head\.out_proj)\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|token_embedding|embed_in|shared)\.weight")
# These say how a model was loaded or trained, and not what it computes. The Trainer turns the cache off.
_FROM_BASE = ("quantization_config", "use_cache", "gradient_checkpointing", "auto_map", "_name_or_path")
_NEEDED_AT_LOADING = ("rope_parameters", "rope_scaling", "max_position_embeddings", "vocab_size", "eos_token_id")
_SHAPELESS = re.compile(r"(_token_id|_version|dtype|sliding_window)$|^rope_")


def trained_config(entry: StoredEntry, adapter: Adapter, stock: Config, base: Mapping[str, StoredTensor]) -> Config:
    """Return the config that an adapter's model had in training. `stock` is the config of its base."""
    if (recorded := recorded_config(entry, adapter)) is None:
        if library_of(stock) == Layout.TRANSFORMERS and not adapter.component:
            log.warning(
                f"{entry.name} does not record the config that its model was trained with, since another tool or an "
                "earlier restpoint saved it, so the base's is used. If the training changed a setting, such as the "
                f"RoPE scaling, the stop token or the labels, give it with {option('config')} or {option('set')}."
            )
        return inferred_config(entry, adapter, stock, base)
    config = _with_base_settings(recorded, stock)
    if config.get("architectures") != stock.get("architectures") and _keeps_base_class(config, stock):
        config["architectures"] = stock["architectures"]
    return config


def recorded_config(entry: StoredEntry, adapter: Adapter) -> Config | None:
    """Return the config that an entry records for this adapter's model. In a file of several, that is the denoiser."""
    config = _config_in(entry)
    return None if adapter.component.startswith("text_encoder") and library_of(config) == Layout.DIFFUSERS else config


def config_for_loading(entry: StoredEntry, adapter: Adapter, base: ModelFolder) -> Config | None:
    """Return the config with which a library loads an adapter's base as it was in training.

    Its `architectures` are the trained class and then the base's, for the case that the first was the script's own.
    """
    if (stock := base.config()) is None:
        return None
    config = dict(recorded_config(entry, adapter) or inferred_config(entry, adapter, stock, base.tensors))
    config.pop("quantization_config", None)
    config |= {key: stock[key] for key in ("quantization_config", "auto_map") if key in stock}
    if (adapter.config or {}).get("layer_replication"):  # PEFT adds the layers, and counts them in the live config.
        config |= {key: value for key, value in stock.items() if "layer" in key}
    if library_of(stock) == Layout.TRANSFORMERS:
        noted = ((adapter.config or {}).get("auto_mapping") or {}).get("base_model_class")
        names = [noted, *(config.get("architectures") or ()), *(stock.get("architectures") or ())]
        config["architectures"] = list(dict.fromkeys(filter(None, names)))
    return config


def inferred_config(entry: StoredEntry, adapter: Adapter, stock: Config, base: Mapping[str, StoredTensor]) -> Config:
    """Change a base's config as far as an adapter's tensors show: a new head, or a resized vocabulary."""
    if "model_type" not in stock:
        return stock
    return _with_vocabulary(_with_head(stock, entry, adapter), adapter, base)


def warn_of_other_settings(entry: StoredEntry, base: ModelFolder) -> None:
    """Warn if an adapter that is exported alone was trained with settings that its base does not have."""
    recorded, stock = _config_in(entry), base.config()
    if recorded is None or stock is None:
        return
    trained = _with_base_settings(recorded, stock)
    stock = {"rope_scaling": None} | stock
    if changed := [
        key for key in _NEEDED_AT_LOADING if key in trained and stock.get(key, trained[key]) != trained[key]
    ]:
        log.warning(
            f"{entry.name} was trained with other values of {listed(changed)} than its base has, and an adapter's "
            f"files cannot hold them. Load the base with the same ones, or use {option('merge', True)}."
        )


def may_change_shapes(config: Config, stock: Config) -> bool:
    """Tell whether a config may call for other tensors than the base's does, so that the library must be asked."""
    for key in config.keys() & stock.keys():
        new, old = config[key], stock[key]
        if isinstance(new, dict) and isinstance(old, dict) and key.endswith("config"):
            if may_change_shapes(new, old):
                return True
        elif new != old and not isinstance(new, float) and not _SHAPELESS.search(key):
            return True
    return False


def _config_in(entry: StoredEntry) -> Config | None:
    config = details_of(entry).model_config
    return config and as_written(config)


def _with_base_settings(recorded: Config, stock: Config) -> Config:
    """Take from the base's config what training changes for its own sake, and keep its spelling of RoPE."""
    config = {key: value for key, value in recorded.items() if key not in _FROM_BASE}
    config |= {key: stock[key] for key in _FROM_BASE if key in stock}
    if "auto_map" in recorded:
        config.setdefault("auto_map", recorded["auto_map"])
    for key, value in config.items():
        if key.endswith("config") and isinstance(value, dict) and isinstance(stock.get(key), dict):
            config[key] = _with_base_settings(value, stock[key])
    rope = config.get("rope_parameters")
    # A loader that knows only the older keys would silently take their defaults.
    if "rope_theta" in stock and isinstance(rope, dict) and "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config |= {"rope_theta": rope["rope_theta"]} | (
            {} if scaling == {"rope_type": "default"} else {"rope_scaling": scaling}
        )
    return config


def _keeps_base_class(config: Config, stock: Config) -> bool:
    """Tell whether the trained class is only the base's without its head, or the script's own subclass."""
    if not stock.get("architectures") or config.get("model_type") != stock.get("model_type"):
        return False
    bare = re.split("For|LMHead", str(stock["architectures"][0]))[0] + "Model"
    return config.get("architectures") == [bare] or ("auto_map" not in config and skeleton_of(config) is None)


def _with_head(config: Config, entry: StoredEntry, adapter: Adapter) -> Config:
    heads = [tensor.shape[0] for name, tensor in adapter.replacements.items() if _HEAD.fullmatch(name)]
    if not heads and not any("qa_outputs" in name for name in adapter.replacements):
        return config
    name = class_for_task(config, (adapter.config or {}).get("task_type")) or entry.details.get("class")
    config = config | ({"architectures": [name]} if name and not str(name).startswith("Peft") else {})
    if heads and heads[0] != len(config.get("id2label") or "01"):
        labels = {str(number): f"LABEL_{number}" for number in range(heads[0])}
        config |= {"id2label": labels, "label2id": {label: int(number) for number, label in labels.items()}}
    return config


def _with_vocabulary(config: Config, adapter: Adapter, base: Mapping[str, StoredTensor]) -> Config:
    sizes = {tensor.shape[0] for name, tensor in adapter.replacements.items() if _EMBEDDING.fullmatch(name)}
    if len(sizes) != 1 or sizes & {base[name].shape[0] for name in embeddings_in(base, config)}:
        return config
    grown = {"vocab_size": sizes.pop()}
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": text | grown} | (grown if "vocab_size" in config else {})
    return config | grown
