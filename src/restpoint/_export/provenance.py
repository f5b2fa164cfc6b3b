"""Records where an export came from, in a form that can be published: no local path, user name or token."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import msgspec

from restpoint._export.configs import is_local, redacted
from restpoint._export.left_out import LeftOut
from restpoint._export.options import ExportOptions, recorded_options
from restpoint._export.source import ExportSource
from restpoint._hf.cache import snapshot_at
from restpoint._stores import HubStore, Location, Store
from restpoint._stores.hub import SPEC
from restpoint._version import __version__

Origin = TypedDict(
    "Origin",
    {
        "from": str,  # For a processor: which of its possible sources was used.
        "repository": str | None,
        "commit": str | None,
        "bundled": bool,  # Whether its files or tensors are in the export.
        "subfolder": str,
        "fingerprint": str,  # For a base: the outcome of its check.
        "trained": bool,  # For a bundle: whether the checkpoint's own tensors replace it.
    },
    total=False,
)
"""Where one part of an export came from, as the provenance has it."""


class Origins(NamedTuple):
    """Where the parts of an export came from, apart from the checkpoint."""

    base: Origin | None = None
    processor: Origin | None = None
    bundles: Mapping[str, Origin] = {}
    components: Mapping[str, str] = {}
    """For each trained component of a pipeline, the checkpoint's entry that it was made from."""


def origin_of(source: Location, *, bundled: bool) -> Origin:
    """Describe a source by its Hub repository and commit. Both are None for a path or a bucket, which stay private."""
    repository = commit = subfolder = None
    if isinstance(source, HubStore):
        repository, commit, subfolder = source.repo_id, source.commit, source.subfolder
    elif isinstance(source, Store):
        if cached := snapshot_at(source.location):
            repository, commit, subfolder = cached
    elif isinstance(source, str) and (named := SPEC.fullmatch(source)) and not is_local(named["repo"]):
        repository, commit, subfolder = named.group("repo", "revision", "subfolder")
    origin: Origin = {"repository": repository, "commit": commit, "bundled": bundled}
    if subfolder:
        origin["subfolder"] = subfolder
    return origin


def provenance(source: ExportSource, origins: Origins, left_out: LeftOut, options: ExportOptions) -> dict[str, Any]:
    """Build the provenance for an export's manifest."""
    reader, summary = source.reader, source.reader.summary
    return {
        "source": {
            "kind": reader.kind,
            "run": summary and summary.run,
            "step": reader.step,
            "weights": source.entry.name,
            "ema": source.choice.is_ema,
            "evaluation": source.evaluation,
            "finished": summary and summary.finished,
        },
        "base": origins.base,
        "processor": origins.processor,
        "bundles": dict(origins.bundles),
        "components": dict(origins.components),
        "left_out": left_out.to_json(),
        "options": redacted(recorded_options(options)),
        "restpoint": __version__,
        "code": msgspec.to_builtins(summary and summary.code),
    }
