"""Where an export came from, in words that can be published: no local path, user name or token."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from restpoint._export.configs import is_local, redacted
from restpoint._export.options import Options
from restpoint._export.select import Choice
from restpoint._format.reader import Reader
from restpoint._native.reader import NativeReader
from restpoint._stores import HubStore, Location, Store
from restpoint._stores.hub import SPEC
from restpoint._version import __version__

_SNAPSHOT = re.compile(r"/models--(?P<repo>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})(?:/(?P<subfolder>.+))?$")


def origin(source: Location, *, bundled: bool) -> dict[str, Any]:
    """A source by its repository and commit. Both are null for a path or a bucket, which are nobody else's business."""
    repository = commit = subfolder = None
    if isinstance(source, HubStore):
        repository, commit, subfolder = source.repo_id, source.commit, source.subfolder
    elif isinstance(source, Store):
        if cached := _SNAPSHOT.search(source.location):
            repository, commit, subfolder = cached["repo"].replace("--", "/"), *cached.group("revision", "subfolder")
    elif isinstance(source, str) and (named := SPEC.fullmatch(source)) and not is_local(named["repo"]):
        repository, commit, subfolder = named.group("repo", "revision", "subfolder")
    return {"repository": repository, "commit": commit, "bundled": bundled} | (
        {"subfolder": subfolder} if subfolder else {}
    )


def provenance(reader: Reader, choice: Choice, origins: Mapping[str, Any], options: Options) -> dict[str, Any]:
    summary = reader.summary if isinstance(reader, NativeReader) else None
    source = {
        "kind": reader.kind,
        "run": summary and summary.run,
        "step": reader.step,
        "weights": choice.entry.name,
        "ema": choice.is_ema,
        "finished": summary and summary.finished,
    }
    chosen = {
        "component": options.component,
        "rename": options.rename,
        "dtype": options.cast_to and options.cast_to.name,
        "max_shard_size": options.shard_limit,
        "merge": options.merge,
        "no_processor": options.no_processor,
        "bundle_keys": options.bundle_keys,
        "bundle_into": options.bundle_into,
        "without": options.without,
        "config": None if options.config is None else "<given>",
        "set": options.set,
        "config_only": options.config_only,
    }
    return {
        "source": source,
        **origins,
        "options": redacted(chosen),
        "restpoint": __version__,
        "code": msgspec.to_builtins(summary and summary.code),
    }
