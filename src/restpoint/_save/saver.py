"""Saves a state: a short stall on the training thread, and the rest on a background one. One save is in flight."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import compress, count
from operator import attrgetter

from restpoint._collector import collector_paused
from restpoint._device import Device, devices_of
from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._format.manifest import Summary
from restpoint._format.run_config import RunConfig
from restpoint._log import log, size_text
from restpoint._save.capture import Capturer
from restpoint._save.copier import Copier, CopyHistory
from restpoint._save.overlap import OverlapGuard
from restpoint._save.snapshot import Snapshot
from restpoint._save.staging import StagingBuffer
from restpoint._save.writer import Save, SaveResult, SaveTarget
from restpoint._state.app_state import AppState
from restpoint._threads import Background, cores_per_rank
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import PLAIN_TYPES


class Saver:
    """Copies a state into the staging buffer, and has a background thread write and commit it."""

    def __init__(self, group: ProcessGroup, *, memory: int | None = None, checked: set[Device] | None = None) -> None:
        """With `ProcessGroup()` it saves alone, even among ranks.

        `memory` is the staging buffer's budget. `checked` has the devices whose first save need not be compared with
        a plain copy, and gains those that pass.
        """
        self.background = Background()
        self.guard = OverlapGuard()
        self.group = group
        self.channel = group.channel()
        """The channel for exchanges on the training thread."""
        self._staging = StagingBuffer(memory, group.local_size)
        self._cores = cores_per_rank(group.local_size)
        self._copies = CopyHistory(checked)
        self._pin_for: Device | None = None
        self._capturer = Capturer(group, self.channel)
        self._snapshot: Snapshot | None = None
        self._pending: Future[SaveResult] | None = None
        self._said_streaming = False

    def validate(self, app_state: AppState) -> None:
        """Do every part of a save that needs no storage, so that a state that cannot be saved fails now."""
        self._capturer.capture(app_state, preview=True)

    def prewarm(self, app_state: AppState) -> None:
        """Validate the state, and start to fault in staging memory for it, so that the first stall is short."""
        captured = self._capturer.capture(app_state, preview=True)
        plan, sources = captured.plan, captured.sources(captured.plan.items)
        expected = sum(optimizer.expected_bytes() for optimizer in app_state.optimizers()) // self.group.size
        devices = [device for device in dict.fromkeys(devices_of(sources)) if device is not None]
        self._pin_for = next((device for device in devices if device.has_fast_path), None)
        self._copies.layout(Snapshot(self._staging, plan, self._cores), from_devices=bool(devices))
        self._staging.warm(len(plan.blocks) * BLOCK + expected)

    def pin_ahead(self) -> None:
        """Pin as much of the staging buffer as `prewarm` has faulted in, so that the first save need not."""
        if self._pin_for is not None and self._pin_for.has_fast_path and not self.busy:
            self._staging.pin_what_is_warm(self._pin_for)

    @collector_paused()
    def save(
        self,
        app_state: AppState,
        destination: SaveTarget,
        summary: Summary,
        then: Callable[[SaveResult], None] | None = None,
        *,
        overlap: bool = False,
        config: RunConfig | None = None,
    ) -> None:
        """Start a save, and return once training may go on. `then` runs on the background thread after the commit."""
        self.wait()
        started = time.perf_counter()
        captured = self._capturer.capture(app_state)
        plan, live = captured.plan, captured.live(captured.plan.items)
        is_plain = set(map(type, live)).issubset(PLAIN_TYPES)
        sources = live if is_plain else captured.sources(plan.items)
        if overlap:  # An alias keeps its memory even if the parameter gets other data before it is copied.
            sources = list(map(attrgetter("data"), sources))
        snapshot = self._snapshot = Snapshot(self._staging, plan, self._cores)
        copier = Copier(snapshot, sources, self._copies)
        later = copier.that_can_wait(self._deferred(app_state, live if is_plain else _owners(live))) if overlap else []
        if snapshot.streams and not self._said_streaming:
            self._said_streaming = True
            log.warning(
                "The state (%s) is larger than the memory that a snapshot may use, so a save streams through that "
                "and blocks until most of it is written. The snapshot_memory option sets the budget.",
                size_text(len(plan.blocks) * BLOCK),
            )
        summary.ranks = self.group.size
        save = Save(self.group, self.group.channel(background=True), destination, summary, plan, snapshot, started)
        save.config = config
        records = captured.records(self.group.rank, app_state)
        save.entries, save.trees = records.entries, records.trees
        save.late_files = captured.late_files() if self.group.is_rank0 else {}

        def finish() -> SaveResult:
            result = save.write()
            if then is not None:
                then(result)
            return result

        if later:
            copier.copy(sorted(set(range(len(sources))).difference(later)), last=False)
            self.guard.watch(list(map(live.__getitem__, later)), lambda number: plan.items[later[number]].label)
            save.copy_later(partial(copier.copy, later), self.guard)
            save.stall = time.perf_counter() - started
            self._pending = self.background.submit(finish)
            return
        self._pending = self.background.submit(finish)
        try:
            copier.copy()
        except CheckpointError:
            self.wait()  # The writer gave up while the state was streaming; its error has the whole story.
            raise
        save.stall = time.perf_counter() - started

    def stage(self, app_state: AppState) -> Snapshot:
        """Copy a state that fits into the staging buffer, and write nothing. This is for timing a save's stages."""
        self.wait()
        captured = self._capturer.capture(app_state, preview=True)
        snapshot = Snapshot(self._staging, captured.plan, self._cores)
        assert not snapshot.streams
        Copier(snapshot, captured.sources(captured.plan.items), self._copies).copy()
        return snapshot

    @property
    def busy(self) -> bool:
        """Whether a save is in flight."""
        return self._pending is not None and not self._pending.done()

    @property
    def failed(self) -> bool:
        """Whether the last save has ended with an error that `wait` has not yet raised."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Wait until the save in flight is durable. If it failed, raise its error, once."""
        if self._pending is not None:
            self._pending.exception()  # An interrupt here leaves it pending.
            pending, self._pending, self._snapshot = self._pending, None, None
            pending.result()

    def abandon(self) -> None:
        """Stop the save in flight at its next block."""
        if self._snapshot is not None:
            self._snapshot.abandon(CheckpointError("The save was interrupted."))

    def close(self, timeout: float | None = None) -> None:
        """End the background thread once its work is done, and then free the staging buffer."""
        self.guard.close()
        idle = self.background.submit(lambda: None)
        self.background.close(timeout)
        if idle.done():  # Unpinning is a call to the device, so it is not left to a thread that may wake at any time.
            self._staging.close()

    def _deferred(self, app_state: AppState, owners: Iterable[object]) -> list[int]:
        """Return the indexes of the tensors that can be copied while training goes on, until the next step."""
        optimizers = (entry.optimizer for entry in app_state.optimizers())
        optimizer_owned = self.guard.optimizer_owned(optimizers) - app_state.mutated_in_forward()
        optimizer_owned.discard(id(None))  # A field of an optimizer's state may be None, and so may an owner.
        return list(compress(count(), map(optimizer_owned.__contains__, map(id, owners))))


def _owners(live: Iterable[LiveTensor]) -> list[object]:
    """Return what an optimizer would hold for each tensor."""
    return [tensor.owner if isinstance(tensor, GlobalTensor) else tensor for tensor in live]
