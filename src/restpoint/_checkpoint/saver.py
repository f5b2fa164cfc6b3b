"""Saves a state: a short stall on the training thread, and the rest on a background one. One save is in flight."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import torch

from restpoint._checkpoint.arena import Arena
from restpoint._checkpoint.arrangement import Arrangement
from restpoint._checkpoint.background import Background
from restpoint._checkpoint.guard import Guard
from restpoint._checkpoint.names import place_companions, values_key
from restpoint._checkpoint.replicas import find_own, gather_whole_files
from restpoint._checkpoint.snapshot import Snapshot
from restpoint._checkpoint.writing import Destination, Outcome, Save
from restpoint._collector import collector_paused
from restpoint._errors import CheckpointError
from restpoint._format.blobs import BLOCK
from restpoint._format.manifest import EntryRecord, Summary
from restpoint._log import log, size_text
from restpoint._ranks.offers import Offer
from restpoint._ranks.team import Team
from restpoint._state.binding import Binding
from restpoint._state.entry import Capture
from restpoint._state.tensors import local


class Saver:
    def __init__(self, team: Team, *, memory: int | None = None) -> None:
        """`Team()` saves alone, even under torch.distributed."""
        self.background = Background()
        self.guard = Guard()
        self._team = team
        self.channel = team.channel()
        """For the training thread."""
        self._arena = Arena(memory, team.local_size)
        self._cached: tuple[object, Arrangement] | None = None
        self._snapshot: Snapshot | None = None
        self._pending: Future[Outcome] | None = None
        self._said_streaming = False

    def rehearse(self, binding: Binding, *, warm: bool = False) -> None:
        """Do all of a save that needs no storage, so that what cannot be saved fails now. `warm` readies memory."""
        _, _, arrangement, sources = self._arrange(binding)
        if not warm:
            return
        expected = sum(optimizer.expected_bytes() for optimizer in binding.optimizers()) // self._team.size
        device = next((source.device for source in sources if source.is_cuda), None)
        self._arena.warm(len(arrangement.blocks) * BLOCK + expected, pin=device)

    def save(
        self,
        binding: Binding,
        destination: Destination,
        summary: Summary,
        then: Callable[[Outcome], None] | None = None,
        *,
        overlap: bool = False,
    ) -> None:
        """Returns once training may go on. `then` runs on the background thread, after the commit."""
        self.wait()
        started = time.perf_counter()
        captures, own, arrangement, live = self._arrange(binding)
        # Detached, a source that is copied later keeps its memory even if the parameter is given other data.
        sources = [local(tensor).detach() if overlap else local(tensor) for tensor in live]
        snapshot = self._snapshot = Snapshot(self._arena, arrangement, sources)
        later = self._deferred(binding, live) if overlap and not snapshot.streams else []
        if snapshot.streams and not self._said_streaming:
            self._said_streaming = True
            log.warning(
                "The state (%s) is larger than the memory that a snapshot may use, so a save streams through that "
                "and blocks until most of it is written. Run's snapshot_memory sets the budget.",
                size_text(len(arrangement.blocks) * BLOCK),
            )
        summary.ranks = self._team.size
        save = Save(self._team, self._team.channel(), destination, summary, arrangement, snapshot, started)
        self._describe(save, captures, own)

        def finish() -> Outcome:
            outcome = save.write()
            if then is not None:
                then(outcome)
            return outcome

        if later:
            snapshot.copy(sorted(set(range(len(live))) - set(later)), last=False)
            self.guard.watch([live[index] for index in later], lambda number: arrangement.items[later[number]].label)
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
        self.background.submit(self._arena.close)
        self.background.close(timeout)

    @collector_paused()
    def _arrange(self, binding: Binding) -> tuple[list[Capture], dict[str, set[str]], Arrangement, list[torch.Tensor]]:
        team, channel = self._team, self.channel
        with channel.together():
            captures = binding.capture()
            place_companions(captures)
            gather_whole_files(captures)
            own = find_own(captures, binding.synchronized(), channel) if team.size > 1 else {}
            shape = ([_shape_of(capture) for capture in captures], own)
            if channel.agree(self._cached is None or self._cached[0] != shape, any):
                self._cached = shape, Arrangement(captures, own, team.rank, team.size, self._choose)
        assert self._cached is not None
        arrangement = self._cached[1]
        tensors = {capture.name: capture.tensors for capture in captures}
        return captures, own, arrangement, [tensors[item.entry][item.name] for item in arrangement.items]

    def _choose(self, offers: list[Offer]) -> list[Offer]:
        if self._team.size == 1:
            return offers
        from restpoint._ranks.planner import assign

        return self.channel.scatter(offers, assign)

    def _deferred(self, binding: Binding, live: Sequence[torch.Tensor]) -> list[int]:
        steady = self.guard.steady(entry.optimizer for entry in binding.optimizers()) - binding.restless()
        # Only CUDA has streams that let a copy run beside the next pass.
        return [index for index, t in enumerate(live) if id(t) in steady and (t.is_cpu or t.is_cuda)]

    def _describe(self, save: Save, captures: Sequence[Capture], own: dict[str, set[str]]) -> None:
        """The entries and small files that are this rank's to give."""
        rank = None if self._team.leads else self._team.rank
        trees: dict[str, dict[str, Any]] = defaultdict(dict)
        for capture in captures:
            if rank is None:
                save.late_files |= capture.files
            elif capture.name not in own:
                continue
            record = EntryRecord(capture.name, capture.role, save.arrangement.records[capture.name], rank=rank)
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
            save.late_files |= save.arrangement.indexes


def _shape_of(capture: Capture) -> object:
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
