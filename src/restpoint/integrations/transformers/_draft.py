"""The folder in which a Trainer subclass's saving methods write, before their files join the checkpoint.

Subclasses work out the path for themselves, so the draft lies where the stock Trainer's checkpoint would. It is
marked as unfinished, and is gone again before the real save begins.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec
import torch
from accelerate.utils import broadcast_object_list, gather_object

from restpoint._log import log
from restpoint._native.folders import MARKER, Marker, read_marker
from restpoint._stores import store_at
from restpoint.integrations.transformers._companions import sample_digest

_MARKER = Marker(["*"], run="the saving methods of a Trainer")
_ASIDE = ".restpoint-draft"
"""This stands in for the run's folder when the step already has a checkpoint, which must not be written to."""
_HARMLESS = {"safe_serialization": True, "state_dict": None}


@dataclass
class SubclassFiles:
    """What the saving methods of a subclass gave to one checkpoint."""

    keys: list[str] = field(default_factory=list)
    contents: dict[str, bytes] = field(default_factory=dict)
    """Only rank 0 has them."""
    parts: dict[str, str] = field(default_factory=dict)
    """For each folder in the checkpoint, the name of the model's part whose `save_pretrained` was aimed at it."""


class Draft:
    """One call of a subclass's saving methods. Every rank makes one, and ends it with `collect` or `discard`.

    With `defers`, the writes that the real save makes anyway are left out, so that they do not stall training.
    """

    def __init__(self, run_folder: str, name: str, model: torch.nn.Module, *, is_rank0: bool, defers: bool) -> None:
        self._is_rank0, self._model, self.defers = is_rank0, model, defers
        home = run_folder
        if is_rank0:
            if os.path.lexists(os.path.join(home, name)):
                home = os.path.join(run_folder, _ASIDE, os.path.basename(os.path.normpath(run_folder)))
            os.makedirs(os.path.join(home, name))
            Path(home, name, MARKER).write_bytes(msgspec.json.encode(_MARKER))
        self.home: str = broadcast_object_list([home])[0]
        """What the saving methods must take for the run's folder."""
        self.path = os.path.join(self.home, name)
        self._run_folder = run_folder
        self._weights = self._sample_weights()
        self._parts: dict[str, str] = {}

    def skips(self, folder: str | os.PathLike[str] | None) -> bool:
        """Tell whether the real save will write in this folder the weights that the model holds at this moment.

        It will not if the subclass has swapped others in for the time of its save, such as an average.
        """
        return self._key_of(folder) == "" and self._is_unchanged()

    @contextmanager
    def deferring(self, whole: list[Any], parts: dict[str, Any]) -> Iterator[None]:
        """Leave out each plain `save_pretrained` of these objects into the draft, and of these parts of the model."""

        def takes(target: Any, folder: Any) -> bool:
            key = self._key_of(folder)
            if key == "" and any(target is one for one in whole):
                return self._is_unchanged()
            name = next((name for name, part in parts.items() if part is target), None)
            if key is None or name is None or name in self._parts.values() or not self._is_unchanged():
                return False
            self._parts[key] = name
            return True

        with ExitStack() as stack:
            # On the class, since a copy of the model would take a patch of the instance along.
            for kind in {type(target) for target in (*whole, *parts.values())} if self.defers else ():
                stack.enter_context(patch.object(kind, "save_pretrained", _unless(takes, kind.save_pretrained)))
            yield

    def collect(self) -> SubclassFiles:
        """Read what all ranks have written, and remove the draft."""
        parts = dict(gather_object(list(self._parts.items())))  # This also waits for the other ranks' files.
        contents = {}
        if self._is_rank0:
            paths = sorted(path for path in Path(self.path).rglob("*") if path.is_file())
            contents = {path.relative_to(self.path).as_posix(): path.read_bytes() for path in paths}
            contents.pop(MARKER, None)
        self.discard()
        return SubclassFiles(broadcast_object_list([list(contents)])[0], contents, parts)

    def discard(self) -> None:
        if not self._is_rank0:
            return
        _remove(self.path)
        if self.home != self._run_folder:  # What was written beside the checkpoint, such as a model card, is kept.
            shutil.copytree(self.home, self._run_folder, dirs_exist_ok=True)
            shutil.rmtree(os.path.dirname(self.home))

    def lacks(self, error: FileNotFoundError) -> bool:
        """Tell whether an error may come from a file that was left out of the draft."""
        return self.defers and (error.filename is None or self._key_of(error.filename) is not None)

    def _key_of(self, path: Any) -> str | None:
        """Give a path from the top of the draft, or None if it lies elsewhere."""
        if not isinstance(path, str | os.PathLike):
            return None
        key = os.path.relpath(os.path.realpath(path), os.path.realpath(self.path))
        return None if key.split(os.sep)[0] == os.pardir else "" if key == os.curdir else key

    def _is_unchanged(self) -> bool:
        return self.defers and self._sample_weights() == self._weights

    def _sample_weights(self) -> int:
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        return sample_digest(islice(trained, 0, None, len(trained) // 8 | 1))


def clear_drafts(run_folder: str) -> None:
    """Remove the drafts that a crash has left. The caller holds the run's lock."""
    store = store_at(run_folder)
    for name in store.list().folders:
        if name == _ASIDE or (name.startswith("checkpoint-") and read_marker(store.child(name)) == _MARKER):
            _remove(os.path.join(run_folder, name))
            log.info("Cleared away %s, which was left unfinished.", name)


def _remove(folder: str) -> None:
    """Delete a draft, and its marker last."""
    if os.path.isdir(folder):
        for path in Path(folder).iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != MARKER:
                path.unlink()
        shutil.rmtree(folder)


def _unless(takes: Callable[[Any, Any], bool], original: Callable[..., Any]) -> Callable[..., Any]:
    def save_pretrained(target: Any, *args: Any, **options: Any) -> Any:
        is_plain = all(name == "is_main_process" or _HARMLESS.get(name, ...) is x for name, x in options.items())
        return None if len(args) == 1 and is_plain and takes(target, args[0]) else original(target, *args, **options)

    return save_pretrained
