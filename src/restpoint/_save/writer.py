"""The background half of a save: reserve a folder, write this rank's files, and commit once all ranks have."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from restpoint._dist.group import Channel, ProcessGroup
from restpoint._errors import BusyError, StorageError
from restpoint._format.blobs import checksums_of
from restpoint._format.manifest import EntryRecord, FileRecord, Manifest, Summary, encode_manifest
from restpoint._format.run_config import RunConfig
from restpoint._native.transaction import FolderTransaction
from restpoint._save.assembly import RankPart, assemble
from restpoint._save.names import STATE
from restpoint._save.origin import training_code, versions
from restpoint._save.overlap import OverlapGuard
from restpoint._save.plan import SavePlan, TensorFilePlan, Watched
from restpoint._save.snapshot import Snapshot
from restpoint._stores import Store, folders_of
from restpoint._threads import for_each, on_thread

_T = TypeVar("_T")


class SaveTarget(Protocol):
    """The place where checkpoints go. Only `store` is used on ranks other than 0."""

    store: Store

    def reserve(self, summary: Summary, files: list[str]) -> FolderTransaction:
        """Complete the summary, and begin the transaction for these files, in `store` or a folder directly in it."""

    def confirm(self) -> None:
        """Do what must come just before the commit, and raise if it may not go ahead."""


class SaveResult(NamedTuple):
    """What a committed save reports."""

    name: str
    not_finite: list[str]
    """The weights that hold NaN or Inf, or else the optimizer's tensors that do."""
    seconds: float
    """From the start of the stall until durable."""


class Save:
    """One save in flight, on one rank."""

    def __init__(
        self,
        group: ProcessGroup,
        channel: Channel,
        destination: SaveTarget,
        summary: Summary,
        plan: SavePlan,
        snapshot: Snapshot,
        started: float,
    ) -> None:
        self.plan = plan
        self.entries: list[EntryRecord] = []
        self.trees: Mapping[str, Any] = {}
        """The content of each JSON file of values, by its key."""
        self.config: RunConfig | None = None
        self.late_files: dict[str, bytes] = {}
        """Configs, indexes and tokenizer files, which rank 0 writes once all ranks have written their weights."""
        self.stall = 0.0
        self._group = group
        self._channel = channel
        self._destination = destination
        self._summary = summary
        self._snapshot = snapshot
        self._started = started
        self._later: tuple[Callable[[], None], OverlapGuard] | None = None
        self._helpers: list[Future[object]] = []
        self._transaction: FolderTransaction | None = None
        """Only rank 0 has one."""

    def copy_later(self, copy: Callable[[], None], guard: OverlapGuard) -> None:
        """Leave the rest of the copy to the background, while the guard holds the optimizer back."""
        self._later = copy, guard

    def write(self) -> SaveResult:
        """Write this rank's files, and return once rank 0 has committed the checkpoint."""
        try:
            with self._channel.propagate_errors():
                return self._write()
        except BaseException as error:
            self._snapshot.abandon(error)
            wait(self._helpers)  # The staging buffer is used again.
            self._abort(error)
            if isinstance(error, StorageError):
                raise StorageError(f"{error} This save may be lost; the earlier checkpoints are whole.") from error
            raise

    def _write(self) -> SaveResult:
        snapshot, files = self._snapshot, self.plan.files
        if self._later is not None:
            self._help(self._copy_rest)
        inspection = self._help(snapshot.inspect)
        tree_files = {key: msgspec.json.encode(content) for key, content in self.trees.items()}
        keys = [*(file.key for file in files), *tree_files, *self.late_files]
        name = self._channel.gather_broadcast(keys, self._reserve)
        folder = self._folder(name)

        def write_file(file: TensorFilePlan) -> None:
            chunks = snapshot.chunks(file, self._channel.heartbeat)
            folder.write_staged(file.key, file.size, chunks, transient=snapshot.streams)

        # Even a disk takes memory bandwidth from a copy that training waits for. Signing an upload also hashes it.
        if folder.remote or self._later is None:
            snapshot.yield_to_copy()
        small = self._help(lambda: _write_small(folder, tree_files)) if folder.remote else None
        for_each(write_file, files, threads=2 if folder.remote and not snapshot.streams else 1)
        written = small.result() if small else _write_small(folder, tree_files)
        findings = inspection.result()
        if self._later is not None:
            self._helpers[0].result()
            self._later[1].confirm()
        if not self._group.is_rank0:  # On some storage, only the host that wrote a file can make it durable.
            folder.sync([*folders_of(keys), ""])
        records = [
            FileRecord(file.key, file.size, findings.checksums[file.blocks.start : file.blocks.stop], state=file.state)
            for file in files
        ]
        in_optimizer = [label for label, kind in findings.not_finite.items() if kind == Watched.OPTIMIZER_STATE]
        in_weights = [label for label, kind in findings.not_finite.items() if kind != Watched.OPTIMIZER_STATE]
        part = RankPart([*records, *written], self.entries, self.plan.placements(), in_weights, in_optimizer)
        not_finite = self._channel.gather_broadcast(part, self._commit)
        return SaveResult(name, not_finite, time.perf_counter() - self._started)

    def _copy_rest(self) -> None:
        assert self._later is not None
        copy, guard = self._later
        try:
            copy()
        finally:
            guard.copy_ended()

    def _help(self, job: Callable[[], _T]) -> Future[_T]:
        def guarded() -> _T:
            with self._snapshot.abandoned_on_error():
                return job()

        future = on_thread(guarded)
        self._helpers.append(future)  # type: ignore[arg-type]
        return future

    def _folder(self, name: str) -> Store:
        return self._destination.store.child(name) if name else self._destination.store

    def _reserve(self, keys: list[list[str]]) -> str:
        """Begin the transaction for all ranks' files, and give its folder's name in the target's store."""
        self._transaction = self._destination.reserve(self._summary, [key for of_rank in keys for key in of_rank])
        folder = self._transaction.store
        return "" if folder.location == self._destination.store.location else folder.split()[1]

    def _commit(self, parts: list[RankPart]) -> list[str]:
        transaction, late = self._transaction, self.late_files
        assert transaction is not None
        folder = transaction.store
        contents = assemble(parts)
        contents.config = self.config
        transaction.write_files(
            late, lambda key: folder.write(key, len(late[key]), [late[key]]), threads=8 if folder.remote else 1
        )
        contents.files += _records_of(late)
        not_finite = list(dict.fromkeys(name for part in parts for name in part.not_finite))
        in_optimizer = list(dict.fromkeys(name for part in parts for name in part.not_finite_in_optimizer))
        summary = self._summary
        summary.finite, summary.finite_optimizer = not not_finite, not in_optimizer
        summary.bytes = sum(file.size for file in contents.files)
        summary.tensors = sum(len(entry.tensors) for entry in contents.entries if entry.rank is None)
        summary.versions, summary.code = versions(), training_code()
        summary.seconds = {"stall": f"{self.stall:.4f}", "write": f"{time.perf_counter() - self._started:.4f}"}
        self._snapshot.raise_if_abandoned()
        self._destination.confirm()
        transaction.commit(encode_manifest(Manifest(summary, contents)))
        return not_finite or in_optimizer

    def _abort(self, error: BaseException) -> None:
        """Give the space back at once, if no other rank can still be writing there."""
        transaction = self._transaction
        if transaction is None or self._group.size > 1 or isinstance(error, BusyError):
            return
        if not transaction.store.remote:  # In an outage, every delete would wait out its retries.
            transaction.abort()


def _write_small(folder: Store, files: Mapping[str, bytes]) -> list[FileRecord]:
    for_each(
        lambda key: folder.write(key, len(files[key]), [files[key]]), list(files), threads=8 if folder.remote else 1
    )
    return _records_of(files)


def _records_of(files: Mapping[str, bytes]) -> list[FileRecord]:
    return [
        FileRecord(key, len(data), checksums_of(data), state=key.startswith(f"{STATE}/")) for key, data in files.items()
    ]
