"""Saves a state: a short stall on the training thread, and the rest on a background one. One save is in flight."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import Any

import torch

from restpoint._collector import collector_paused
from restpoint._device import Device, devices_of
from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._format.manifest import DATA_PARALLEL, EntryRecord, Summary
from restpoint._format.run_config import RunConfig
from restpoint._log import listed, log, size_text
from restpoint._save.copier import Copier, CopyHistory
from restpoint._save.names import place_processors, values_key
from restpoint._save.overlap import OverlapGuard
from restpoint._save.plan import PlannedTensor, SavePlan
from restpoint._save.replicas import compare_replicas, find_rank_local, gather_whole_files, refuse_pipeline_stages
from restpoint._save.snapshot import Snapshot
from restpoint._save.staging import StagingBuffer
from restpoint._save.writer import Save, SaveResult, SaveTarget
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._state.memo import form_of
from restpoint._threads import Background, cores_per_rank
from restpoint._torch.shards import GlobalTensor, LiveTensor
from restpoint._torch.tensors import PLAIN_TYPES


class _Captured:
    """A state at the moment of a save, with the plan for it."""

    def __init__(self, states: list[EntryState], rank_local: dict[str, set[str]], plan: SavePlan) -> None:
        self.states, self.rank_local, self.plan = states, rank_local, plan
        self._tensors: dict[str, Any] = {state.name: state.tensors for state in states}

    def live(self, items: Iterable[PlannedTensor]) -> list[Any]:
        """Return the tensor that each item is a part of."""
        return [self._tensors[item.entry][item.name] for item in items]

    def sources(self, items: Sequence[PlannedTensor]) -> list[torch.Tensor]:
        """Return the local tensor that holds each item's values."""
        pairs = zip(items, self.live(items), strict=True)
        return [tensor if item.part is None else tensor.values[item.part] for item, tensor in pairs]


class Saver:
    """Copies a state into the staging buffer, and has a background thread write and commit it."""

    def __init__(self, group: ProcessGroup, *, memory: int | None = None, checked: set[Device] | None = None) -> None:
        """With `ProcessGroup()` it saves alone, even among ranks.

        `memory` is the staging buffer's budget. `checked` has the devices whose first save need not be compared with
        a plain copy, and gains those that pass.
        """
        self.background = Background()
        self.guard = OverlapGuard()
        self._group = group
        self.channel = group.channel()
        """The channel for exchanges on the training thread."""
        self._staging = StagingBuffer(memory, group.local_size)
        self._cores = cores_per_rank(group.local_size)
        self._copies = CopyHistory(checked)
        self._pin_for: Device | None = None
        self._cached: tuple[object, SavePlan] | None = None
        self._snapshot: Snapshot | None = None
        self._pending: Future[SaveResult] | None = None
        self._said_streaming = False
        self._drifted: set[str] = set()

    def validate(self, app_state: AppState) -> None:
        """Do every part of a save that needs no storage, so that a state that cannot be saved fails now."""
        self._capture(app_state, preview=True)

    def prewarm(self, app_state: AppState) -> None:
        """Validate the state, and start to fault in staging memory for it, so that the first stall is short."""
        captured = self._capture(app_state, preview=True)
        if self._group.size > 1:
            refuse_pipeline_stages(captured.states)
        plan, sources = captured.plan, captured.sources(captured.plan.items)
        expected = sum(optimizer.expected_bytes() for optimizer in app_state.optimizers()) // self._group.size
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
        captured = self._capture(app_state)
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
        summary.ranks = self._group.size
        save = Save(self._group, self._group.channel(), destination, summary, plan, snapshot, started)
        save.config = config
        self._describe(save, captured, app_state)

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
        captured = self._capture(app_state, preview=True)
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

    @collector_paused()
    def _capture(self, app_state: AppState, *, preview: bool = False) -> _Captured:
        """Capture the state and plan its save, together with the other ranks."""
        group, channel = self._group, self.channel
        with channel.propagate_errors():
            states = app_state.capture(preview=preview)
            place_processors(states)
            gather_whole_files(states)
            rank_local = find_rank_local(states, app_state, channel) if group.size > 1 else {}
            shape = ([_shape_of(state) for state in states], rank_local)
            if channel.gather_broadcast(self._cached is None or self._cached[0] != shape, any):
                self._cached = shape, SavePlan(states, rank_local, group, channel)
            assert self._cached is not None
            captured = _Captured(states, rank_local, self._cached[1])
            if (compared := captured.plan.compared) is not None:
                shards = {key: captured.sources(items) for key, items in compared.items()}
                self._warn_of_drift(compare_replicas(shards, channel))
        return captured

    def _warn_of_drift(self, entries: list[str]) -> None:
        if (new := sorted(set(entries) - self._drifted)) and self._group.is_rank0:
            log.warning(
                "Sharded tensors of %s are declared to be replicas on several ranks, but their values differ. Only one "
                "rank's copy is saved, so a resume will not be bit for bit. Seed all ranks alike when you build the "
                "model, and look for a forward pass or a hook that changes its parameters.",
                listed(new),
            )
        self._drifted.update(entries)

    def _deferred(self, app_state: AppState, owners: Iterable[object]) -> list[int]:
        """Return the indexes of the tensors that can be copied while training goes on, until the next step."""
        optimizers = (entry.optimizer for entry in app_state.optimizers())
        optimizer_owned = self.guard.optimizer_owned(optimizers) - app_state.mutated_in_forward()
        optimizer_owned.discard(id(None))  # A field of an optimizer's state may be None, and so may an owner.
        return list(compress(count(), map(optimizer_owned.__contains__, map(id, owners))))

    def _describe(self, save: Save, captured: _Captured, app_state: AppState) -> None:
        """Give the save this rank's entry records and small files."""
        states, rank_local = captured.states, captured.rank_local
        rank = None if self._group.is_rank0 else self._group.rank
        trees: dict[str, dict[str, Any]] = defaultdict(dict)
        for state in states:
            if rank is None:
                save.late_files |= state.files
            elif state.name not in rank_local:
                continue
            record = EntryRecord(state.name, state.role, save.plan.records[state.name], rank=rank)
            if state.tree is not None:
                record.values = values_key(state, rank)
                trees[record.values][state.name] = state.tree
            if rank is None:
                record.layout, record.folder, record.details = state.layout, state.folder, state.details
            else:
                record.tensors = [tensor for tensor in record.tensors if tensor.name in rank_local[state.name]]
                if state.role == "weights" and state.name in app_state.synchronized():
                    record.details = {DATA_PARALLEL: True}
            save.entries.append(record)
        save.trees = trees
        if rank is None:
            save.late_files |= save.plan.indexes


def _owners(live: Iterable[LiveTensor]) -> list[object]:
    """Return what an optimizer would hold for each tensor."""
    return [tensor.owner if isinstance(tensor, GlobalTensor) else tensor for tensor in live]


def _shape_of(state: EntryState) -> object:
    """Return everything about an entry that a save plan depends on."""
    files = [(file.key, dict(file.tensors), dict(file.metadata), file.whole) for file in state.weight_files]
    return (
        state.name,
        state.role,
        state.folder,
        form_of(state.tensors),
        files,
        list(state.files),
        state.aliases,
        state.buffers,
    )
