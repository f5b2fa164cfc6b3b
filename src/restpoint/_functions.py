"""The commands `diff`, `copy` and `prune` as functions."""

from restpoint._api import Checkpoint, reader_of
from restpoint._errors import CheckpointError
from restpoint._native.retention import Keep
from restpoint._ops import copy as _copy
from restpoint._ops import diff as _diff
from restpoint._ops import prune as _prune
from restpoint._stores import Location


def diff(
    a: Checkpoint | Location, b: Checkpoint | Location, *, weights: str | tuple[str, str] | None = None
) -> _diff.Diff:
    """Compare the weights of two checkpoints of any format. The result's `equal` says whether none differs.

    `weights` names the set to compare in both, or is a pair with one name for each.
    """
    if weights is not None and not isinstance(weights, str) and len(weights) != 2:
        raise TypeError(f"weights takes one name for both checkpoints, or a pair with one for each, not {weights!r}.")
    of_a, of_b = (weights, None) if weights is None or isinstance(weights, str) else weights
    old, new = (reader_of(side) if isinstance(side, Checkpoint) else side for side in (a, b))
    return _diff.diff(old, new, weights=of_a, new_weights=of_b)


def copy(
    source: Checkpoint | Location, destination: Location, *, step: int | str | None = None, weights_only: bool = False
) -> _copy.CopyResult:
    """Copy a run or a checkpoint, and check every byte. Calling it again finishes a copy, or adds new checkpoints.

    If one of a run's checkpoints cannot be copied, the others still are, and then CheckpointError is raised.
    """
    location = source.location if isinstance(source, Checkpoint) else source
    result = _copy.copy(location, destination, step=step, weights_only=weights_only)
    if failed := [outcome for outcome in result.checkpoints if outcome.result is _copy.CopyStatus.FAILED]:
        causes = "".join(f"\n  {outcome.name}: {outcome.detail}" for outcome in failed)
        raise CheckpointError(f"Some of {result.source} could not be copied. The source is untouched.{causes}")
    return result


def prune(location: Location, keep: Keep | int, *, dry_run: bool = False) -> _prune.PruneResult:
    """Delete the checkpoints of a run that `keep` does not select. It is a `Keep`, or a number of the newest."""
    if not isinstance(keep, Keep | int) or isinstance(keep, bool):
        raise TypeError(f"keep takes a Keep, or a number of checkpoints, not {keep!r}. Nothing was deleted.")
    return _prune.prune(location, keep if isinstance(keep, Keep) else Keep(last=keep), dry_run=dry_run)
