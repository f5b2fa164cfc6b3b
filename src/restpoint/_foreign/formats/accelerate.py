"""What `Accelerator.save_state` writes: a file for each object, with _1, _2 for further ones of a kind."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.configs import config_in
from restpoint._foreign.containers import Container, TorchSaveFile
from restpoint._foreign.contents import role_of, state_entry, weights_entry
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.dcp import Dcp, is_dcp
from restpoint._foreign.formats.deepspeed.reader import details_of_tags, tags_in, with_tags
from restpoint._foreign.formats.deepspeed.tag import Tag
from restpoint._foreign.values import plain
from restpoint._foreign.weights import read_weights, sets_below, sets_in
from restpoint._format.reader import RNG_ENTRY, Role, Traits

_RANDOM_STATES = r"random_states_\d+\.pkl"
_RNG_KEYS = {
    "python": "random_state",
    "numpy": "numpy_random_seed",
    "torch": "torch_manual_seed",
    "device": "torch_{}_manual_seed",
}
_STATE_FILES: dict[str, tuple[str, Role]] = {
    r"optimizer(_\d+)?\.bin": ("optimizer", "optimizer"),
    r"scheduler(_\d+)?\.bin": ("scheduler", "scheduler"),
    r"scaler\.pt": ("scaler", "scaler"),
    r"dl_state_dict(_\d+)?\.bin": ("data", "data"),
}


class AccelerateReader(ForeignReader):
    """Reads a folder that `Accelerator.save_state` wrote."""

    kind = "accelerate"
    traits = Traits(continuable=True, saves_all_it_has=True, writes_weights_first=True)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        # checkpoint_N counts saves, and the step in the RNG file counts batches since gradients were last applied.
        name = re.fullmatch(r"checkpoint-([0-9]{1,18})", self.folder.name)
        self.step = int(name[1]) if name else details_of_tags(self._tags).get("global_steps")

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return bool(folder.matching(rf"{_RANDOM_STATES}|optimizer\.bin|scheduler\.bin"))

    def _check_finished(self) -> None:
        if not self.folder.has("random_states_0.pkl"):
            raise self.folder.damaged("random_states_0.pkl", "is missing, so Accelerate did not finish this save")
        with suppress(DamagedError):  # A variant that cannot be read at all is no member of the run.
            _ = self._tags and self.entries

    def read_entries(self) -> Iterable[ForeignEntry]:
        folder = self.folder
        sets = list(sets_in(folder))
        sets += [*sets_below(folder, besides=sets), *(entry for dcp in fsdp_folders(folder) for entry in dcp.entries())]
        for key in folder.matching(r"model_\d+\.safetensors|pytorch_model(_fsdp)?_\d+\.bin|pytorch_model_fsdp\.bin"):
            sets.append(read_weights(folder, key, re.sub(r"pytorch_|_fsdp|\..*", "", key)))
        for key in folder.matching(r".+\.safetensors"):
            if not any(key in entry.file_keys for entry in sets):
                sets.append(read_weights(folder, key, key.removesuffix(".safetensors")))
        sets = list(with_tags(sets, self._tags))
        if not sets:
            raise folder.damaged("model.safetensors", "is missing")
        yield from sets
        for pattern, (name, role) in _STATE_FILES.items():
            yield from (file_entry(folder, key, name, role) for key in folder.matching(pattern))
        yield from (_custom_entry(folder, key) for key in folder.matching(r"custom_checkpoint_\d+\.pkl"))
        yield from rng_entries(folder, _RANDOM_STATES)

    def other_containers(self) -> Iterable[Container]:
        return self._tags

    @cached_property
    def _tags(self) -> list[Tag]:
        return tags_in(self.folder, r"pytorch_model(_\d+)?")

    def convert_state(self, role: Role, value: Any) -> Any:
        return global_rngs(value, _RNG_KEYS) if role == "rng" else value

    @property
    def config(self) -> dict[str, Any] | None:
        return config_in(self.folder.json("train_config.json")) if self.folder.has("train_config.json") else None

    @property
    def details(self) -> Mapping[str, Any]:
        known = details_of_tags(self._tags) | {"ranks": len(self.folder.matching(_RANDOM_STATES))}
        has_config = self.folder.has("train_config.json")
        return known | ({"train_config": plain(self.folder.json("train_config.json"))} if has_config else {})


def file_entry(folder: Folder, key: str, name: str, role: Role) -> ForeignEntry:
    """Make an entry of all that one torch.save file holds. The file is not opened yet."""
    return state_entry(name, role, lambda: folder.torch_file(key).value, [TorchSaveFile(key, folder)])


def _custom_entry(folder: Folder, key: str) -> ForeignEntry:
    """Make the entry of what `register_for_checkpointing` was given: often a scheduler, or an EMA of the weights."""
    role = None
    with suppress(DamagedError):  # `integrity` reports it.
        state = folder.torch_file(key).value
        role = role_of(state, "custom") if isinstance(state, dict) else None
    if role == "weights":
        return replace(weights_entry("custom", state), containers=[TorchSaveFile(key, folder)])
    return file_entry(folder, key, "custom", role or "object")


def rng_entries(folder: Folder, pattern: str) -> Iterator[ForeignEntry]:
    """Yield the entry of the global RNGs, if any file matches. Its value is a list with each rank's file."""
    if keys := folder.matching(pattern):
        files = [TorchSaveFile(key, folder) for key in keys]
        yield state_entry(RNG_ENTRY, "rng", lambda: [folder.torch_file(key).value for key in keys], files)


def global_rngs(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Put one rank's RNG states under our names. `keys` has the tool's, with {} for the kind of device."""
    states = {name: saved[keys[name]] for name in ("python", "numpy", "torch") if keys[name] in saved}
    for kind in ("cuda", "xpu", "mps"):
        if (devices := saved.get(keys["device"].format(kind))) is not None:
            states["devices"] = {kind: list(devices) if isinstance(devices, list | tuple) else [devices]}
    return states


def fsdp_folders(folder: Folder) -> list[Dcp]:
    """List the DCPs that Accelerate writes under FSDP, with a folder for each model and each optimizer."""
    names = [name for name in folder.folders if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", name)]
    return [Dcp(folder, name) for name in names if is_dcp(folder, name)]
