"""Lists a run's checkpoints, whichever tool wrote them, without reading any tensor."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from restpoint._enums import StrEnum
from restpoint._errors import DamagedError
from restpoint._foreign.locate import Found, find, moving_on
from restpoint._format.reader import Reader
from restpoint._native.protection import pins_on
from restpoint._native.scan import RunIndex
from restpoint._stores import Location


class Remark(StrEnum):
    """Something out of the ordinary about a checkpoint, other than damage. The value is what a listing prints."""

    FINISHED = "finished"
    WEIGHTS_ONLY = "weights only"
    NOT_FINITE = "NaN or Inf in its weights"
    OPTIMIZER_NOT_FINITE = "NaN or Inf in its optimizer state"
    NOT_COUNTED = "not in the run's sequence"
    MIRRORED = "mirrored"


@dataclass
class Overview:
    """One row of a listing: what is known of a checkpoint from its headers."""

    name: str
    location: str
    kind: str
    step: int | None
    time: str | None = None
    file_bytes: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranked_by: Sequence[str] = ()
    """The metrics that pick the best checkpoint, for the Trainer or for Lightning."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """How long the save stalled training ("stall") and took to write ("write")."""
    finished: bool = False
    weights_only: bool = False
    finite: bool | None = None
    finite_optimizer: bool = True
    damage: str | None = None
    counted: bool = True
    """False for a checkpoint that lies in the run but outside its sequence, because it was renamed or copied in."""
    restorable: bool = False
    """Whether it is a checkpoint of restpoint's, and not an export or another tool's."""
    mirrored: bool = False
    pins: list[str] = field(default_factory=list)

    @property
    def remarks(self) -> list[Remark]:
        applies = {
            Remark.FINISHED: self.finished and self.restorable,
            Remark.WEIGHTS_ONLY: self.weights_only,
            Remark.NOT_FINITE: self.finite is False,
            Remark.OPTIMIZER_NOT_FINITE: bool(self.finite) and not (self.finite_optimizer or self.weights_only),
            Remark.NOT_COUNTED: not self.counted,
            Remark.MIRRORED: self.mirrored,
        }
        return [remark for remark, holds in applies.items() if holds]


@dataclass(frozen=True)
class MirrorOverview:
    """What the run's writer last saw of its mirror. The fields are the keys of `mirror` in `ls --json`."""

    location: str
    time: str
    only_there: list[str]
    error: str | None


@dataclass(frozen=True)
class RunListing:
    """The checkpoints at a location, and the folders there that are not usable checkpoints."""

    location: str
    checkpoints: list[Overview]
    """Those outside the run's sequence come first, so that the last is the newest."""
    unreadable: dict[str, str]
    """The cause, by folder name."""
    unfinished: list[str]
    unrecognised: list[str]
    """Folders that are named like checkpoints, but have no manifest."""
    mirror: MirrorOverview | None

    @property
    def file_bytes(self) -> int:
        return sum(row.file_bytes or 0 for row in self.checkpoints)


def ls(location: Location) -> RunListing:
    """List the checkpoints of a run, or the one checkpoint at `location`."""
    return moving_on(lambda: listing_of(find(location)), location)


def listing_of(found: Found) -> RunListing:
    """List what `find` found."""
    rows = [_overview(reader, counted=False) for reader in found.others]
    rows += [_overview(reader, counted=True) for reader in found.checkpoints]
    if found.checkpoints and len(rows[-1].metrics) > 1:  # Only the newest, since this reads its whole manifest.
        rows[-1].ranked_by = _ranked_by(found.checkpoints[-1])
    unreadable = {name: str(error) for name, error in sorted(found.unreadable.items())}
    unrecognised = unrecognised_folders(found.run_index) if found.run_index else []
    pins = found.pins()
    for row, reader in zip(rows, (*found.others, *found.checkpoints), strict=True):
        row.pins = pins_on(pins, reader.summary.identity) if reader.summary else []
    mirror = None
    if status := found.mirror_status():
        mirror = MirrorOverview(status.location, status.time, status.beyond(found.checkpoints), status.error)
        for row, reader in zip(rows[len(found.others) :], found.checkpoints, strict=True):
            row.mirrored = status.holds(reader)
    return RunListing(found.location, rows, unreadable, sorted(found.unfinished), unrecognised, mirror)


def unrecognised_folders(run_index: RunIndex) -> list[str]:
    """Name the folders of a run that a user would take for checkpoints, though they have no manifest."""
    return [name for name in run_index.unknown_dirs if name.startswith("checkpoint-")]


def metric_columns(rows: list[Overview], most: int) -> list[str]:
    """Choose the metrics that a table has room for: those that pick the best, then losses and validation scores."""
    names = dict.fromkeys(name for row in reversed(rows) for name in row.metrics)
    ranked_by = {name for row in rows for name in row.ranked_by}

    def order(name: str) -> tuple[bool, ...]:
        is_score = any(word in name.lower() for word in ("loss", "val", "acc"))
        return name not in ranked_by, name.endswith(("_runtime", "_per_second")), not is_score

    return sorted(names, key=order)[:most]


def _ranked_by(reader: Reader) -> list[str]:
    """Read the metrics by which a framework picks the best checkpoint of a run. Damage is for `verify` to report."""
    with suppress(DamagedError):
        if reader.traits.restores_directly:
            return [name for entry in reader.entries.values() for name in entry.details.get("ranked_by", ())]
    return []


def _overview(reader: Reader, *, counted: bool) -> Overview:
    row = Overview(reader.name, reader.location, reader.kind, reader.step, counted=counted)
    row.restorable = reader.traits.restores_directly
    row.weights_only, row.damage = reader.stripped, reader.damage
    if summary := reader.summary:
        row.time, row.finished, row.finite = summary.time, summary.finished, summary.finite
        row.finite_optimizer = summary.finite_optimizer
        row.seconds = {name: float(text) for name, text in summary.seconds.items()}
        row.file_bytes = None if reader.stripped else summary.bytes
    try:
        row.metrics = reader.metrics
        if row.file_bytes is None:
            row.file_bytes = sum(blob.size for blob in reader.files.values())
    except DamagedError as error:
        row.damage = str(error)
    return row
