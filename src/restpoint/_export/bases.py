"""Finds the base of an export, and checks that it is the one that was trained on."""

from restpoint._adapters.fingerprints.base import check_stored_base, recorded_base
from restpoint._errors import CheckpointError, MismatchError, NotFoundError, UsageError
from restpoint._export.folder import ModelFolder, open_folder
from restpoint._export.options import ExportOptions
from restpoint._export.provenance import Origin, origin_of
from restpoint._foreign.formats.pipeline import PIPELINE_INDEX
from restpoint._format.reader import StoredEntry
from restpoint._log import log, option
from restpoint._stores import HubStore, LocalStore, source_at


def find_base(entry: StoredEntry, options: ExportOptions, *, needed: bool) -> ModelFolder | None:
    """Open the base that was given, or else the recorded one, which may be out of reach unless it is `needed`."""
    if options["base"] is not None:
        return open_folder(options["base"], options["revision"])
    recorded = recorded_base(entry)
    if recorded is None or not recorded.name:
        if options["revision"]:
            raise UsageError(
                f"{option('revision')} applies to the base, and the checkpoint records none. Give {option('base')} too."
            )
        return None
    try:
        # A model that was loaded from a folder of the Hub's cache has a commit too, but a path takes no revision.
        is_path = LocalStore(recorded.name).exists()
        return open_folder(source_at(recorded.name, options["revision"] or (None if is_path else recorded.revision)))
    except CheckpointError as error:
        if needed or options["revision"]:
            kind = NotFoundError if isinstance(error, NotFoundError) else CheckpointError
            advice = f"Name a copy of it with {option('base')}."
            raise kind(f"The checkpoint needs its base, {recorded}. {error} {advice}") from error
        log.warning(f"Going on without the base that the checkpoint recorded, {recorded}. {error}")
        return None


def enclosing_pipeline(base: ModelFolder) -> ModelFolder:
    """Return the pipeline of which a base is one component, or else the base."""
    parent, name = base.store.split()
    return ModelFolder(parent) if name and not base.is_pipeline and parent.size(PIPELINE_INDEX) is not None else base


def origin_of_base(base: ModelFolder, *, bundled: bool, fingerprint: str | None) -> Origin:
    """Describe the base for the provenance, with the outcome of `check_fingerprint` if that was called."""
    origin = origin_of(base.store, bundled=bundled)
    if fingerprint is not None:
        origin["fingerprint"] = fingerprint
    return origin


def check_fingerprint(entry: StoredEntry, base: ModelFolder) -> str:
    """Compare a base with the fingerprints that a checkpoint recorded. Returns "passed" or "not checked".

    Raises MismatchError if they prove that it is another base.
    """
    recorded = recorded_base(entry)
    hub = base.store if isinstance(base.store, HubStore) else None
    if recorded is None:
        log.info(f"The checkpoint records no base, so nothing shows that {base} is the one it was trained on.")
        return "not checked"
    name, commit = (hub.repo_id, hub.commit) if hub else (str(base), None)
    check = check_stored_base(recorded, base.tensors, config=base.config(), name=name, revision=commit)
    if check.outcome == "failed":
        raise MismatchError(f"{entry.name} does not fit this base: {check.detail}. Nothing was written.")
    if check.outcome == "not checked":
        (log.warning if recorded.fingerprints else log.info)(f"The base was not checked: {check.detail}.")
    return check.outcome
