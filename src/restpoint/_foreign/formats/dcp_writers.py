"""The tools that write a DCP with a file of their own beside it, which has the step: Lightning and Megatron."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, LatestFile
from restpoint._foreign.containers import Container, TorchSaveFile
from restpoint._foreign.contents import as_state, entries_of, state_entry, step_of
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.dcp import DcpReader, is_dcp
from restpoint._foreign.formats.lightning import BOOKKEEPING, entries_beside_weights, monitored_scores
from restpoint._foreign.values import count_in, resolved

LATEST_ITERATION = LatestFile("latest_checkpointed_iteration.txt")

_MEGATRON_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_MEGATRON_COMMON_STATE = "common_state/shard_0_1"


class _DcpWithFileReader(DcpReader):
    """Reads a DCP together with the torch.save file in which rank 0 has put all that is not sharded."""

    file: ClassVar[str]

    @cached_property
    def _common(self) -> dict[Any, Any]:
        saved = as_state(self.folder.torch_file(self.file).value) if self.folder.has(self.file) else {}
        return saved if isinstance(saved, dict) else {}

    def read_entries(self) -> Iterable[ForeignEntry]:
        yield from self._sharded_entries()
        with suppress(DamagedError):  # `integrity` reports it, and the weights can still be read.
            yield from entries_beside_weights(self._common)

    def _sharded_entries(self) -> Iterable[ForeignEntry]:
        return self._dcp.entries()

    def other_containers(self) -> Iterable[Container]:
        yield self._dcp
        if self.folder.has(self.file):
            yield TorchSaveFile(self.file, self.folder)


class ShardedLightningReader(_DcpWithFileReader):
    """Reads the folder that Lightning's FSDP and model-parallel strategies write in the place of a `.ckpt` file."""

    file = "meta.pt"

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        with suppress(DamagedError):  # `integrity` reports it.
            self.step = self.step if (step := step_of(self._common)) is None else step

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return is_dcp(folder) and (folder.has(cls.file) or folder.name.endswith(".ckpt"))

    def _check_finished(self) -> None:
        if not self.folder.has(self.file) and "optimizer_0" in self._dcp.tree():
            raise self.folder.damaged(self.file, "is missing, so Lightning did not finish this save")

    @property
    def metrics(self) -> Mapping[str, float]:
        return monitored_scores(self._common)

    @property
    def details(self) -> Mapping[str, Any]:
        return {name: value for name, value in super().details.items() if name not in BOOKKEEPING}


class MegatronReader(_DcpWithFileReader):
    """Reads Megatron's distributed checkpoint. The tensors keep Megatron's names, with the layers on a first axis."""

    file = "common.pt"
    latest_file = LATEST_ITERATION

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        with suppress(DamagedError):  # `integrity` reports it.
            self.step = count_in(self._common.get("iteration"))
        if self.step is None and (name := re.fullmatch(r"iter_([0-9]{1,18})", folder.name)):
            self.step = int(name[1])

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        is_named = bool(re.fullmatch(r"iter_\d{7}|release", folder.name))
        return is_dcp(folder) and (folder.has(cls.file) or (is_named and folder.has("metadata.json")))

    @cached_property
    def _common(self) -> dict[Any, Any]:
        """What is not sharded. Newer versions keep it inside the DCP, in a list."""
        inside = resolved(self._dcp.tree().get(_MEGATRON_COMMON_STATE)) if isinstance(self._dcp.tree(), dict) else None
        return inside[0] if isinstance(inside, list) and inside and isinstance(inside[0], dict) else super()._common

    def _sharded_entries(self) -> Iterable[ForeignEntry]:
        tree = self._dcp.tree()
        if not isinstance(tree, dict):
            return self._dcp.entries()
        # All is at the top: the model's tensors, the optimizer's, and objects under KEY/shard_I_N.
        moments = {key: value for key, value in tree.items() if _MEGATRON_OPTIMIZER.match(str(key))}
        objects = {key: value for key, value in tree.items() if "/shard_" in str(key) and key not in moments}
        entries = entries_of({key: value for key, value in tree.items() if key not in moments and key not in objects})
        entries += [state_entry("optimizer", "optimizer", partial(dict, moments))] if moments else []
        entries += [state_entry("objects", "object", partial(dict, objects))] if objects else []
        return [replace(entry, containers=[self._dcp]) for entry in entries]
