"""Prunes the run at a location. The work is `restpoint._native.pruning`'s."""

from restpoint._foreign.folder import Folder
from restpoint._foreign.nested import nested_run
from restpoint._foreign.runs import ForeignRun
from restpoint._native import pruning
from restpoint._native.attempts import HOME
from restpoint._native.pruning import PruneResult
from restpoint._native.retention import Keep, RetentionAction
from restpoint._progress import ProgressFactory, no_bar
from restpoint._stores import Location, Store, store_at

__all__ = ["PruneResult", "RetentionAction", "prune"]


def prune(location: Location, keep: Keep, *, dry_run: bool = False, progress: ProgressFactory = no_bar) -> PruneResult:
    """Delete or strip the checkpoints that `keep` does not keep in full, and say what happened to each and why."""
    with progress("check", None) as on_progress:
        return pruning.prune(_run_at(store_at(location)), keep, dry_run=dry_run, on_progress=on_progress)


def _run_at(store: Store) -> Store:
    """Give the folder of the run that a location means, which may lie in its checkpoints/."""
    folder = Folder(store)
    nested = None if HOME in folder.list().folders else nested_run(folder, ForeignRun())
    return nested.store if nested else store
