"""Saves a state: a short stall on the training thread, and the rest on a background one. One save is in flight."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import torch

from restpoint._collector import collector_paused
from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._format.manifest import EntryRecord, Summary
from restpoint._log import log, size_text
from restpoint._save.names import place_processors, values_key
from restpoint._save.overlap import OverlapGuard
from restpoint._save.plan import SavePlan
from restpoint._save.replicas import find_own, gather_whole_files
from restpoint._save.snapshot import Snapshot
from restpoint._save.staging import StagingBuffer
from restpoint._save.write_items import WriteItem
from restpoint._save.writer import Save, SaveResult, SaveTarget
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._threads import Background
from restpoint._torch.tensors import local


class Saver:
    def __init__(self, group: ProcessGroup, *, memory: int | None = None) -> None:
        """`Team()` saves alone, even under torch.distributed."""
        self.background = Background()
        self.guard = OverlapGuard()
        self._group = group
        self.channel = group.channel()
        """For the training thread."""
        self._staging = StagingBuffer(memory, group.local_size)
        self._cached: tuple[object, SavePlan] | None = None
        self._snapshot: Snapshot | None = None
        self._pending: Future[SaveResult] | None = None
        self._said_streaming = False

    def rehearse(self, app_state: AppState, *, warm: bool = False) -> None:
        (self.prewarm if warm else self.validate)(app_state)

    def validate(self, app_state: AppState) -> None:
        """Do every part of a save that needs no storage, so that a state that cannot be saved fails now."""
        self._arrange(app_state)

    def prewarm(self, app_state: AppState) -> None:
        """Validate the state, and start to fault in staging memory for it, so that the first stall is short."""
        _, _, plan, sources = self._arrange(app_state)
        expected = sum(optimizer.expected_bytes() for optimizer in app_state.optimizers()) // self._group.size
        device = next((source.device for source in sources if source.is_cuda), None)
        self._staging.warm(len(plan.blocks) * BLOCK + expected, pin=device)

    def save(
        self,
        app_state: AppState,
        destination: SaveTarget,
        summary: Summary,
        then: Callable[[SaveResult], None] | None = None,
        *,
        overlap: bool = False,
    ) -> None:
        """Returns once training may go on. `then` runs on the background thread, after the commit."""
        self.wait()
        started = time.perf_counter()
        captures, own, plan, live = self._arrange(app_state)
        # Detached, a source that is copied later keeps its memory even if the parameter is given other data.
        sources = [local(tensor).detach() if overlap else local(tensor) for tensor in live]
        snapshot = self._snapshot = Snapshot(self._staging, plan, sources)
        later = self._deferred(app_state, live) if overlap and not snapshot.streams else []
        if snapshot.streams and not self._said_streaming:
            self._said_streaming = True
            log.warning(
                "The state (%s) is larger than the memory that a snapshot may use, so a save streams through that "
                "and blocks until most of it is written. Run's snapshot_memory sets the budget.",
                size_text(len(plan.blocks) * BLOCK),
            )
        summary.ranks = self._group.size
        save = Save(self._group, self._group.channel(), destination, summary, plan, snapshot, started)
        self._describe(save, captures, own)

        def finish() -> SaveResult:
            outcome = save.write()
            if then is not None:
                then(outcome)
            return outcome

        if later:
            snapshot.copy(sorted(set(range(len(live))) - set(later)), last=False)
            self.guard.watch([live[index] for index in later], lambda number: plan.items[later[number]].label)
            save.copy_later(later, self.guard)
            save.stall = time.perf_counter() - started
            self._pending = self.background.submit(finish)
            return
        self._pending = self.background.submit(finish)
        try:
            snapshot.copy(range(len(live)), last=True)
        except CheckpointError:
            self.wait()  # The writer gave up while the state was streaming; its error has the whole story.
            raise
        save.stall = time.perf_counter() - started

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Until the save in flight is durable. Raises its error, once."""
        if self._pending is not None:
            self._pending.exception()  # An interrupt here leaves it pending.
            pending, self._pending, self._snapshot = self._pending, None, None
            pending.result()

    def abandon(self) -> None:
        """Stop the save in flight at its next block."""
        if self._snapshot is not None:
            self._snapshot.abandon(CheckpointError("The save was interrupted."))

    def close(self, timeout: float | None = None) -> None:
        self.guard.close()
        self.background.submit(self._staging.close)
        self.background.close(timeout)

    @collector_paused()
    def _arrange(
        self, app_state: AppState
    ) -> tuple[list[EntryState], dict[str, set[str]], SavePlan, list[torch.Tensor]]:
        group, channel = self._group, self.channel
        with channel.propagate_errors():
            captures = app_state.capture()
            place_processors(captures)
            gather_whole_files(captures)
            own = find_own(captures, app_state.synchronized(), channel) if group.size > 1 else {}
            shape = ([_shape_of(capture) for capture in captures], own)
            if channel.gather_broadcast(self._cached is None or self._cached[0] != shape, any):
                self._cached = shape, SavePlan(captures, own, group.rank, group.size, self._choose)
        assert self._cached is not None
        plan = self._cached[1]
        tensors = {capture.name: capture.tensors for capture in captures}
        return captures, own, plan, [tensors[item.entry][item.name] for item in plan.items]

    def _choose(self, offers: list[WriteItem]) -> list[WriteItem]:
        if self._group.size == 1:
            return offers
        from restpoint._save.balance import assign

        return self.channel.scatter(offers, assign)

    def _deferred(self, app_state: AppState, live: Sequence[torch.Tensor]) -> list[int]:
        optimizer_owned = (
            self.guard.optimizer_owned(entry.optimizer for entry in app_state.optimizers())
            - app_state.mutated_in_forward()
        )
        # Only CUDA has streams that let a copy run beside the next pass.
        return [index for index, t in enumerate(live) if id(t) in optimizer_owned and (t.is_cpu or t.is_cuda)]

    def _describe(self, save: Save, captures: Sequence[EntryState], own: dict[str, set[str]]) -> None:
        """The entries and small files that are this rank's to give."""
        rank = None if self._group.is_rank0 else self._group.rank
        trees: dict[str, dict[str, Any]] = defaultdict(dict)
        for capture in captures:
            if rank is None:
                save.late_files |= capture.files
            elif capture.name not in own:
                continue
            record = EntryRecord(capture.name, capture.role, save.plan.records[capture.name], rank=rank)
            if capture.tree is not None:
                record.values = values_key(capture, rank)
                trees[record.values][capture.name] = capture.tree
            if rank is None:
                record.layout, record.folder, record.details = capture.layout, capture.folder, capture.details
            else:
                record.tensors = [tensor for tensor in record.tensors if tensor.name in own[capture.name]]
            save.entries.append(record)
        save.tree_files = {key: msgspec.json.encode(content) for key, content in trees.items()}
        if rank is None:
            save.late_files |= save.plan.indexes


def _shape_of(capture: EntryState) -> object:
    """All that an Arrangement depends on."""
    tensors = [(name, t.dtype, t.shape, t.is_cpu, getattr(t, "_spec", None)) for name, t in capture.tensors.items()]
    files = [(file.key, dict(file.tensors), dict(file.metadata), file.whole) for file in capture.weight_files]
    return (
        capture.name,
        capture.role,
        capture.folder,
        tensors,
        files,
        list(capture.files),
        capture.ties,
        capture.buffers,
    )
