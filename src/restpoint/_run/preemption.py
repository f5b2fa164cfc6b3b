"""Makes the exception that ends a run after a signal, in the form that the platform around it expects."""

import signal
import sys

from restpoint._errors import Preempted
from restpoint._stores import Store
from restpoint._stores.volume import VolumeStore


def preemption(number: int, step: int, store: Store) -> Preempted:
    """Make Preempted. On Modal, it is also the exception that Modal's own handler for this signal would have raised.

    Modal preempts with SIGINT and cancels with SIGUSR1. Any other exception counts as the user's failure there, and
    uses up a retry. Elsewhere it must not be a KeyboardInterrupt, which scripts and frameworks catch to go on.
    """
    modal = sys.modules.get("modal")
    expected: type[BaseException] | None = None
    if isinstance(store, VolumeStore) or (modal is not None and not modal.is_local()):
        if number == signal.SIGINT:
            expected = KeyboardInterrupt
        elif number == signal.SIGUSR1 and modal is not None:
            expected = modal.exception.InputCancellation
    if expected is None:
        return Preempted(number, step)
    kind: type[Preempted] = type("Preempted", (Preempted, expected), {"__module__": "restpoint"})
    return kind(number, step)
