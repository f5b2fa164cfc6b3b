"""Adds metrics to a committed checkpoint, from the run's writer or from any other process.

Another process cannot write the run's metrics file, and the writer does not read its checkpoints again at each save. So
such a process also leaves a notice, which the writer takes up before it next prunes.
"""

import secrets
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from restpoint._errors import NotFoundError
from restpoint._format.manifest import CheckpointId
from restpoint._log import log
from restpoint._native import folders
from restpoint._native.attempts import HOME
from restpoint._native.protection import confirm_protected
from restpoint._native.reader import NativeReader, metrics_as_text
from restpoint._stores import Store

_NOTICES = f"{HOME}/scores"


class ScoreNotice(msgspec.Struct):
    """Says that another process has added these metrics to a checkpoint."""

    checkpoint: CheckpointId
    step: int
    metrics: dict[str, str]
    """As text, since JSON has no NaN."""

    def __post_init__(self) -> None:
        self.values()

    def values(self) -> dict[str, float]:
        """Give the metrics as numbers, or raise ValueError."""
        return {name: int(text) if text.isdecimal() else float(text) for name, text in self.metrics.items()}


def write_scores(reader: NativeReader, metrics: Mapping[str, float]) -> str:
    """Write metrics beside a checkpoint's manifest, after all that others have written, and return the file's name."""
    number = max(reader.late_metrics_numbers(), default=0) + 1
    data = msgspec.json.encode(metrics_as_text(metrics))
    while not reader.store.publish(folders.late_metrics_name(number), data):
        number += 1
    return folders.late_metrics_name(number)


def log_from_outside(reader: NativeReader, run: Store, metrics: Mapping[str, float]) -> NativeReader:
    """Add metrics to a checkpoint without the run's lock, and return it as it then is."""
    reader = confirm_protected(reader)
    name = write_scores(reader, metrics)
    try:
        reader = confirm_protected(reader)
    except NotFoundError:
        reader.store.delete(name)
        reader.store.remove_folder("")
        raise
    notice = ScoreNotice(reader.summary.identity, reader.step or 0, metrics_as_text(metrics))
    number = max(reader.late_metrics_numbers())
    run.publish(f"{_NOTICES}/{number:06d}-{secrets.token_hex(8)}.json", msgspec.json.encode(notice))
    return reader


def read_notices(run: Store) -> dict[str, ScoreNotice]:
    """Read the notices that the run's writer has yet to take up, by key. Those of one checkpoint come in order."""
    notices = {}
    for key in [f"{_NOTICES}/{name}" for name in sorted(run.list(_NOTICES).files) if name[:1].isdecimal()]:
        try:
            with suppress(NotFoundError):  # The writer has just taken it up.
                notices[key] = msgspec.json.decode(run.read(key), type=ScoreNotice)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("%s cannot be read (%s). The checkpoint has its metrics all the same.", run.locate(key), error)
    return notices
