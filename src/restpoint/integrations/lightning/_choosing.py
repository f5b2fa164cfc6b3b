"""Chooses the checkpoint that a fit goes on from, where Lightning's own choice is missing or damaged."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from restpoint._errors import DamagedError, NotFoundError
from restpoint._log import log
from restpoint._native.pointer import read_pointer
from restpoint._native.reader import NativeReader
from restpoint._native.scan import scan_run, step_in_name
from restpoint._stores import store_at
from restpoint.integrations.lightning._entries import notes_of
from restpoint.integrations.lightning._loading import Loader, load_checkpoint
from restpoint.integrations.lightning._versions import ModelCheckpoint


def checkpoint_folders(trainer: Any) -> list[str]:
    """List the folders that the trainer's ModelCheckpoints will save to."""
    savers = (callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint))
    return list(dict.fromkeys(os.fspath(one._ModelCheckpoint__resolve_ckpt_dir(trainer)) for one in savers))


class FitStart:
    """Where one fit starts. `requested` is the user's `ckpt_path`, and `chosen` is what Lightning has made of it."""

    def __init__(self, trainer: Any, requested: Any, chosen: Any) -> None:
        savers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
        self.path = None if chosen is None else os.fspath(chosen)
        self.damaged: list[str] = []
        """The locations of the checkpoints that were passed over."""
        self.unnamed: NativeReader | None = None
        """The checkpoint that was loaded, if a kill came before its pointer file was written."""
        # To work out a folder that was not given, a logger must choose its version, so that waits until it is needed.
        given = [os.fspath(saver.dirpath) for saver in savers if saver.dirpath]
        self._folders = checkpoint_folders(trainer) if requested == "last" else given
        last_names = (ModelCheckpoint.CHECKPOINT_NAME_LAST, *(one.CHECKPOINT_NAME_LAST for one in savers))
        self._is_last = self.path is not None and os.path.basename(self.path).startswith(last_names)
        self.falls_back = requested == "last" or self._is_last
        self._has_pointer = self.path is not None
        if self.path is not None:
            self._folders = [os.path.dirname(self.path) or os.curdir, *self._folders * (requested == "last")]
        elif requested == "last":
            self.path = self._newest_folder()
        elif trainer.global_step == 0 and trainer.is_global_zero and (found := next(self._candidates(), None)):
            log.warning(
                "This fit starts from zero, beside %s. To go on from the newest checkpoint, pass ckpt_path='last'.",
                found.location,
            )

    def load(self, weights_only: bool | None, loader: Loader) -> dict[str, Any]:
        """Load the chosen checkpoint, or else the newest intact one before it. Every rank finds the same damage."""
        assert self.path is not None
        causes: list[str] = []
        for location, load in self._attempts(weights_only, loader):
            if causes:
                log.warning(
                    "%s\nIt is kept. Falling back to %s; the steps after that are redone.", causes[-1], location
                )
            try:
                return load()
            except (DamagedError, NotFoundError) as error:
                causes.append(str(error))
                self.damaged.append(location)
        raise _cannot_resume(self._folders[0], causes)

    def _attempts(
        self, weights_only: bool | None, loader: Loader
    ) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
        path, latest_step = self.path or "", None
        if self._has_pointer:
            store, key = store_at(path).split()
            if store.size(key) is None and not store.child(key).list().files:
                raise NotFoundError(f"There is no checkpoint at {path}.")
            target = path
            with suppress(DamagedError, NotFoundError):
                if pointer := read_pointer(store, key):
                    target, latest_step = store.locate(pointer.folder), step_in_name(pointer.folder)
            yield target, lambda: load_checkpoint(path, weights_only, loader)
        for reader in self._candidates():
            # One of a later step is from before a rollback, or from an earlier fit in the same folder.
            if reader.location not in self.damaged and (latest_step is None or (reader.step or 0) <= latest_step):
                yield reader.location, lambda reader=reader: self._read(reader, loader)  # type: ignore[misc]

    def _read(self, reader: NativeReader, loader: Loader) -> dict[str, Any]:
        checkpoint = loader.read(reader)
        if "optimizer_states" not in checkpoint:
            raise NotFoundError(f"{reader.location} keeps only weights.")
        store, name = reader.store.split()[0], notes_of(reader).get("name")
        for state in checkpoint.get("callbacks", {}).values() if self._is_last else ():
            if isinstance(state, dict) and state.get("dirpath") == store.location and "last_model_path" in state:
                state["last_model_path"] = store.locate(os.path.basename(self.path or ""))
        self.unnamed = reader if name and store.size(name) is None and not self._has_pointer else None
        return checkpoint

    def _newest_folder(self) -> str | None:
        if found := next(self._candidates(), None):
            log.info("There is no last.ckpt, so the fit goes on from %s.", found.location)
            return found.location
        for folder in self._folders:
            if unreadable := scan_run(store_at(folder)).unreadable:
                raise _cannot_resume(folder, list(map(str, unreadable.values())))
        return None

    def _candidates(self) -> Iterator[NativeReader]:
        """Yield the checkpoints that hold training state, newest first."""
        runs = [scan_run(store_at(folder)).checkpoints[::-1] for folder in dict.fromkeys(self._folders)]
        found = [reader for run in runs for reader in run]
        if len(runs) > 1:
            found.sort(key=lambda reader: reader.summary.time, reverse=True)
        for reader in found:
            try:
                resumes = notes_of(reader).get("resumes", True)
            except DamagedError:  # Loading it reports that.
                resumes = True
            if resumes and not reader.stripped:
                yield reader


def _cannot_resume(where: str, causes: list[str]) -> DamagedError:
    return DamagedError(
        f"{where} has checkpoints, but the fit can go on from none of them:\n"
        + "".join(f"  {cause}\n" for cause in causes[:20])
        + f"Nothing was deleted. To check them all: restpoint verify {where}\n"
        + "To start from zero, give ModelCheckpoint another dirpath."
    )
