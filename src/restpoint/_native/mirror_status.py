"""The file in which a run notes what its mirror holds, so that readers of the run need no access to the mirror."""

from collections.abc import Iterable

import msgspec

from restpoint._errors import NotFoundError
from restpoint._format.manifest import CheckpointId, now
from restpoint._format.reader import Reader
from restpoint._log import log
from restpoint._native.attempts import HOME
from restpoint._stores import Store

MIRROR_STATUS = f"{HOME}/mirror.json"


class MirrorStatus(msgspec.Struct, kw_only=True):
    """What the run's writer last saw in the mirror."""

    location: str
    checkpoints: dict[str, CheckpointId]
    """Those that are whole there, by their name there."""
    pins: list[str] = []
    """The keys of the pins that both places have."""
    error: str | None = None
    """Why the mirror is behind, if the last try failed."""
    time: str = msgspec.field(default_factory=now)

    def holds(self, reader: Reader) -> bool:
        """Tell whether the mirror has this checkpoint of the run."""
        return reader.summary is not None and reader.summary.identity in self.checkpoints.values()

    def beyond(self, readers: Iterable[Reader]) -> list[str]:
        """Name the mirror's checkpoints that are not among these."""
        here = {reader.summary.identity for reader in readers if reader.summary is not None and not reader.damage}
        return [name for name, identity in self.checkpoints.items() if identity not in here]


def write_mirror_status(store: Store, status: MirrorStatus) -> None:
    """Replace a run's note of its mirror."""
    store.publish(MIRROR_STATUS, msgspec.json.encode(status), replace=True)


def read_mirror_status(store: Store) -> MirrorStatus | None:
    """Read a run's note of its mirror, or give None if it has never had one."""
    try:
        return msgspec.json.decode(store.read(MIRROR_STATUS), type=MirrorStatus)
    except NotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        log.warning("%s cannot be read (%s). No checkpoint depends on it.", store.locate(MIRROR_STATUS), error)
        return None
