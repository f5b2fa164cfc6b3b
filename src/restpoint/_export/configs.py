"""Edits the JSON files of an export: the user's changes, the dtype, and the removal of local paths and secrets."""

import copy
import difflib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from restpoint._errors import DamagedError, MismatchError
from restpoint._format.blobs import Blob
from restpoint._format.dtypes import DType
from restpoint._hf.skeleton import Config
from restpoint._log import listed, log, option

# Libraries note here where a thing was loaded from, and do not read it back.
_ORIGIN_KEY = re.compile(r"\w*name_or_path|cache_dir|(tokenizer|vocab|merges|special_tokens_map|added_tokens)_file")
_SECRET_KEY = re.compile(r"token|(.*_)?((auth|access|api|hf|hub)_?(token|key)|secret|password)", re.IGNORECASE)
_SECRET = re.compile(r"hf_[A-Za-z0-9]{20,}|://[^/\s]+@|://\S+\?\S*(token|key|sig)", re.IGNORECASE)
_PATH = re.compile(r"(^|[\s=:,'\"(\[])(/[\w.@~-][^/\n]*/|~[\w.-]*/|\.\.?/\w|[A-Za-z]:\\)|^/\w{2}|file://")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_BUCKET = re.compile(
    r"\b(s3[an]?|gs|gcs|az|azure|abfss?|wasbs?|adl|r2|b2|oss|cos|obs|hdfs|msc)://|hf://buckets/"
    r"|(amazonaws\.com|storage\.(googleapis|cloud\.google)\.com|core\.windows\.net|r2\.cloudflarestorage\.com)\b",
    re.IGNORECASE,
)
_CREDENTIALS_KEY = re.compile(
    r"credential|secret|password|service_?account|private_?key|key_?(file|path)", re.IGNORECASE
)
_CREDENTIALS_PATH = re.compile(r"\.(secret|pem|key|env|netrc)$|(^|/)\.?(credentials?|secrets?|aws|ssh)[/.]\w")
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<>)}-])/\w[\w.-]*/[\w.-]+")
_KEY_MATERIAL = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bAKIA[A-Z0-9]{16}\b|PRIVATE KEY-----")
_SETTINGS_FILE = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")


class _Private(Enum):
    """The kinds of text that should not be published, each with what the provenance has in its place."""

    BUCKET = "<bucket>"
    PATH = "<local path>"
    SECRET = "<secret>"


def read_config(blob: Blob) -> Config:
    """Read a file that must hold a JSON object."""
    content = blob.json()
    if not isinstance(content, dict):
        raise blob.damaged("is not a JSON object")
    return content


def edited(config: Config, edits: Mapping[str, Any], *, quietly: bool = False) -> Config:
    """Return a copy with each `key.path` set. Only the last key may be new, so that a typo in the others shows."""
    config = copy.deepcopy(config)
    for path, value in edits.items():
        *way, last = path.split(".")
        place: Any = config
        for depth, key in enumerate(way):
            if not _has(place, key):
                raise _no_such_key(path, way[: depth + 1], place)
            place = place[int(key) if isinstance(place, list) else key]
        if isinstance(place, dict):
            if last not in place and not quietly:
                near = difflib.get_close_matches(last, place, 1, 0.8)
                hint = f" The config has {near[0]}." if near else ""
                log.warning(f"{option('set')} adds the new key {path}.{hint}")
            place[last] = value
        elif _has(place, last):
            place[int(last)] = value
        else:
            raise _no_such_key(path, [*way, last], place)
    return config


def _has(place: object, key: str) -> bool:
    if isinstance(place, list):
        return key.isdecimal() and int(key) < len(place)
    return isinstance(place, dict) and key in place


def _no_such_key(path: str, way: list[str], place: object) -> MismatchError:
    there = f" The keys at that level: {listed(place, 12)}." if isinstance(place, dict) else ""
    return MismatchError(f"Cannot set {path}: the config has no {'.'.join(way)}.{there} Nothing was written.")


def with_dtype(config: Config, dtype: DType | None, *, nested: bool = False) -> Config:
    """Return a Transformers config that states this dtype, since `from_pretrained` casts to what it says."""
    if dtype is None:
        return config
    config = dict(config)
    keys = [key for key in ("dtype", "torch_dtype") if isinstance(config.get(key), str)]
    config |= dict.fromkeys(keys or ([] if nested else ["dtype"]), dtype.name)
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            config[key] = with_dtype(value, dtype, nested=True)
    return config


def is_local(name: str) -> bool:
    """Tell whether the name of a model is a path on this machine, rather than a Hub id."""
    return bool(name) and (not _HUB_ID.fullmatch(name) or os.path.exists(name))


def cleaned(config: Config, file: str) -> Config:
    """Return a copy without secrets and without notes of where things were loaded from.

    Other local paths and bucket URLs may be needed to load the model, so they stay, with a warning.
    """
    removed: list[str] = []
    kept: list[str] = []
    buckets: list[str] = []

    def clean(value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [clean(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            to_delete = [key for key, item in value.items() if isinstance(item, str) and _must_go(key, item)]
            removed.extend(f"{path}.{key}".lstrip(".") for key in to_delete)
            return {key: clean(item, f"{path}.{key}") for key, item in value.items() if key not in to_delete}
        if isinstance(value, str) and (kind := _placeholder(path, value)):
            (buckets if kind is _Private.BUCKET else kept).append(path.lstrip("."))
        return value

    result: Config = clean(config, "")
    if removed:
        log.info(f"Removed local paths or secrets from {file}: {listed(removed)}.")
    if kept:
        log.warning(f"{file} still holds what looks like a local path or a secret, in {listed(kept, 50)}.")
    if buckets:
        log.warning(f"{file} names a bucket, in {listed(buckets, 50)}. Whoever loads the export may not reach it.")
    return result


def _placeholder(path: str, text: str) -> _Private | None:
    """Say what kind of private thing a setting's text looks like, if any. `path` is its dotted key."""
    key = re.sub(r"(\.\d+)+$", "", path).rpartition(".")[2]
    if _BUCKET.search(text) and not _SECRET.search(text):
        return _Private.BUCKET
    if "\n" in text:  # A chat template, or prose.
        return _Private.SECRET if holds_secret(text) else None
    if _SECRET.search(text) or (text and (_SECRET_KEY.fullmatch(key) or _CREDENTIALS_KEY.search(key))):
        return _Private.SECRET
    return _Private.PATH if _PATH.search(text) or _CREDENTIALS_PATH.search(text) else None


def holds_secret(text: str) -> bool:
    """Tell whether a file's text holds a Hub token, an access key or a private key."""
    return bool(_KEY_MATERIAL.search(text))


def holds_location(text: str) -> bool:
    """Tell whether a file's text holds an absolute path or the URL of a bucket."""
    return bool(_ABSOLUTE_PATH.search(text) or _BUCKET.search(text))


def _must_go(key: str, value: str) -> bool:
    if _ORIGIN_KEY.fullmatch(key):
        return is_local(value) if key.endswith("name_or_path") else "/" in value
    return bool(_SECRET_KEY.fullmatch(key) and _SECRET.search(value))


def cleaned_file(blob: Blob, key: str) -> Blob | Config:
    """Return a file's cleaned content if it is a config with something to remove, and otherwise the file itself."""
    if not key.endswith(("config.json", "model_index.json")):
        return blob
    config = read_config(blob)
    result = cleaned(config, key)
    return blob if result == config else result


def cleaned_unknown_file(blob: Blob, key: str) -> Blob | Config:
    """Do as `cleaned_file` for a small file of an unknown format, which need not be what its name suggests."""
    if key.endswith("config.json"):
        with suppress(DamagedError):
            return cleaned_file(blob, key)
    if key.endswith(_SETTINGS_FILE) and holds_location(blob.read().decode(errors="replace")):
        log.warning(f"{key} holds what looks like a local path or the URL of a bucket.")
    return blob


def redacted(value: Any, key: str = "") -> Any:
    """Return plain data in which all that could be a local path or a secret is replaced with a placeholder."""
    if isinstance(value, Mapping):
        return {redacted(str(name)): redacted(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, key) for item in value]
    if isinstance(value, float):
        return repr(value)  # As text, like the manifest's metrics: JSON has no NaN.
    if isinstance(value, str):
        if placeholder := _placeholder(key, value):
            return placeholder.value
        if _PATH.search(value) or (re.fullmatch(r"[\w.@~ -]+(/[\w.@~ -]*)+", value) and is_local(value)):
            return _Private.PATH.value
        return _Private.SECRET.value if _SECRET.search(value) else value
    return value
