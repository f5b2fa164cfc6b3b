"""The CheckpointIO plugin, and loading a model without a Trainer."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.callbacks import ModelCheckpoint

from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError, NotFoundError
from restpoint._foreign.locate import open_reader
from restpoint._format.manifest import Summary
from restpoint._log import listed, log
from restpoint._native.reader import NativeReader, metrics_as_text
from restpoint._save.saver import Saver
from restpoint._save.writer import SaveResult
from restpoint._state.app_state import AppState
from restpoint._stores import Store, store_at
from restpoint.integrations.lightning._aliases import AliasDirectory, read_name
from restpoint.integrations.lightning._entries import as_state, read_checkpoint

_Module = TypeVar("_Module")
_Path = str | os.PathLike[str]
_STEP_KEYS = ("global_step", "step", "iteration")
_MOST_SHELVES = 8
_HANDOVER = ".temp.ckpt"
"""ddp_spawn passes the trained weights to its parent in this file. It is no checkpoint to keep."""


@dataclass
class _Saving:
    path: str
    step: int
    shelf: AliasDirectory
    folder: str | None = None
    """Set once it is durable, and has its name."""


class CheckpointIO(plugins.CheckpointIO):  # type: ignore[misc]
    """Saves Lightning's checkpoints as restpoint's. With `ExactResume`, ModelCheckpoint's go on in the background."""

    __module__ = "restpoint.integrations.lightning"

    def __init__(self) -> None:
        self._trainer: Any = None
        self._saver: Saver | None = None
        self._shelves: dict[str, AliasDirectory] = {}
        self._latest: _Saving | None = None
        self._chores: list[Future[None]] = []
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("restpoint's CheckpointIO takes no storage_options.")
        path = os.fspath(path)
        if os.path.basename(path) == _HANDOVER:
            plugins.TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        owner = self._owner_of(path)
        try:
            if owner is not None and self._was_just_saved(owner, path, checkpoint["global_step"]):
                self._name_again(path, owner.state_key)
            else:
                self._save(checkpoint, path)
        finally:
            if owner is None:  # Whoever asked may use the file next, or end the process.
                self._settle()

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._wait()
        checkpoint = _load(os.fspath(path), weights_only)
        return checkpoint if map_location is None else move_data_to_device(checkpoint, torch.device(map_location))

    def remove_checkpoint(self, path: _Path) -> None:
        """It goes once the save before this call is durable, and stays if that fails."""
        store, key = store_at(path).split()
        if key == _HANDOVER:
            store.delete(key)
            return
        shelf = self._shelf(store, self._latest.step if self._latest else 0)
        self._once_durable(lambda: shelf.unname(key))
        if self._trainer is None:
            self._settle()

    def teardown(self) -> None:
        for callback in self._checkpointers():
            vars(callback).pop("file_exists", None)
        self._trainer = None
        self._settle()

    def _serve(self, trainer: Any) -> None:
        """From now until teardown, this trainer's ModelCheckpoints do not wait for their saves."""
        self._trainer = trainer
        for callback in self._checkpointers():
            callback.file_exists = partial(self._exists, callback.file_exists)
            # Every name is a link already, and ModelCheckpoint would move its own before the target is there.
            if callback.save_last == "link":
                callback.save_last = True
        if any(getattr(logger, "_log_model", False) for logger in trainer.loggers):
            log.warning("A logger has log_model set. It sees only the .ckpt files, and those do not hold the weights.")

    def _checkpointers(self) -> list[Any]:
        callbacks = self._trainer.checkpoint_callbacks if self._trainer else ()
        return [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]

    def _owner_of(self, path: str) -> Any:
        return next((c for c in self._checkpointers() if path == c.last_model_path or _ranks(c, path)), None)

    def _exists(self, exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        """A name that is still on its way counts as taken."""
        if self._latest is not None and self._latest.path == path:
            self._wait()
        return exists(path, trainer)

    def _was_just_saved(self, owner: Any, path: str, step: int) -> bool:
        """ModelCheckpoint saves its best and then, with nothing in between, its last."""
        latest = self._latest
        if latest is None or path != owner.last_model_path or latest.step != step:
            return False
        beside = store_at(path).split()[0].location == latest.shelf.store.location
        return beside and _ranks(owner, latest.path) and latest.shelf in self._shelves.values()

    def _save(self, checkpoint: dict[str, Any], path: str) -> None:
        self._wait()
        store, key = store_at(path).split()
        if key in store.list().folders:
            raise CheckpointError(f"{path} is a folder, and stays as it is. Give the checkpoint a file's name.")
        step = next((checkpoint[name] for name in _STEP_KEYS if type(checkpoint.get(name)) is int), 0)
        buffers = dict(self._trainer.lightning_module.named_buffers()) if self._trainer else {}
        state, left_out = as_state(checkpoint, buffers)
        if unsaid := [name for name in left_out if name not in self._said]:
            self._said.update(unsaid)
            log.warning(
                "The hyperparameters %s are not plain data, and are not saved. Give them to load_from_checkpoint.",
                listed(unsaid),
            )
        saving = self._latest = _Saving(path, max(step, 0), self._shelf(store, step))

        def committed(outcome: SaveResult) -> None:
            saving.shelf.directory.add(outcome.name)
            if outcome.not_finite:
                log.warning("%s has NaN or Inf in %s.", store.locate(outcome.name), listed(outcome.not_finite))
            saving.shelf.name(key, outcome.name)
            saving.folder = outcome.name

        summary = Summary(kind="checkpoint", step=saving.step, metrics=metrics_as_text(self._scores()))
        with closing(AppState(state, rng=False)) as app_state:
            self._open_saver().save(app_state, saving.shelf.directory, summary, committed)

    def _scores(self) -> dict[str, float]:
        logged = self._trainer.callback_metrics if self._trainer else {}
        return {c.monitor: float(logged[c.monitor]) for c in self._checkpointers() if c.monitor in logged}

    def _name_again(self, path: str, last_of: str) -> None:
        latest, key = self._latest, store_at(path).split()[1]
        assert latest is not None
        self._once_durable(lambda: latest.shelf.name(key, latest.folder or "", last_of))

    def _once_durable(self, chore: Callable[[], None]) -> None:
        latest, earlier = self._latest, list(self._chores)

        def guarded() -> None:
            if (latest is None or latest.folder is not None) and not any(map(Future.exception, earlier)):
                chore()

        self._chores.append(self._open_saver().background.submit(guarded))

    def _open_saver(self) -> Saver:
        self._saver = self._saver or Saver(ProcessGroup())
        return self._saver

    def _shelf(self, store: Store, step: int) -> AliasDirectory:
        if store.location not in self._shelves:
            if len(self._shelves) >= _MOST_SHELVES:  # A slash in a metric's name makes a folder for each save.
                self._wait()
                self._shelves.pop(next(iter(self._shelves))).directory.close()
            resumed = self._trainer.ckpt_path if self._trainer else None
            self._shelves[store.location] = AliasDirectory(store, step, resumed and os.path.basename(resumed))
        return self._shelves[store.location]

    def _wait(self) -> None:
        if self._saver is not None:
            self._saver.wait()
        while self._chores:
            self._chores.pop(0).result()

    def _settle(self) -> None:
        """Wait; and outside a fit, give up the memory and the claims."""
        try:
            self._wait()
        finally:
            if self._trainer is None:
                if self._saver is not None:
                    self._saver.close()
                self._saver, self._chores = None, []
                while self._shelves:
                    self._shelves.popitem()[1].directory.close()


def load_from_checkpoint(
    cls: type[_Module], path: _Path, /, *, map_location: Any = "cpu", strict: bool | None = None, **settings: Any
) -> _Module:
    """What `cls.load_from_checkpoint` does, which bypasses plugins. `settings` override saved hyperparameters."""
    from lightning.pytorch.core.saving import _load_state

    checkpoint = _load(os.fspath(path), weights_only=True)
    module: Any = _load_state(cls, checkpoint, strict=strict, **settings)
    if isinstance(module, torch.nn.Module):
        module.to(map_location)
    return cast(_Module, module)


def _ranks(callback: Any, path: str) -> bool:
    return bool(path == callback.best_model_path or path in callback.best_k_models)


def _load(path: str, weights_only: bool | None) -> dict[str, Any]:
    """From a name, a checkpoint's folder, a folder of them, or a file that Lightning wrote itself."""
    store, key = store_at(path).split()
    if store.size(key) is None:
        reader, name = open_reader(path), None
    elif (name := read_name(store, key)) is None:
        stock: dict[str, Any] = plugins.TorchCheckpointIO().load_checkpoint(
            path, weights_only=weights_only is not False
        )
        return stock
    elif store.child(name.restpoint).list().files:
        reader = NativeReader(store.child(name.restpoint))
    else:
        raise NotFoundError(f"{path} only names its checkpoint, the folder {name.restpoint}, which is not beside it.")
    if not isinstance(reader, NativeReader):
        raise NotFoundError(f"{path} is a folder that restpoint did not write. Name a .ckpt file.")
    checkpoint = read_checkpoint(reader)
    if name is not None and name.last_of in checkpoint.get("callbacks", {}):
        checkpoint["callbacks"][name.last_of]["last_model_path"] = path
    return checkpoint
