"""Copies one save's tensors into its snapshot: from host memory on several threads, and from devices on a stream.

Only the thread that copies calls a device. It passes a piece on once that has arrived, so the writer needs no events.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack

import torch

from restpoint._device import CopyStream, Device, devices_of
from restpoint._format.blobs import BLOCK, aligned_buffer, checksum
from restpoint._log import listed, log
from restpoint._save.pieces import Piece, PieceLayout
from restpoint._save.plan import Segment
from restpoint._save.snapshot import Snapshot
from restpoint._save.staging import EXTENT_BLOCKS
from restpoint._threads import for_each, on_thread
from restpoint._torch.tensors import flat_bytes

_MOST_COPY_THREADS = 8
_HOST_PIECE_BLOCKS = 2  # Small, so that the threads end together.
_SPARE_CORES = 2  # One to hash, and one to write.


class CopyHistory:
    """What one save's copy leaves for the next."""

    def __init__(self, checked: set[Device] | None = None) -> None:
        self.checked = set() if checked is None else checked
        """The devices whose fast path has given the same bytes as a plain copy."""
        self._layout: PieceLayout | None = None

    def layout(self, snapshot: Snapshot, *, from_devices: bool) -> PieceLayout:
        """Return the pieces of a snapshot, which are worked out anew only if its plan or its slots have changed."""
        most = EXTENT_BLOCKS if from_devices else _HOST_PIECE_BLOCKS
        key = snapshot.plan, snapshot.slots, min(most, max(1, snapshot.slots // 4)) if snapshot.streams else most
        if self._layout is None or self._layout.key != key:
            self._layout = PieceLayout(*key)
        return self._layout


class Copier:
    """Fills one snapshot. Make it on the training thread, at the moment of the save."""

    def __init__(self, snapshot: Snapshot, sources: list[torch.Tensor], history: CopyHistory) -> None:
        self._snapshot, self._staging = snapshot, snapshot.staging
        self._sources = sources
        self._devices = devices_of(sources)
        self._history = history
        used = [device for device in dict.fromkeys(self._devices) if device is not None]
        self._from_devices = bool(used)
        self._layout = history.layout(snapshot, from_devices=self._from_devices)
        self._threads = min(torch.get_num_threads(), _MOST_COPY_THREADS)
        snapshot.copy_needs_the_cores = not used and snapshot.cores < self._threads + _SPARE_CORES
        self._fast = [device for device in used if device.has_fast_path]
        self._checks = not history.checked.issuperset(self._fast)
        self._streams: dict[Device | None, CopyStream] = {}
        if self._fast:
            self._staging.pin(self._fast[0], snapshot.slots)
            if not self._checks:
                self._follow_training()

    def that_can_wait(self, items: list[int]) -> list[int]:
        """Return those of the items that another thread can copy while training goes on."""
        if self._checks or self._snapshot.streams:
            return []
        if not self._from_devices:
            return items
        able = {None, *(device for device, stream in self._streams.items() if stream.works_in_background)}
        return [item for item in items if self._devices[item] in able]

    def copy(self, items: Sequence[int] | None = None, *, last: bool = True) -> None:
        """Copy these sources by index, or else all. With `last`, they complete the blocks, which are then passed on."""
        snapshot = self._snapshot

        def arrived(piece: Piece) -> None:
            if last:
                snapshot.land(piece.blocks)

        with snapshot.abandoned_on_error():
            snapshot.raise_if_abandoned()
            pieces = self._layout.pieces if items is None else self._layout.of(items, every_piece=last)
            if self._from_devices:
                self._copy_from_both(pieces, arrived)
            else:
                self._copy_from_host(pieces, arrived)
        if last:
            self._sources = []
            snapshot.end_copy()

    def _copy_from_both(self, pieces: list[Piece], arrived: Callable[[Piece], None]) -> None:
        on_host: list[Piece] = []
        on_devices: list[Piece] = []
        for piece in pieces:
            (on_devices if any(self._devices[segment.item] for segment in piece.segments) else on_host).append(piece)
        helper = on_thread(lambda: self._copy_from_host(on_host, arrived))
        try:
            with self._snapshot.abandoned_on_error():
                (self._copy_and_check if self._checks else self._copy_from_devices)(on_devices, arrived)
        finally:
            wait([helper])
        helper.result()

    def _copy_from_host(self, pieces: list[Piece], arrived: Callable[[Piece], None]) -> None:
        def copy_piece(piece: Piece) -> None:
            with self._snapshot.abandoned_on_error():
                self._snapshot.await_room(piece.blocks)
                self._start(piece)
                arrived(piece)

        size = sum(segment.size for piece in pieces for segment in piece.segments)
        for_each(copy_piece, pieces, threads=min(self._threads, 1 + size // BLOCK))

    def _copy_from_devices(self, pieces: list[Piece], arrived: Callable[[Piece], None]) -> None:
        """Keep two pieces in flight: the link then never idles, and a copy of the training's waits behind few."""
        in_flight: list[tuple[Piece, list[Callable[[], None]]]] = []

        def await_oldest() -> None:
            piece, marks = in_flight.pop(0)
            for wait_for_copies in marks:
                wait_for_copies()
            arrived(piece)

        used = {self._devices[segment.item] for piece in pieces for segment in piece.segments}
        with ExitStack() as scope:
            for device, stream in self._streams.items():
                if device in used:
                    scope.enter_context(stream.active())
            for piece in pieces:
                while in_flight and (len(in_flight) > 1 or not self._snapshot.has_room(piece.blocks)):
                    await_oldest()
                self._snapshot.await_room(piece.blocks)
                in_flight.append((piece, [stream.mark() for stream in self._start(piece)]))
            while in_flight:
                await_oldest()

    def _start(self, piece: Piece) -> set[CopyStream]:
        """Copy a piece's segments, or begin to, and return the streams on which copies are still under way."""
        base = self._staging.address(piece.slots.start)
        started = set()
        for segment in piece.segments:
            source, device = self._sources[segment.item], self._devices[segment.item]
            if device is None and _is_plain(source):
                # memmove frees the GIL, and has no set-up cost.
                ctypes.memmove(base + segment.offset, source.data_ptr() + segment.start, segment.size)
                continue
            copy: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.copy_
            if (stream := self._streams.get(device)) is not None and self._staging.is_pinned(piece.slots):
                copy = stream.enqueue
                started.add(stream)
            elif device is not None:
                copy = device.copy_to_host
            for target, part in _paired(self._staged(piece, segment), source, segment.start):
                copy(target, part)
        return started

    def _staged(self, piece: Piece, segment: Segment) -> memoryview:
        return self._staging.view(piece.slots.start, segment.offset + segment.size)[segment.offset :]

    def _follow_training(self) -> None:
        self._streams = {device: device.copy_stream() for device in self._fast}
        for stream in self._streams.values():
            stream.follow_training()

    def _copy_and_check(self, pieces: list[Piece], arrived: Callable[[Piece], None]) -> None:
        """Copy by the fast path, and pass nothing on until a plain copy has given the same bytes."""
        scratch = aligned_buffer(EXTENT_BLOCKS * BLOCK)
        for window in _windows(pieces, self._snapshot.slots):
            if self._fast and (problem := self._try_fast_path(window, scratch)):
                self._give_up_fast_path(problem)
            if not self._fast:
                self._copy_from_devices(window, lambda piece: None)
            for piece in window:
                arrived(piece)
        self._history.checked.update(self._fast)

    def _try_fast_path(self, pieces: list[Piece], scratch: memoryview) -> str | None:
        """Copy the pieces, and say what went wrong, if anything."""
        seen: list[tuple[Segment, Device, str]] = []

        # The bytes are hashed when the writer would get them. A plain copy waits for the device, so if it came any
        # sooner, it would hide a copy that starts too early or ends too late.
        def hash_on_arrival(piece: Piece) -> None:
            for segment in piece.segments:
                if (device := self._devices[segment.item]) is not None and device in self._streams:
                    seen.append((segment, device, checksum(self._staged(piece, segment))))

        try:
            if not self._streams:
                self._follow_training()
            self._copy_from_devices(pieces, hash_on_arrival)
        except Exception as error:
            self._snapshot.raise_if_abandoned()
            cause = str(error).partition("\n")[0].rstrip(".")
            return f"failed ({type(error).__name__}: {cause})"
        differing: dict[str, None] = {}
        for segment, device, staged in seen:
            plain = scratch[: segment.size]
            for target, part in _paired(plain, self._sources[segment.item], segment.start):
                device.copy_to_host(target, part)
            if checksum(plain) != staged:
                differing[self._snapshot.plan.items[segment.item].label] = None
        return f"gave other bytes than a plain copy for {listed(list(differing), 3)}" if differing else None

    def _give_up_fast_path(self, problem: str) -> None:
        devices, self._fast, self._streams = self._fast, [], {}
        for device in devices:
            device.give_up_fast_path()
        for device in devices:  # A copy that is still on its way must not land on top of the plain one.
            device.synchronize()
        self._staging.unpin()
        log.warning(
            "The fast copy from %s %s. None of it was written. This save and all later ones in this process use a "
            "plain, synchronous copy, which stalls for longer and is never overlapped. Please report this, with the "
            "output of `restpoint doctor`.",
            listed([str(device) for device in devices]),
            problem,
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's memory holds its bytes just as a file does."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _paired(memory: memoryview, source: torch.Tensor, start: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pair parts of the memory with a tensor's bytes from `start`. A tensor with gaps is packed a block at a time."""
    target, stop = torch.frombuffer(memory, dtype=torch.uint8), start + len(memory)
    step = len(memory) if _is_plain(source) else BLOCK
    for first in range(start, stop, step):
        for part in flat_bytes(source, first, min(stop, first + step)):
            yield target[: len(part)], part
            target = target[len(part) :]


def _windows(pieces: list[Piece], slots: int) -> Iterator[list[Piece]]:
    """Group the pieces into runs that the staging buffer can hold at once."""
    window: list[Piece] = []
    for piece in pieces:
        if window and piece.blocks.stop - window[0].blocks.start > slots:
            yield window
            window = []
        window.append(piece)
    if window:
        yield window
