"""ACE-Step's epoch_E_loss_X and final folders: an adapter, flat or under adapter/, and the training state."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.containers import Container, PlainFile, TorchSaveFile
from restpoint._foreign.contents import state_entry
from restpoint._foreign.folder import Folder
from restpoint._foreign.values import count_in
from restpoint._foreign.weights import main_files, sets_in
from restpoint._format.reader import Role, Traits
from restpoint._format.tensorfile import read_tensor_file

_STATE = "training_state.pt"
_COUNTERS = "training_state.safetensors"
_ROLES: tuple[Role, ...] = ("optimizer", "scheduler", "scaler")


class AceStepReader(ForeignReader):
    """Reads one of ACE-Step's checkpoint folders."""

    kind = "ace-step"
    traits = Traits(continuable=True, saves_all_it_has=True, writes_weights_first=True, nests_formats=True)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._counts: dict[str, int | None] = {}
        with suppress(DamagedError):  # `integrity` reports it, and the adapter can still be read.
            self._counts = self._read_counts()
        self.step = self._counts.get("global_step")

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        if folder.has(_STATE) or folder.has(_COUNTERS):
            return not folder.has("trainer_state.json")
        named = re.fullmatch(r"final|epoch_\d+.*", folder.name)
        return bool(named and "adapter" in folder.list().folders and main_files(folder, "adapter"))

    @cached_property
    def _state(self) -> dict[Any, Any]:
        state = self.folder.torch_file(_STATE).value if self.folder.has(_STATE) else {}
        if not isinstance(state, dict):
            raise self.folder.damaged(_STATE, "holds no dict")
        return state

    def _read_counts(self) -> dict[str, int | None]:
        """Read the epoch and the step, from the small file if there is one."""
        small = self.folder.has(_COUNTERS)
        saved = read_tensor_file(self.folder.blob(_COUNTERS)).tensors if small else self._state
        return {key: count_in(saved.get(key)) for key in ("epoch", "global_step")}

    def _check_finished(self) -> None:
        self._read_counts()
        if self.step is None and self.folder.name != "final":
            raise self.folder.damaged(_STATE, "has no global_step" if self.folder.has(_STATE) else "is missing")

    def _check_files(self) -> None:
        super()._check_files()
        if (other := count_in(self._state.get("global_step"))) not in (None, self.step):
            raise self.folder.damaged(_STATE, f"is of step {other}, but {_COUNTERS} is of step {self.step}")

    def other_containers(self) -> Iterable[Container]:
        if self.folder.has(_STATE):
            yield TorchSaveFile(_STATE, self.folder)
        if self.folder.has(_COUNTERS):
            yield PlainFile(_COUNTERS)

    def read_entries(self) -> Iterable[ForeignEntry]:
        sets = list(sets_in(self.folder, "adapter")) or list(sets_in(self.folder))
        if not sets:
            raise self.folder.damaged("adapter_model.safetensors", "is missing, and so is lokr_weights.safetensors")
        yield from sets
        with suppress(DamagedError):  # `integrity` reports it.
            for role in _ROLES:
                if self._state.get(f"{role}_state_dict") is not None:
                    yield state_entry(role, role, partial(self._state.get, f"{role}_state_dict"))

    @property
    def epoch(self) -> float | None:
        return self._counts.get("epoch")

    @property
    def metrics(self) -> Mapping[str, float]:
        name = re.fullmatch(r"epoch_\d+_loss_(-?[0-9]+\.?[0-9]*|nan|inf)", self.folder.name)
        return {"loss": float(name[1])} if name else {}

    @property
    def details(self) -> Mapping[str, Any]:
        return {} if self.epoch is None else {"epoch": self.epoch}
