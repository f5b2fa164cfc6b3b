"""Lightning's classes from whichever of its two packages the program uses, and what differs between 2.5 and 2.6.

`lightning` and `pytorch_lightning` hold the same code, but a Trainer from one takes no plugin or callback of the other.
"""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from restpoint._errors import CheckpointError
from restpoint._tested import TESTED, minor_version, warn_if_untested


def _packages() -> tuple[str, str]:
    """Name the Trainer's and Fabric's packages. The old names serve if only those are imported, or installed."""
    is_old = "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning"))
    if is_old and find_spec("pytorch_lightning"):
        return "pytorch_lightning", "lightning_fabric"
    return "lightning.pytorch", "lightning.fabric"


PACKAGE, _FABRIC = _packages()
_INSTALLED: str = import_module(PACKAGE).__version__
_VERSION = minor_version(_INSTALLED)
if TESTED["lightning"].oldest > _VERSION:
    raise CheckpointError(
        f"restpoint does not know the insides of Lightning {_INSTALLED}. It works with {TESTED['lightning']}."
    )
warn_if_untested("lightning", _INSTALLED, "`restpoint drill` shows whether your script resumes exactly with it.")


def _find(package: str, path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{package}.{module}"), name)


plugins = import_module(f"{_FABRIC}.plugins")
move_data_to_device = _find(_FABRIC, "utilities.apply_func.move_data_to_device")
set_sampler_epoch = _find(_FABRIC, "utilities.data._set_sampler_epoch")
callbacks = import_module(f"{PACKAGE}.callbacks")
ModelCheckpoint = callbacks.ModelCheckpoint
strategies = import_module(f"{PACKAGE}.strategies")
call = import_module(f"{PACKAGE}.trainer.call")
checkpoint_connector = import_module(f"{PACKAGE}.trainer.connectors.checkpoint_connector")
logged_results = import_module(f"{PACKAGE}.trainer.connectors.logger_connector.result")
exceptions = import_module(f"{PACKAGE}.utilities.exceptions")
is_overridden = _find(PACKAGE, "utilities.model_helpers.is_overridden")
load_state = _find(PACKAGE, "core.saving._load_state")
rank_zero_only = _find(PACKAGE, "utilities.rank_zero_only")


def load_stock_file(path: str, weights_only: bool | None) -> Any:
    """Load a file that Lightning wrote itself. Lightning 2.5 has no `weights_only`, and its Trainer unpickles all."""
    stock = plugins.TorchCheckpointIO()
    if _VERSION >= (2, 6):
        return stock.load_checkpoint(path, weights_only=weights_only is not False)
    if not weights_only:
        return stock.load_checkpoint(path)
    with _find(_FABRIC, "utilities.cloud_io.get_filesystem")(path).open(path, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def is_save_deferred(model_checkpoint: Any) -> bool:
    """Tell whether a ModelCheckpoint has put a save off until the next validation. That of 2.5 may not do so."""
    return getattr(model_checkpoint, "_defer_save_until_validation", False)


class EarlyStops:
    """Knows which EarlyStopping callbacks have asked to stop, until `hooks` is closed. Those of 2.5 keep no record."""

    def __init__(self, trainer: Any, hooks: ExitStack) -> None:
        self.seen: set[str] = set()
        """The state keys of those that were seen to ask, in this process or before the checkpoint."""
        for callback in trainer.early_stopping_callbacks:
            if not hasattr(callback, "stopping_reason"):
                hooks.enter_context(patch.object(callback, "_evaluate_stopping_criteria", self._watching(callback)))

    def has_asked(self, callback: Any) -> bool:
        if hasattr(callback, "stopping_reason"):
            return bool(callback.stopping_reason.value)
        return callback.state_key in self.seen

    def _watching(self, callback: Any) -> Any:
        judge = callback._evaluate_stopping_criteria

        def watched(*args: Any, **kwargs: Any) -> Any:
            should_stop, reason = judge(*args, **kwargs)
            if should_stop:
                self.seen.add(callback.state_key)
            return should_stop, reason

        return watched
