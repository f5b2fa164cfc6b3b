"""What `Accelerator.save_state` writes: a file for each object, with _1, _2 for further ones of a kind."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.contents import role_of, state_entry, weights_entry
from restpoint._foreign.formats.dcp import Dcp, is_dcp
from restpoint._foreign.values import plain
from restpoint._foreign.weights import read_weights, sets_below, sets_in
from restpoint._format.reader import RNG_ENTRY, Role, StoredEntry, Traits

_RANDOM_STATES = r"random_states_\d+\.pkl"
_STATE_FILES: dict[str, tuple[str, Role]] = {
    r"optimizer(_\d+)?\.bin": ("optimizer", "optimizer"),
    r"scheduler(_\d+)?\.bin": ("scheduler", "scheduler"),
    r"scaler\.pt": ("scaler", "scaler"),
    r"dl_state_dict(_\d+)?\.bin": ("data", "data"),
}


class AccelerateReader(ForeignReader):
    kind = "accelerate"
    traits = Traits(continuable=True, saves_all_it_has=True, writes_weights_first=True)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        # checkpoint_N counts saves, and the step in the RNG file counts batches since gradients were last applied.
        name = re.fullmatch(r"checkpoint-([0-9]{1,18})", self.store.split()[1])
        self.step = int(name[1]) if name else None

    @staticmethod
    def recognises(folder: Folder) -> bool:
        return bool(folder.matching(rf"{_RANDOM_STATES}|optimizer\.bin|scheduler\.bin"))

    def _check_finished(self) -> None:
        if not self.folder.has("random_states_0.pkl"):
            raise self.folder.damaged("random_states_0.pkl", "is missing, so Accelerate did not finish this save")

    def read_entries(self) -> Iterable[StoredEntry]:
        folder = self.folder
        sets = list(sets_in(folder))
        sets += [*sets_below(folder), *sharded_entries(folder)]
        for key in folder.matching(r"model_\d+\.safetensors|pytorch_model(_fsdp)?_\d+\.bin|pytorch_model_fsdp\.bin"):
            sets.append(read_weights(folder, key, re.sub(r"pytorch_|_fsdp|\..*", "", key)))
        for key in folder.matching(r".+\.safetensors"):
            if key not in folder.blobs:
                sets.append(read_weights(folder, key, key.removesuffix(".safetensors")))
        if not sets:
            raise folder.damaged("model.safetensors", "is missing")
        yield from sets
        for pattern, (name, role) in _STATE_FILES.items():
            yield from (file_entry(folder, key, name, role) for key in folder.matching(pattern))
        yield from (_custom_entry(folder, key) for key in folder.matching(r"custom_checkpoint_\d+\.pkl"))
        yield from rng_entries(folder, _RANDOM_STATES)

    @property
    def details(self) -> Mapping[str, Any]:
        known = {"ranks": len(self.folder.matching(_RANDOM_STATES))}
        has_config = self.folder.has("train_config.json")
        return known | ({"train_config": plain(self.folder.json("train_config.json"))} if has_config else {})


def file_entry(folder: Folder, key: str, name: str, role: Role) -> StoredEntry:
    folder.blob(key)
    return state_entry(name, role, lambda: folder.torch_file(key).value)


def _custom_entry(folder: Folder, key: str) -> StoredEntry:
    """What `register_for_checkpointing` was given: often a scheduler, or an average of the weights."""
    role = None
    with suppress(DamagedError):  # check_files reports it.
        state = folder.torch_file(key).value
        role = role_of(state, "custom") if isinstance(state, dict) else None
    return weights_entry("custom", state) if role == "weights" else file_entry(folder, key, "custom", role or "object")


def rng_entries(folder: Folder, pattern: str) -> Iterator[StoredEntry]:
    """One entry, whose value is a list with each rank's file."""
    if keys := folder.matching(pattern):
        for key in keys:
            folder.blob(key)
        yield state_entry(RNG_ENTRY, "rng", partial(_values, folder, keys))


def sharded_entries(folder: Folder) -> Iterator[StoredEntry]:
    """Under FSDP, each model and optimizer is a DCP in a folder of its own."""
    for name in folder.list().folders:
        if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", name) and is_dcp(folder, name):
            yield from Dcp(folder, name).entries()


def _values(folder: Folder, keys: list[str]) -> list[Any]:
    return [folder.torch_file(key).value for key in keys]
