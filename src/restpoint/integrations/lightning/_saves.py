"""The plugin's saves and removals, in the order in which Lightning asked for them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, cast

from restpoint._api import Checkpoint, reader_of
from restpoint._dist.group import ProcessGroup
from restpoint._dist.join import join_group
from restpoint._errors import CheckpointError
from restpoint._format.manifest import Summary
from restpoint._log import log
from restpoint._native.reader import NativeReader
from restpoint._save.saver import Saver
from restpoint._state.app_state import AppState
from restpoint._stores import Location, Store, store_at
from restpoint.integrations._options import RunOptions
from restpoint.integrations.lightning._aliases import AliasDirectory

_MOST_DIRECTORIES = 8


@dataclass
class LatestSave:
    path: str
    step: int
    directory: AliasDirectory
    summary: Summary | None = None
    """The checkpoint's summary, once it is durable and `path` points at it."""


class PluginSaves:
    """Saves to `.ckpt` paths in any number of folders, one save at a time, through one staging buffer.

    Most strategies have gathered the state by now, so this process saves alone, even under torch.distributed. Under a
    sharding one, all ranks save and close together, and rank 0 alone makes the other calls.
    """

    def __init__(self, options: RunOptions) -> None:
        self.kept: set[str] = set()
        """The locations of the damaged checkpoints that a fit has passed over."""
        self._options = options
        self.latest: LatestSave | None = None
        self.resumed_from: str | None = None
        """The name of the file that the fit has resumed from, for the run's records."""
        self.hyperparameters: Mapping[str, Any] = {}
        """The module's, which a folder takes as its config when it is opened."""
        self._saver: Saver | None = None
        self._group = ProcessGroup()
        self._directories: dict[str, AliasDirectory] = {}
        self.mirror: Location | None = options.values.get("mirror")
        self._mirrored: str | None = None
        """The one folder that the mirror is a copy of."""
        self._not_mirrored: set[str] = set()

    def fetch(self, folder: str) -> None:
        """Lock the folder of a fit and its mirror until `close`, and download what the mirror has beyond it."""
        self.close()
        self._mirrored = store_at(folder).location
        self._open(store_at(folder), None)

    def save(
        self, app_state: AppState, path: str, step: int, metrics: Mapping[str, float], *, with_all_ranks: bool = False
    ) -> None:
        """Stage the state, and in the background write it and point `path` at it."""
        self.wait()
        store, key = store_at(path).split()
        if key in store.list().folders:
            raise CheckpointError(f"{path} is a folder, and stays as it is. Give the checkpoint a file's name.")
        if with_all_ranks and self._group.size == 1:
            self.close()  # Rank 0 may have opened a folder alone.
            self._group = join_group()
        directory = self._open(store, step)
        self.latest = LatestSave(path, max(step, 0), directory)
        directory.checkpointer.step = self.latest.step
        directory.checkpointer.save(app_state, metrics=metrics)

    def can_link_latest(self, path: str) -> bool:
        """Tell whether `path` lies beside the latest save, in a folder that is still locked."""
        directory = self._directories.get(store_at(path).split()[0].location)
        return self.latest is not None and self.latest.directory is directory

    def link_latest(self, path: str, last_of: str) -> None:
        """Give the latest save one more name, once it is durable."""
        latest, key = self.latest, store_at(path).split()[1]
        assert latest is not None
        self._once_durable(latest.directory, lambda: latest.directory.link(key, cast(Summary, latest.summary), last_of))

    def name(self, checkpoint: NativeReader, key: str) -> None:
        """Write the pointer file that a kill has kept a committed checkpoint from getting."""
        directory = self._open(checkpoint.store.split()[0], checkpoint.step or 0)
        directory.checkpointer.after_save(lambda: directory.link(key, checkpoint.summary))
        directory.checkpointer.wait()

    def remove(self, path: str) -> None:
        """Remove a name once the latest save is durable. It stays if that save fails."""
        store, key = store_at(path).split()
        if self._group.size > 1 and store.location not in self._directories:  # All ranks would have to open it.
            self.wait()
            if self.latest is None or self.latest.summary is not None:
                with closing(PluginSaves(self._options)) as alone:
                    alone._mirrored, alone.kept = self._mirrored, self.kept
                    alone.remove(path)
            return
        directory = self._open(store, self.latest.step if self.latest else 0)
        self._once_durable(directory, lambda: directory.unlink(key))

    def pause_for_drill(self, first_step: int) -> None:
        if self.latest is not None and self._is_open(self.latest.directory):
            self.latest.directory.checkpointer.pause_for_drill(first_step)

    def wait(self) -> None:
        """Block until every save and removal is durable, and raise the first failure."""
        for directory in self._directories.values():
            directory.checkpointer.wait()

    def close(self, error: BaseException | None = None) -> None:
        """Wait, and then release the locks and the staging buffer. A later save takes them again.

        `error` is the exception that ends this rank's fit, if any, after which it waits for no other rank.
        """
        directories, self._directories = self._directories, {}
        self._group = ProcessGroup()
        with ExitStack() as stack:
            if self._saver is not None:
                stack.enter_context(closing(self._saver))
                self._saver = None
            for directory in directories.values():
                stack.push(_closer(directory, error))

    def _committed(self, checkpoint: Checkpoint) -> None:
        assert self.latest is not None
        summary = cast(Summary, reader_of(checkpoint).summary)
        self.latest.directory.link(store_at(self.latest.path).split()[1], summary)
        self.latest.summary = summary
        if (on_commit := self._options.values.get("on_commit")) is not None:
            on_commit(checkpoint)

    def _once_durable(self, directory: AliasDirectory, task: Callable[[], None]) -> None:
        latest = self.latest
        # All tasks since a save queue behind that save, so that a failure of one skips the rest.
        queue = latest.directory if latest is not None and self._is_open(latest.directory) else directory
        queue.checkpointer.after_save(lambda: task() if latest is None or latest.summary is not None else None)

    def _is_open(self, directory: AliasDirectory) -> bool:
        return self._directories.get(directory.store.location) is directory

    def _mirror_of(self, store: Store) -> Location | None:
        self._mirrored = self._mirrored or store.location
        if self.mirror is None or store.location == self._mirrored:
            return self.mirror
        if store.location not in self._not_mirrored:
            self._not_mirrored.add(store.location)
            log.warning("What is saved in %s is not mirrored: the mirror copies %s.", store.location, self._mirrored)
        return None

    def _open(self, store: Store, step: int | None) -> AliasDirectory:
        if store.location not in self._directories:
            if len(self._directories) >= _MOST_DIRECTORIES:  # A slash in a metric's name makes a folder for each save.
                self.wait()
                self._directories.pop(next(iter(self._directories))).checkpointer.close()
            self._saver = self._saver or Saver(self._group, memory=self._options.staging_memory)
            options = self._options.for_checkpointer | {"on_commit": self._committed, "mirror": self._mirror_of(store)}
            options["config"] = self._options.config_with(self.hyperparameters) or None
            directory = AliasDirectory(store, options, self.kept)
            directory.checkpointer.start(self._saver, step, self.resumed_from)
            self._directories[store.location] = directory
        return self._directories[store.location]


def _closer(directory: AliasDirectory, first: BaseException | None) -> Callable[[Any, BaseException | None, Any], None]:
    return lambda kind, error, traceback: directory.checkpointer.close(first or error)
