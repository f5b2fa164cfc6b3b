"""The exceptions that restpoint raises on purpose."""


class CheckpointError(Exception):
    """The base class of restpoint's errors."""

    __module__ = "restpoint"


class NotFoundError(CheckpointError):
    """There is no such checkpoint, step, entry or file."""

    __module__ = "restpoint"


class GoneError(NotFoundError):
    """A checkpoint was pruned, stripped, moved or replaced after it was opened. Nothing is damaged."""

    location = ""
    """The checkpoint's folder, or the file that is gone."""

    @classmethod
    def at(cls, location: str, what: str = "is gone: its run pruned it, or it was deleted or moved,") -> "GoneError":
        """Make the error for this location."""
        error = cls(f"{location} {what} after it was opened.")
        error.location = location
        return error


class DamagedError(CheckpointError):
    """The stored data is proven wrong: a file is missing or corrupt, or `verify` found NaN or Inf in it.

    A timeout or a permission error is never this.
    """

    __module__ = "restpoint"


class MismatchError(CheckpointError):
    """The checkpoint is intact, but does not fit the objects or the base that it was given."""

    __module__ = "restpoint"


class UnsupportedError(CheckpointError):
    """The checkpoint is in a variant of a format that restpoint does not read. Nothing is known to be damaged."""


class BusyError(CheckpointError):
    """Another process writes to this location."""

    __module__ = "restpoint"


class StorageError(CheckpointError):
    """The disk, mount or object store failed or refused. It says nothing of what is stored there."""

    __module__ = "restpoint"


class DiskFullError(StorageError):
    """The disk or the quota has no room left."""


class AccessDeniedError(StorageError):
    """This user may not read or write a file or folder on a disk."""


class BrokenLinkError(StorageError):
    """A symlink leads nowhere, as it does while its disk is not mounted."""


class UsageError(ValueError):
    """The caller gave an argument that cannot work.

    Python callers catch it as ValueError. The command line exits with 2 for it, and treats any other ValueError as
    a fault of restpoint's.
    """


class Preempted(SystemExit):
    """A signal ended the run, after its last step was saved. The exit status is 128 + `signal`."""

    __module__ = "restpoint"

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal
        self.step = step

    def __reduce__(self) -> tuple[type["Preempted"], tuple[int, int]]:
        return Preempted if type(self).__module__ == "restpoint" else type(self), (self.signal, self.step)
