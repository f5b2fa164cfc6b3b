"""Copies what a run keeps beside its checkpoints: its attempts, which give it its identity, its pins and metrics."""

from collections.abc import Mapping
from contextlib import suppress

from restpoint._errors import CheckpointError, NotFoundError, StorageError
from restpoint._format.manifest import MANIFEST
from restpoint._native.attempts import HOME, generations
from restpoint._native.metrics import METRICS
from restpoint._native.protection import pin_keys
from restpoint._native.scores import read_notices
from restpoint._stores import Store


def read_records(store: Store) -> dict[str, bytes]:
    """Read a run's records. metrics.jsonl comes last, so that it holds any segment that a live run has just merged."""
    records = {}
    for key in (
        *generations(store).values(),
        *sorted(pin_keys(store)),
        *read_notices(store),
        *_metrics_keys(store),
        METRICS,
    ):
        with suppress(NotFoundError):
            records[key] = store.read(key)
    return records


def refuse_other_run(records: Mapping[str, bytes], source: Store, target: Store) -> None:
    """Raise if the target holds other work. An earlier copy of this run may be there, unless it was trained on."""
    attempts = [*generations(target).values()]
    identifying = attempts or [key for key in (METRICS, MANIFEST) if target.size(key) is not None]
    for key in identifying:
        data, ours = target.read(key), records.get(key)
        if ours is None or not ours.startswith(data):  # A record that a crash tore is still ours.
            raise CheckpointError(
                f"{target.location} holds other work, or has been trained on since it was copied from "
                f"{source.location}. Nothing there was changed. Copy to a new folder."
            )


def copy_records(records: Mapping[str, bytes], target: Store) -> None:
    """Write the records that the target lacks or has in an older form, and read each back."""
    for key, data in records.items():
        if target.size(key) != len(data) or target.read(key) != data:
            target.publish(key, data, replace=True)
            if target.read(key) != data:
                raise StorageError(f"{target.locate(key)} reads back other than it was written.")
    for key in _metrics_keys(target):
        if key not in records and key.startswith(f"{HOME}/metrics-"):  # A segment that is merged by now.
            target.delete(key)


def _metrics_keys(store: Store) -> list[str]:
    return [f"{HOME}/{name}" for name in sorted(store.list(HOME).files) if name.endswith(".jsonl")]
