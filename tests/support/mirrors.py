"""Hold a mirror's uploads back, and compare what two places hold."""

import json
import threading

import restpoint
from restpoint._stores import LocalStore, store_at
from support.comparing import stored_state
from support.processes import TIMEOUT


class Gate:
    """Blocks each upload to a folder at its first file, until the test lets it pass."""

    def __init__(self, monkeypatch, mirror):
        self.uploads = []
        """The names of the checkpoints whose upload has begun, in order."""
        self._passes = 0
        self._changed = threading.Condition()
        write = LocalStore.write

        def held(store, key, *args, **options):
            parent, name = store.split()
            if parent.location == str(mirror):
                with self._changed:
                    if self.uploads[-1:] != [name]:
                        self.uploads.append(name)
                        self._changed.notify_all()
                    assert self._changed.wait_for(lambda: self._passes >= len(self.uploads), TIMEOUT)
            write(store, key, *args, **options)

        monkeypatch.setattr(LocalStore, "write", held)

    def await_upload(self, count):
        """Wait until this many uploads have begun."""
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.uploads) >= count, TIMEOUT)

    def let_pass(self, count=10**9):
        with self._changed:
            self._passes += count
            self._changed.notify_all()


def contents(location):
    """Check every checkpoint of a run, and give all that each holds, by step."""
    found = restpoint.checkpoints(location)
    for checkpoint in found:
        checkpoint.verify()
    return {checkpoint.step: (stored_state(checkpoint.location), checkpoint.metrics) for checkpoint in found}


def logged(location):
    return [json.loads(line) for line in store_at(location).read("metrics.jsonl").splitlines()]
