"""Reads a folder that DeepSpeed's `save_checkpoint` wrote, and finds such saves in other tools' checkpoints."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restpoint._errors import DamagedError, UnsupportedError
from restpoint._foreign.base import ForeignEntry, ForeignReader, LatestFile
from restpoint._foreign.configs import config_among, config_in
from restpoint._foreign.containers import Container
from restpoint._foreign.contents import values_of
from restpoint._foreign.folder import Folder, is_numbered, natural
from restpoint._foreign.formats.deepspeed.files import ANY_FILE, LATEST, MODEL_FILE, has_flat_module, is_tag
from restpoint._foreign.formats.deepspeed.tag import Tag
from restpoint._foreign.formats.saved import SavedReader
from restpoint._foreign.values import plain
from restpoint._foreign.weights import main_files, sets_in
from restpoint._format.reader import Reader, Traits
from restpoint._stores import HubStore


class DeepSpeedReader(ForeignReader):
    """Reads one tag, or a folder that is one checkpoint and has its tag inside, as Lightning's `NAME.ckpt` is."""

    kind = "deepspeed"
    traits = Traits(continuable=True)
    latest_file = LatestFile(LATEST)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._tag = Tag(folder, "" if is_tag(folder) else folder.folders[0])
        with suppress(DamagedError):  # `integrity` reports it.
            self.step = self._tag.step

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        if _is_published_model(folder):
            return False
        if is_tag(folder):
            return True
        if len(folder.folders) != 1:
            return False
        is_one_save = is_numbered(folder.name) or folder.name.endswith(".ckpt") or folder.has("config.json")
        return bool(is_one_save or main_files(folder)) and is_tag(folder, folder.folders[0])

    @classmethod
    def open_part(cls, folder: Folder, key: str) -> Reader | None:
        if key not in folder.matching(ANY_FILE):
            return None
        tag = Tag(folder)
        is_alone = folder.matching(ANY_FILE) == [MODEL_FILE]  # Models are published so.
        if is_alone and (not has_flat_module(tag.files.dict_in(key)) or tag.has_only_working_copy):
            return SavedReader(folder, key)
        return cls(folder)

    def _check_finished(self) -> None:
        if not self._tag.has_only_working_copy:
            self._tag.check_finished()

    def _check_headers(self) -> None:
        if self.entries and not self._tag.has_only_working_copy:
            super()._check_headers()

    def read_entries(self) -> Iterable[ForeignEntry]:
        return with_tags(list(sets_in(self.folder)), [self._tag])

    def other_containers(self) -> Iterable[Container]:
        return [self._tag]

    @property
    def config(self) -> dict[str, Any] | None:
        return config_among(self.entries) or config_in(self._tag.files.model_state.get("ds_config"))

    @property
    def details(self) -> Mapping[str, Any]:
        return {**plain(values_of(self.entries)), **self._tag.details}


def with_tags(sets: Sequence[ForeignEntry], tags: Sequence[Tag]) -> Iterator[ForeignEntry]:
    """Yield the sets of weights in a checkpoint and the entries of its tags. The first set is the first tag's model."""
    is_main = bool(sets and tags) and not sets[0].folder
    for number, tag in enumerate(tags):
        yield from tag.entries("model", sets[0] if is_main and not number else None)
    yield from sets[is_main:]


def tags_in(folder: Folder, pattern: str, *, only_latest: bool = False) -> list[Tag]:
    """List the tags in another tool's checkpoint whose names match a regex."""
    if _is_published_model(folder):
        return []
    names = [name for name in folder.folders if re.fullmatch(pattern, name) and is_tag(folder, name)]
    latest = folder.short_text(LATEST) if folder.has(LATEST) else ""
    # A model is often shared with `latest` and without its tag. With no model either, the tag is missed.
    if re.fullmatch(pattern, latest) and (names or not main_files(folder)):
        names = [latest] if only_latest else [*names, latest]
    names = sorted(set(names), key=natural)
    return [Tag(folder, name) for name in (names[-1:] if only_latest else names)]


def _is_published_model(folder: Folder) -> bool:
    """Tell a model on the Hub, whose reader must not download the shards that were uploaded with it."""
    return isinstance(folder.store, HubStore) and bool(main_files(folder))


def details_of_tags(tags: Sequence[Tag]) -> dict[str, Any]:
    """Give what the first tag says of its engine, or nothing if it cannot be read."""
    with suppress(DamagedError, UnsupportedError):  # `integrity` reports the one, and `verify` names the other.
        return tags[0].details if tags else {}
    return {}
