"""The CheckpointIO plugin."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch

from restpoint._dist.join import join_group
from restpoint._format.run_config import record_of
from restpoint._log import listed, log
from restpoint._stores import store_at
from restpoint.integrations._options import CHECKPOINTER_KEYWORDS, RunOptions
from restpoint.integrations.lightning._choosing import FitStart, checkpoint_folders
from restpoint.integrations.lightning._entries import bind_checkpoint, notes_of, read_checkpoint
from restpoint.integrations.lightning._loading import Loader, load_checkpoint
from restpoint.integrations.lightning._saves import PluginSaves
from restpoint.integrations.lightning._sharded import ShardedStrategy, is_sharding
from restpoint.integrations.lightning._versions import (
    PACKAGE,
    ModelCheckpoint,
    checkpoint_connector,
    move_data_to_device,
    plugins,
    rank_zero_only,
)

_Path = str | os.PathLike[str]
_STEP_KEYS = ("global_step", "step", "iteration")
_FETCH_TIMEOUT = 86_400.0
"""Rank 0 saves alone here, so it gives the others no sign of life while it downloads."""
_HANDOVER = ".temp.ckpt"
"""ddp_spawn passes the trained weights to its parent in this file. It is no checkpoint to keep."""
_ELSEWHERE = {
    "apply_edits": "Give it to the callback: ExactResume(apply_edits=True).",
    "grow": "Lightning resumes only tensors of the saved shapes. To begin a new fit from the smaller model's weights, "
    "call restpoint.open(path).restore({'model': module}, grow=[...]) first.",
}


class CheckpointIO(plugins.CheckpointIO):  # type: ignore[misc, name-defined]
    """Saves Lightning's checkpoints in restpoint's format. With `ExactResume`, ModelCheckpoint saves asynchronously.

    `options` are those of `restpoint.Run` that concern a save: `mirror`, `config`, `on_commit` and `snapshot_memory`.
    """

    __module__ = "restpoint.integrations.lightning"

    def __init__(self, **options: Any) -> None:
        accepted = [*(name for name in CHECKPOINTER_KEYWORDS if name != "keep"), "snapshot_memory"]
        for name in _ELSEWHERE.keys() & options.keys():
            raise TypeError(f"CheckpointIO does not take {name!r}. {_ELSEWHERE[name]}")
        self._options = options
        self._trainer: Any = None
        self._start: FitStart | None = None
        self._saves = PluginSaves(RunOptions(options, "CheckpointIO", accepted))
        self._reported: set[str] = set()
        self._sharded: ShardedStrategy | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None) -> None:
        """Save a checkpoint as a folder beside `path`, and make `path` a pointer file that names it."""
        if storage_options is not None:
            raise TypeError("restpoint's CheckpointIO takes no storage_options.")
        path = os.fspath(path)
        if os.path.basename(path) == _HANDOVER:
            plugins.TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        owner = next((c for c in self._callbacks() if path == c.last_model_path or _is_ranked(c, path)), None)
        is_owned = owner is not None
        last_of = owner.state_key if owner and self._was_just_saved(owner, path, checkpoint["global_step"]) else None
        if self._sharded is not None:  # A metric that is not synchronised gives each rank other file names.
            is_owned, last_of = self._sharded.strategy.broadcast((is_owned, last_of))
        try:
            if last_of is not None:
                self._saves.link_latest(path, last_of)
            else:
                self._save(checkpoint, path)
        finally:
            if not is_owned:  # Whoever asked may use the file next, or end the process.
                self._settle()

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a pointer file's checkpoint, a checkpoint folder, or a file that Lightning wrote itself."""
        self._saves.wait()
        start, self._start = self._start, None
        alone = Loader(partial(read_checkpoint, for_fit=start is not None))
        loader = alone if self._sharded is None else self._sharded.loader
        if start is None or start.path != os.fspath(path) or not start.falls_back:
            checkpoint = load_checkpoint(os.fspath(path), weights_only, loader)
        else:
            checkpoint = start.load(weights_only, loader)
            self._saves.kept.update(start.damaged)
            if start.unnamed is not None and rank_zero_only.rank == 0:
                self._saves.name(start.unnamed, notes_of(start.unnamed)["name"])
        return checkpoint if map_location is None else move_data_to_device(checkpoint, torch.device(map_location))

    def remove_checkpoint(self, path: _Path) -> None:
        """Remove a checkpoint once the save before this call is durable. It stays if that save fails."""
        store, key = store_at(path).split()
        if key == _HANDOVER:
            store.delete(key)
            return
        try:
            self._saves.remove(os.fspath(path))
        finally:
            if self._trainer is None:
                self._settle()

    def teardown(self) -> None:
        """Wait for the save in flight, and release the locks and the staging memory."""
        for callback in self._callbacks():
            vars(callback).pop("file_exists", None)
        self._trainer = self._saves.resumed_from = None
        self._settle()

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.checkpoint_callbacks if self._trainer else ()
        return [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]

    def _exists(self, exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        """Tell whether a name is taken, counting one whose save is still in flight."""
        if self._saves.latest is not None and self._saves.latest.path == path:
            self._saves.wait()
        return exists(path, trainer)

    def _was_just_saved(self, owner: Any, path: str, step: int) -> bool:
        """Tell whether ModelCheckpoint is saving as its last the state that it has just saved as its best."""
        latest = self._saves.latest
        if latest is None or path != owner.last_model_path or latest.step != step:
            return False
        return _is_ranked(owner, latest.path) and self._saves.can_link_latest(path)

    def _save(self, checkpoint: dict[str, Any], path: str) -> None:
        trainer = self._trainer
        step = next((checkpoint[name] for name in _STEP_KEYS if type(checkpoint.get(name)) is int), 0)
        buffers = dict(trainer.lightning_module.named_buffers()) if trainer else {}
        notes = {
            "name": os.path.basename(path),
            "resumes": "optimizer_states" in checkpoint,
            "ranked_by": [callback.monitor for callback in self._callbacks() if callback.monitor],
        }
        sharded = self._sharded
        app_state, left_out = (
            sharded.bind(checkpoint, notes) if sharded else bind_checkpoint(checkpoint, buffers, notes)
        )
        if new := [name for name in left_out if name not in self._reported]:
            self._reported.update(new)
            log.warning(
                "The hyperparameters %s are not plain data, and are not saved. Give them to load_from_checkpoint.",
                listed(new),
            )
        logged = trainer.callback_metrics if trainer else {}
        scores = {c.monitor: float(logged[c.monitor]) for c in self._callbacks() if c.monitor in logged}
        self._saves.resumed_from = os.path.basename(trainer.ckpt_path) if trainer and trainer.ckpt_path else None
        own, data = (checkpoint.get(key) for key in ("hyper_parameters", "datamodule_hyper_parameters"))
        self._saves.hyperparameters = _hyperparameters(own, data)
        with closing(app_state):
            self._saves.save(app_state, path, step, scores, with_all_ranks=sharded is not None)

    def _settle(self) -> None:
        """Wait for the saves. Outside a fit, also release the locks and the staging memory."""
        if self._trainer is None:
            self._saves.close()
        else:
            self._saves.wait()


def attach(plugin: CheckpointIO, trainer: Any) -> PluginSaves:
    """Let this trainer's ModelCheckpoints go on without waiting for their saves, until the plugin's teardown."""
    plugin._trainer = trainer
    for callback in plugin._callbacks():
        callback.file_exists = partial(plugin._exists, callback.file_exists)
        # Every name is a link already, and ModelCheckpoint would move its own before the target is there.
        if callback.save_last == "link":
            callback.save_last = True
    return plugin._saves


_select_stock = checkpoint_connector._CheckpointConnector._select_ckpt_path


def _select(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
    """Choose the checkpoint that a fit loads. Trainers that do not have this plugin get Lightning's own choice."""
    trainer = connector.trainer
    plugin = trainer.strategy._checkpoint_io
    if isinstance(plugin, CheckpointIO) and getattr(plugin._sharded, "strategy", None) is not trainer.strategy:
        plugin._sharded = ShardedStrategy(trainer.strategy, plugin) if is_sharding(trainer.strategy) else None
    if state_fn != "fit" or not isinstance(plugin, CheckpointIO):
        return _select_stock(connector, state_fn, ckpt_path, *args, **kwargs)
    if plugin._saves.mirror is not None:
        _fetch_from_mirror(plugin._saves, trainer)
    chosen = _select_stock(connector, state_fn, ckpt_path, *args, **kwargs)
    for logger in filter(_uploads_checkpoints, trainer.loggers):
        log.warning(
            "%s is set to log checkpoints, but sees only the .ckpt files, which hold no weights. Turn its log_model "
            "off, and upload each checkpoint's folder from CheckpointIO(on_commit=...).",
            type(logger).__name__,
        )
    plugin._start = FitStart(trainer, ckpt_path, chosen)
    return plugin._start.path if chosen is None else chosen


# Lightning settles on a checkpoint, or on none, before it calls any hook of a plugin or callback.
checkpoint_connector._CheckpointConnector._select_ckpt_path = _select


def _fetch_from_mirror(saves: PluginSaves, trainer: Any) -> None:
    """Have rank 0 bring the first ModelCheckpoint's folder up to date, while the other ranks wait."""
    if trainer.strategy.launcher is not None:  # Lightning would join the ranks only after it has chosen.
        trainer.strategy.setup_environment()
    saves.hyperparameters = _hyperparameters(
        trainer.lightning_module.hparams, getattr(trainer.datamodule, "hparams", None)
    )
    if folders := checkpoint_folders(trainer):
        with join_group(_FETCH_TIMEOUT) as group:
            group.channel().on_rank0(lambda: saves.fetch(folders[0]))


def _hyperparameters(of_module: Any, of_data: Any) -> dict[str, Any]:
    """Join the module's hyperparameters, which may be any kind of config, with those of the data module."""
    own = record_of({"": of_module})[""]
    return (own if isinstance(own, dict) else {}) | ({"datamodule": of_data} if of_data else {})


def _uploads_checkpoints(logger: Any) -> bool:
    """Tell whether a logger does something with the files of ModelCheckpoint."""
    for switch in ("_log_model", "_log_model_checkpoints"):
        if hasattr(logger, switch):
            return bool(getattr(logger, switch))
    hook = type(logger).after_save_checkpoint
    return not hook.__module__.startswith(PACKAGE.partition(".")[0] + ".")


def _is_ranked(callback: Any, path: str) -> bool:
    """Tell whether a ModelCheckpoint counts this path among its best."""
    return bool(path == callback.best_model_path or path in callback.best_k_models)
