"""Finds a run of ours below the folder that was named, where other tools keep theirs: in checkpoints/, for one."""

from collections.abc import Iterator

from restpoint._foreign.folder import Folder, is_numbered
from restpoint._foreign.runs import ForeignRun, is_holder, version_in
from restpoint._native.scan import RunIndex, scan_run
from restpoint._stores import join


def nested_run(folder: Folder, foreign: ForeignRun) -> RunIndex | None:
    """Give the latest run of ours below a folder, unless the other tool's checkpoints there make a later series."""
    runs = dict(_runs_below(folder, ""))
    if not runs:
        return None
    path = max(runs, key=lambda path: version_in(f"{path}/"))
    rivals = [
        name
        for name, reader in foreign.checkpoints.items()
        if not name.startswith(f"{path}/") and (is_numbered(name) or ("/" in name and reader.step is not None))
    ]
    return runs[path] if all(version_in(name) < version_in(f"{path}/") for name in rivals) else None


def _runs_below(folder: Folder, at: str) -> Iterator[tuple[str, RunIndex]]:
    listing = folder.list()
    for name in (*listing.folders, *listing.broken_links):
        if is_holder(name, at):
            folder.store.require_reachable(name)
            child = folder.child(name)
            if (index := scan_run(child.store)).has_checkpoints:
                yield join(at, name), index
            else:
                yield from _runs_below(child, join(at, name))
