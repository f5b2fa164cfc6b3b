"""Carries a file or a folder of the checkpoint or the base over into the export, unless there is a reason not to."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from restpoint._errors import DamagedError, StorageError, UsageError
from restpoint._export.bundles import add_trained_weights, trained_copy
from restpoint._export.configs import cleaned_unknown_file
from restpoint._export.file_kinds import TEXT_LIMIT, why_not_file, why_not_folder
from restpoint._export.folder import ModelFolder
from restpoint._export.left_out import Reason, Supplier
from restpoint._export.options import ExportOptions
from restpoint._export.package import Package, is_weight_file
from restpoint._export.processors import is_processor_file
from restpoint._export.source import ExportSource
from restpoint._format.blobs import Blob
from restpoint._format.computed import AnyTensor
from restpoint._hf.skeleton import Config
from restpoint._log import option
from restpoint._stores import HubStore

_OUR_RECORDS = re.compile(r"restpoint\.(.+\.)?json|\.restpoint.*")
_HOST_OF_EVENTS = re.compile(r"(?<=events\.out\.tfevents).*")


class Item(NamedTuple):
    """A file, or a sub-folder with a slash after its name."""

    folder: ModelFolder
    name: str
    model: Mapping[str, AnyTensor]
    """The tensors of the model that lies beside it, of which it may be a copy."""

    @property
    def is_folder(self) -> bool:
        return self.name.endswith("/")

    @property
    def bare_name(self) -> str:
        return self.name.rstrip("/")


def items_in(folder: ModelFolder, model: Mapping[str, AnyTensor]) -> list[Item]:
    """List all that a folder holds, but for restpoint's own records."""
    names = [*folder.files, *(f"{name}/" for name in folder.list().folders)]
    return [Item(folder, name, model) for name in names if not _OUR_RECORDS.fullmatch(name)]


class Carrier:
    """Adds the items of one place to a package, or records why it does not."""

    def __init__(self, package: Package, place: Supplier, source: ExportSource, options: ExportOptions) -> None:
        self._package = package
        self._place = place
        self._source = source
        self._options = options

    def leave(self, reason: Reason, key: str) -> None:
        """Record that something does not ship."""
        # TensorBoard names its files after the host.
        self._package.leave_out(self._place, reason, [_HOST_OF_EVENTS.sub(".*", key)])

    def offer(self, item: Item, reason: Reason | None, shown: str | None = None) -> None:
        """Put an item at the top of the export, unless it is there, or the caller or the item gives a reason not to."""
        options, name = self._options, item.bare_name
        if name in options["without"] and self._package.has(item.name):
            raise UsageError(f"{option('without', [name])} cannot leave out what the model needs to load.")
        if self._is_copied(item):
            return
        if name in options["without"] or (options["no_processor"] and is_processor_file(name)):
            reason = Reason.ASKED
        elif reason is None and item.name in self._package.texts:  # It was edited or cleaned on the way.
            return
        elif reason is None and (self._package.has(item.name) or name in options["bundle"] or is_processor_file(name)):
            reason = Reason.OVERRULED if self._place is Supplier.SOURCE else Reason.REPLACED
        if reason := reason or self._carry(item, item.name):
            self.leave(reason, shown or item.name)

    def _is_copied(self, item: Item) -> bool:
        """Tell whether the package has this very file, or a file of this very folder."""
        copies = self._package.copies
        keys = [key for key in copies if key.startswith(item.name)] if item.is_folder else copies.keys() & {item.name}
        return any(str(copies[key]) == item.folder.store.locate(key) for key in keys)

    def _carry(self, item: Item, key: str) -> Reason | None:
        """Add an item as `key`, or return the reason not to."""
        if key.rstrip("/") in self._options["without"]:
            return Reason.ASKED
        if item.name.startswith("."):
            return Reason.HIDDEN
        try:
            if item.is_folder:
                return why_not_folder(item.folder, item.bare_name) or self._carry_folder(item, key)
            if not (reason := why_not_file(item.folder, item.name, item.model)):
                self._add(key, item.folder.blob(item.name))
            return reason
        except StorageError:
            # Offline, the Hub's cache may hold only the files that a loader has asked for.
            if not isinstance(item.folder.store, HubStore):
                raise
            return Reason.UNREADABLE

    def _carry_folder(self, item: Item, key: str) -> Reason | None:
        folder = item.folder.child(item.bare_name)
        try:
            weights = folder.weight_files
        except DamagedError:
            return Reason.UNREADABLE
        own, other = ({name: t.shape for name, t in tensors.items()} for tensors in (folder.tensors, item.model))
        if own and own == other:
            return Reason.OTHER_VERSION
        if any(key + name in self._options["without"] for name in weights):
            return Reason.ASKED  # The rest of the folder is of no use without them.
        if trained := self._trained(item.bare_name, folder, key.rstrip("/")):
            add_trained_weights(self._package, key.rstrip("/"), folder, trained)
        for inner in items_in(folder, folder.tensors):
            if inner.name in weights and not trained:
                self._add(key + inner.name, weights[inner.name])
            elif reason := Reason.REPLACED if inner.name in weights else self._carry(inner, key + inner.name):
                self.leave(reason, key + inner.name)
        return None

    def _trained(self, name: str, folder: ModelFolder, path: str) -> Mapping[str, AnyTensor] | None:
        """Find the tensors that the checkpoint has for the part in a sub-folder, if it has trained that part."""
        if path in self._source.encoder_modules:
            return self._source.encoder_modules[path]
        if self._place is Supplier.BASE and (copy := trained_copy(name, folder, self._source)):
            self._package.further_entries.add(copy.entry)
            return copy.tensors
        return None

    def _add(self, key: str, blob: Blob) -> None:
        content: Blob | Config = blob
        if blob.size <= TEXT_LIMIT and not is_weight_file(key):
            content = cleaned_unknown_file(blob, key)
        elif isinstance(blob.source, HubStore) and not self._options["config_only"]:
            blob.read(0, min(blob.size, 1))  # So that a file which cannot be had shows before anything is written.
        self._package.add(key, content)
        self._package.carried.setdefault(self._place, []).append(key)
