"""Decides whether a Run with no checkpoint of its own may go on from another tool's in its folder.

There are three outcomes. If nothing there shows training, the Run starts fresh: a base model is not in the way. If the
whole sequence is in formats that are `continuable` and records its steps, the Run goes on from it. Anything else is
an error, because starting from zero beside someone's checkpoints would hide that their work was not picked up.
"""

from contextlib import suppress

from restpoint._errors import CheckpointError, DamagedError
from restpoint._foreign.detect import folder_format
from restpoint._foreign.folder import Folder, is_numbered
from restpoint._foreign.found import warn_of_passed_over
from restpoint._foreign.nested import nested_run
from restpoint._foreign.runs import scan_foreign
from restpoint._format.reader import Reader
from restpoint._log import log
from restpoint._stores import Store

_NEVER_FROM_ZERO = "A run never starts from zero beside another tool's checkpoints, and nothing was changed."


def continuable(store: Store) -> list[Reader]:
    """List the checkpoints of other tools, or of a run in a sub-folder, from which a Run may go on, oldest first."""
    folder = Folder(store)
    run = scan_foreign(folder)
    kind = folder_format(folder)
    if kind and not kind.traits.bare_weights and not run.checkpoints:
        raise CheckpointError(
            f"{store.location} is itself a {kind.kind} checkpoint, and a run needs a folder of checkpoints. Nothing "
            "was changed. Use another location, and give this one as the option resume_from= or init=."
        )
    if nested := nested_run(folder, run):
        newest = nested.newest()  # This raises if all are damaged, or if one that cannot be read may be newer.
        return [reader for reader in reversed(nested.resume_order()) if not reader.stripped] or [newest]
    broken = [error for name, error in run.unreadable.items() if is_numbered(name) or name.endswith(".ckpt")]
    sequence = [reader for reader in run.checkpoints.values() if _shows_training(reader)]
    if obstacles := [reader for reader in sequence if not reader.traits.continuable or reader.step is None]:
        raise _cannot_continue(store, obstacles[-1])
    if sequence:
        for error in broken:
            log.warning("%s It is left as it is.", error)
        warn_of_passed_over(sequence[-1], run.others.values())
        return sequence
    if strays := [reader for reader in run.others.values() if _shows_training(reader)]:
        raise _cannot_continue(store, strays[-1])
    if broken:
        causes = "\n".join(map(str, broken[-6:]))
        raise DamagedError(
            f"{store.location} holds no whole checkpoint.\n{causes}\n{_NEVER_FROM_ZERO} Use another location."
        )
    return []


def _shows_training(reader: Reader) -> bool:
    """Tell a training checkpoint from mere weights: it has a numbered name, a step or an optimizer."""
    if is_numbered(reader.name) or reader.step is not None:
        return True
    with suppress(DamagedError):
        return any(entry.role == "optimizer" for entry in reader.entries.values())
    return False


def _cannot_continue(store: Store, obstacle: Reader) -> CheckpointError:
    option = "init" if obstacle.step is None else "resume_from"
    why = "does not record its step" if obstacle.step is None else f"is a {obstacle.kind} checkpoint"
    return CheckpointError(
        f"Cannot continue in {store.location}: {obstacle.name} {why}. {_NEVER_FROM_ZERO} Use another "
        f"location, and the option {option}={obstacle.location!r}."
    )
