"""Takes over the checkpoints of the FSDP and model-parallel strategies, which pass a checkpoint plugin by.

Each rank saves and restores its own shards of the live model and optimizers, so nothing is gathered.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from restpoint._binders import bind_state
from restpoint._dist.join import join_group
from restpoint._errors import CheckpointError
from restpoint._format.reader import Reader
from restpoint._log import listed
from restpoint._restore.restore import restore
from restpoint._state.app_state import AppState
from restpoint._state.entry import MAIN
from restpoint.integrations.lightning._entries import SHARDED, TERMS, RestEntry, plain_rest, require_lightning
from restpoint.integrations.lightning._loading import Loader, is_stock_folder
from restpoint.integrations.lightning._versions import plugins, strategies

_HOOKS = ("lightning_module_state_dict", "optimizer_state", "save_checkpoint", "load_checkpoint", "remove_checkpoint")


def is_sharding(strategy: Any) -> bool:
    return isinstance(strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy)


class ShardedStrategy:
    """Stands between a sharding strategy and the plugin. Making one redirects the strategy's methods for good."""

    def __init__(self, strategy: Any, plugin: Any) -> None:
        self.strategy, self._plugin = strategy, plugin
        self._stock = {name: getattr(strategy, name) for name in (*_HOOKS, "teardown")}
        self.loader = Loader(self._read, self._load_stock, takes_stock_folders=True)
        strategy.lightning_module_state_dict = dict
        strategy.optimizer_state = lambda optimizer: {}
        strategy.save_checkpoint, strategy.load_checkpoint = self._save, self._load
        strategy.remove_checkpoint, strategy.teardown = self._remove, self._teardown

    def bind(self, checkpoint: Mapping[str, Any], notes: Mapping[str, Any]) -> tuple[AppState, list[str]]:
        """Return the state to save, and the hyperparameters that are left out because they are not plain data."""
        if added := checkpoint["state_dict"]:
            raise CheckpointError(
                f"A hook has put {listed(added)} in the checkpoint's state_dict, but under this strategy restpoint "
                "saves the weights from the module itself. Nothing was saved. Give that data a key of its own."
            )
        rest, left_out = plain_rest(
            {k: v for k, v in checkpoint.items() if k not in ("state_dict", "optimizer_states")}
        )
        # As Lightning does, only rank 0's counts.
        entry = RestEntry(rest if self.strategy.is_global_zero else None, {**notes, SHARDED: True})
        return bind_state(self._state("optimizer_states" in checkpoint), rng=False, extra=[entry]), left_out

    def _read(self, reader: Reader) -> dict[str, Any]:
        """Restore the model, and in a fit the optimizers. Return the rest of the checkpoint."""
        require_lightning(reader)
        is_fit, rest = self.strategy.lightning_module.trainer.state.fn == "fit", RestEntry(reader=reader)
        state = self._state(is_fit)
        with join_group() as group, closing(bind_state(state, rng=False, extra=[rest])) as app_state:
            restore(reader, app_state.entries(), group, scope="everything" if is_fit else "given", terms=TERMS)
        checkpoint: dict[str, Any] = rest.value
        return checkpoint | ({"optimizer_states": [{} for _ in self.strategy.optimizers]} if is_fit else {})

    def _load_stock(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        load: Callable[..., dict[str, Any]] = self._stock["load_checkpoint"]
        return load(path) if weights_only is None else load(path, weights_only=weights_only)

    def _state(self, with_optimizers: bool) -> dict[str, Any]:
        optimizers = self.strategy.optimizers if with_optimizers else ()
        return {MAIN: self.strategy.model} | {
            f"optimizer_{n}" if n else "optimizer": o for n, o in enumerate(optimizers)
        }

    def _save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path = os.fspath(filepath)
        path, is_stock = self.strategy.broadcast((path, is_stock_folder(path)))
        if not is_stock:
            return self._plugin.save_checkpoint(checkpoint, path, storage_options)  # type: ignore[no-any-return]
        # A pointer file could take this name only once the checkpoint that has it was deleted.
        checkpoint["state_dict"] = self._stock["lightning_module_state_dict"]()
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = list(map(self._stock["optimizer_state"], self.strategy.optimizers))
        return self._stock["save_checkpoint"](checkpoint, path, storage_options)  # type: ignore[no-any-return]

    def _load(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        path = os.fspath(self.strategy.broadcast(checkpoint_path))
        return self._plugin.load_checkpoint(path, weights_only=weights_only)

    def _remove(self, filepath: Any) -> None:
        if is_stock_folder(os.fspath(filepath)):
            self._plugin._saves.wait()
            if self.strategy.is_global_zero:
                plugins.TorchCheckpointIO().remove_checkpoint(filepath)
        elif self.strategy.is_global_zero:
            self._plugin.remove_checkpoint(filepath)

    def _teardown(self) -> None:
        try:
            self._plugin._saves.close(sys.exc_info()[1])
            self._plugin.teardown()
        finally:
            self._stock["teardown"]()
