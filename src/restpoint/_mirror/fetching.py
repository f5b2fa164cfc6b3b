"""Brings back from the mirror what a start needs: the checkpoint to resume from, the best ones, and the metrics."""

from collections.abc import Mapping

from restpoint._errors import DamagedError
from restpoint._format.integrity import Depth
from restpoint._format.manifest import CheckpointId
from restpoint._format.reader import Reader
from restpoint._format.spans import load_spans, whole_file
from restpoint._log import log, size_text
from restpoint._mirror.pointers import read_pointers, write_pointer
from restpoint._mirror.transfer import transfer
from restpoint._native.directory import RunDirectory
from restpoint._native.metrics import MetricsFile
from restpoint._native.pointer import read_pointer
from restpoint._native.reader import NativeReader, metrics_as_text
from restpoint._native.retention import Keep, metric_rules
from restpoint._native.scan import cannot_resume, rank_checkpoints
from restpoint._progress import ProgressCallback, byte_bar


class Fetcher:
    """Downloads checkpoints into the run's own folder, where all ranks and other libraries can read them."""

    def __init__(self, local: RunDirectory, mirror: RunDirectory, heartbeat: ProgressCallback) -> None:
        """`heartbeat` tells the waiting ranks that a download is making progress."""
        self._local, self._mirror, self._heartbeat = local, mirror, heartbeat
        self._tried: set[str] = set()
        self._damage = {name: str(error) for name, error in mirror.run_index.unreadable.items()}
        for name, cause in self._damage.items():
            if name not in mirror.run_index.recorded_damaged:
                log.warning("%s It is kept, and passed over.", cause)

    def fetch_newest(self) -> bool:
        """Download the mirror's newest checkpoint if it outranks the folder's own, and tell whether it did.

        Raises DamagedError if the mirror has checkpoints, and neither place has one to resume from.
        """
        full = [reader for reader in self._local.run_index.managed if not reader.stripped]
        if self.fetch_newer_than(full[-1] if full else None):
            return True
        stripped = [reader for reader in self._mirror.run_index.managed if reader.stripped]
        causes = [*self._damage.values(), *(f"{reader.location} keeps only weights." for reader in stripped)]
        if causes and not full:
            raise cannot_resume(self._mirror.store.location, causes)
        return False

    def fetch_named(self) -> bool:
        """Download the newest checkpoint, and all that pointer files name. Tell whether the mirror had a newer one."""
        is_behind = self.fetch_newest()
        there = _by_identity(self._mirror)
        here = read_pointers(self._local)
        named = {(key, pointer.folder) for key in here if (pointer := read_pointer(self._local.store, key))}
        self._find_local_damage(there)
        mirror_leads = max(there, default=()) >= max(_by_identity(self._local), default=())
        for key, target in read_pointers(self._mirror).items():
            if target.checkpoint >= here[key].checkpoint if key in here else mirror_leads:
                copy = _by_identity(self._local).get(target.checkpoint)
                if copy is None and target.checkpoint in there:
                    copy = self._fetch(there[target.checkpoint])
                if copy is not None and (key, copy.name) not in named:
                    write_pointer(self._local, key, copy.summary, target.last_of)
        return is_behind

    def fetch_newer_than(self, rival: NativeReader | None) -> NativeReader | None:
        """Download the mirror's newest intact checkpoint that outranks a local one. Each is offered only once."""
        is_ours = rival is not None and rival.summary.run == self._local.run
        for source in reversed([reader for reader in self._mirror.run_index.managed if not reader.stripped]):
            if rival is not None and is_ours and source.order_key <= rival.order_key:
                break
            if copy := self._fetch(source):
                return copy
        return None

    def fetch_best(self, keep: Keep) -> None:
        """Download what the rules keep as the best, so that the best in the run's folder is the best of the run."""
        for direction, metric, count in metric_rules(keep):
            here, there = _by_identity(self._local), _by_identity(self._mirror)
            both = [reader for _, reader in sorted((there | here).items())]
            best = {id(reader) for reader in rank_checkpoints(both, metric, direction)[:count]}
            for identity, reader in there.items():
                if id(reader) in best and identity not in here:
                    self._fetch(reader)

    def fetch_step(self, step: int) -> None:
        """Download the mirror's checkpoint of a step, unless the run's folder has one."""
        if not any(reader.step == step for reader in _by_identity(self._local).values()):
            any(self._fetch(reader) for reader in reversed(_by_identity(self._mirror).values()) if reader.step == step)

    def fetch_scores(self) -> None:
        """Add to the local checkpoints the metrics that another machine has logged for them since."""
        there = _by_identity(self._mirror)
        for identity, reader in _by_identity(self._local).items():
            scores = there[identity].metrics if identity in there else {}
            if lacking := {name: score for name, score in scores.items() if name not in reader.metrics}:
                self._local.add_metrics(reader.name, lacking)

    def fetch_metrics(self, resumed: Reader, file: MetricsFile) -> None:
        """Add the rows that the local metrics lack on the way to the checkpoint that the run resumes from."""
        if resumed.summary is not None and resumed.summary.identity in _by_identity(self._mirror):
            file.take_from(self._mirror.store, changed_metrics, resumed.step or 0)
        else:  # The mirror's rows may then come from an attempt that the run does not descend from.
            file.take_from(self._mirror.store, lambda there, here: {} if here else there, resumed.step or 0)

    def _find_local_damage(self, there: Mapping[CheckpointId, NativeReader]) -> None:
        """Check the local checkpoints that the mirror could replace: all of the newest, and the others' sizes."""
        here = _by_identity(self._local)
        for identity in here.keys() & there.keys():
            try:
                if there[identity].name not in self._tried:
                    here[identity].integrity(Depth.FILES)
                    if identity == max(here):
                        spans = (span for blob in here[identity].files.values() for span in whole_file(blob))
                        load_spans(spans, on_progress=self._heartbeat)
            except DamagedError as error:
                log.warning("%s It is kept, and the mirror's copy takes its place.", error)
                self._local.record_damage(here[identity].name, str(error))

    def _fetch(self, source: NativeReader) -> NativeReader | None:
        if source.name in self._tried:
            return None
        self._tried.add(source.name)
        log.info("Fetching %s (%s) from the mirror.", source.location, size_text(source.summary.bytes))
        self._local.sweep()  # A kill in an earlier download has left its files.
        try:
            with byte_bar("fetching", source.summary.bytes) as advance:

                def on_progress(count: int) -> None:
                    advance(count)
                    self._heartbeat(count)

                copy = transfer(source, self._local, on_progress)
        except DamagedError as error:
            log.warning("%s It is kept, and passed over.", error)
            self._damage[source.name] = str(error)
            self._mirror.record_damage(source.name, str(error))
            self._local.rescan()
            return None
        if source.damage:
            self._mirror.record_damage(source.name, None)
        return copy


def changed_metrics(new: Mapping[str, float], old: Mapping[str, float]) -> dict[str, float]:
    """Select the metrics that `old` lacks, or has with another value. NaN equals NaN here."""
    if not old:
        return dict(new)
    texts, old_texts = metrics_as_text(new), metrics_as_text(old)
    return {name: value for name, value in new.items() if texts[name] != old_texts.get(name)}


def _by_identity(directory: RunDirectory) -> dict[CheckpointId, NativeReader]:
    return {reader.summary.identity: reader for reader in directory.run_index.managed if not reader.damage}
