"""The Transformers Trainer's checkpoint-N: a model folder with training state beside the weights."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.configs import config_in
from restpoint._foreign.containers import Container, TorchSaveFile
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.accelerate import file_entry, fsdp_folders, global_rngs, rng_entries
from restpoint._foreign.formats.dcp import Dcp
from restpoint._foreign.formats.deepspeed.files import is_tag
from restpoint._foreign.formats.deepspeed.reader import details_of_tags, tags_in, with_tags
from restpoint._foreign.formats.deepspeed.tag import Tag
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._foreign.values import count_in, number_in, plain
from restpoint._foreign.weights import main_files, sets_below, sets_in
from restpoint._format.reader import Role, Traits

_STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
_TAG = r"global_step\d+"
_STATE_FILES: dict[str, Role] = {
    "optimizer.pt": "optimizer",
    "optimizer.bin": "optimizer",
    "scheduler.pt": "scheduler",
    "scaler.pt": "scaler",
}
_RNG_KEYS = {"python": "python", "numpy": "numpy", "torch": "cpu", "device": "{}"}
_SHOWN_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim", "seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)


class TrainerReader(ForeignReader):
    """Reads one of the Trainer's checkpoint folders."""

    kind = "trainer"
    traits = Traits(
        continuable=True,
        saves_all_it_has=True,
        writes_weights_first=True,
        may_head_a_run=True,
        integration="transformers",
    )

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        with suppress(DamagedError):  # `integrity` reports it, and the weights can still be read.
            self.step = count_in(self._state.get("global_step"))

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        # `save_model` writes the arguments too, and `save_state` the state alone: neither makes a checkpoint.
        named = re.fullmatch(r"checkpoint-\d+", folder.name)
        if folder.has(_STATE):
            return bool(named or main_files(folder) or folder.has("optimizer.pt") or _is_lone_save(folder))
        return folder.has(_ARGUMENTS) and bool(named or folder.has("optimizer.pt"))

    @classmethod
    def owns_subfolder(cls, name: str) -> bool:
        return bool(re.fullmatch(_TAG, name))

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self.folder.json(_STATE)

    def _check_finished(self) -> None:
        if not self.folder.has(_STATE):
            raise self.folder.damaged(_STATE, "is missing, so the Trainer did not finish this save")
        if count_in(self._state.get("global_step")) is None:
            raise self.folder.damaged(_STATE, "has no global_step")
        with suppress(DamagedError):  # A variant that cannot be read at all is no member of the run.
            _ = self._tags and self.entries

    def _check_files(self) -> None:
        super()._check_files()
        # The Trainer writes all three or, with save_only_model, none. DeepSpeed's tags check their own.
        present = {
            role: any(entry.role == role for entry in self.entries.values()) for role in ("optimizer", "scheduler")
        }
        deepspeed = self._tags or any(is_tag(self.folder, name) for name in self.folder.folders)
        if self.folder.matching(r"rng_state(_\d+)?\.pth|scheduler\.pt|optimizer\.pt") and not deepspeed:
            for role in (role for role, there in present.items() if not there):
                raise self.folder.damaged(f"{role}.pt", "is missing, though the rest of the training state is there")

    def read_entries(self) -> Iterable[ForeignEntry]:
        folder = self.folder
        sets = list(sets_in(folder)) or list(sets_below(folder))
        sharded = [entry for dcp in self._fsdp_folders for entry in dcp.entries()]
        sets += [entry for entry in sharded if not sets or entry.role != "weights"]
        has_scheduler = folder.has("scheduler.pt")  # That is the one that the Trainer steps and loads.
        sets = [e for e in with_tags(sets, self._tags) if not (has_scheduler and e.name == "scheduler")]
        if not sets:
            raise folder.damaged("model.safetensors", "is missing")
        yield from sets
        yield from (file_entry(folder, key, role, role) for key, role in _STATE_FILES.items() if folder.has(key))
        yield from rng_entries(folder, r"rng_state(_\d+)?\.pth")

    def other_containers(self) -> Iterable[Container]:
        if self.folder.has(_ARGUMENTS):
            yield TorchSaveFile(_ARGUMENTS, self.folder)
        yield from self._fsdp_folders
        yield from self._tags

    def convert_state(self, role: Role, value: Any) -> Any:
        return global_rngs(value, _RNG_KEYS) if role == "rng" else value

    @cached_property
    def _fsdp_folders(self) -> list[Dcp]:
        return fsdp_folders(self.folder)

    @cached_property
    def _tags(self) -> list[Tag]:
        return tags_in(self.folder, _TAG, only_latest=True)

    @property
    def epoch(self) -> float | None:
        return None if self.step is None else number_in(self._state.get("epoch"))

    @property
    def _arguments(self) -> dict[Any, Any]:
        saved = self.folder.torch_file(_ARGUMENTS).value if self.folder.has(_ARGUMENTS) else None
        return saved.fields if isinstance(saved, Placeholder) else {}

    @property
    def metrics(self) -> Mapping[str, float]:
        """The numbers that were logged at this very step."""
        history = None if self.step is None else self._state.get("log_history")
        rows = [row for row in history if isinstance(row, dict)] if isinstance(history, list) else []
        found = {name: number_in(value) for row in rows if row.get("step") == self.step for name, value in row.items()}
        return {name: value for name, value in found.items() if value is not None and name not in ("step", "epoch")}

    @property
    def config(self) -> dict[str, Any] | None:
        return config_in({name: value for name, value in self._arguments.items() if str(name)[:1] != "_"}) or None

    @property
    def details(self) -> Mapping[str, Any]:
        state = {} if self.step is None else self._state
        known = {key: state.get(key) for key in ("epoch", "max_steps", "best_metric", "best_global_step")}
        for name in _SHOWN_ARGUMENTS:
            value = self._arguments.get(name)
            # An enum is pickled as a call with its value.
            known[name] = value.arguments[0] if isinstance(value, Placeholder) and value.arguments else value
        return {name: plain(value) for name, value in known.items() if value is not None} | details_of_tags(self._tags)


def _is_lone_save(folder: Folder) -> bool:
    """Tell a renamed checkpoint of ZeRO-3, which has no file of weights, from the top of a run."""
    return len(folder.folders) == 1 and bool(tags_in(folder, _TAG))
