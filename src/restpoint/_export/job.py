"""Runs an export from start to end: select, fit, write, smoke test, commit."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from typing_extensions import Unpack

from restpoint._errors import CheckpointError
from restpoint._export.average.combining import combine
from restpoint._export.average.members import Selection, members_of
from restpoint._export.average.planning import PlannedMember, average_record, plan_members
from restpoint._export.destination import ExportDestination, refuse_overlap
from restpoint._export.options import ExportOptions, complete_options, shard_limit
from restpoint._export.plan import ExportPlan
from restpoint._export.provenance import provenance
from restpoint._export.smoke_test import SmokeTest
from restpoint._export.verification import verify_export
from restpoint._export.write import Files
from restpoint._format.integrity import Depth
from restpoint._format.manifest import MANIFEST, Code, Contents, Manifest, Summary, encode_manifest
from restpoint._format.reader import Reader
from restpoint._log import listed, log, option, size_text
from restpoint._native.folders import CONFIG_ONLY
from restpoint._progress import ProgressFactory, byte_bar
from restpoint._stores import Location, Store, store_at
from restpoint._threads import Background


@dataclass(frozen=True)
class Exported:
    """The result of an export."""

    store: Store
    summary: Summary
    files: list[str]
    provenance: dict[str, Any]
    smoke_test: SmokeTest | None

    @property
    def location(self) -> str:
        return self.store.location


class FailedSmokeTestError(CheckpointError):
    """The exported folder failed its smoke test, so it was not committed."""

    def __init__(self, location: str, smoke_test: SmokeTest) -> None:
        faults = "; ".join(f"{check.name}: {check.detail}" for check in smoke_test.checks if check.outcome == "failed")
        super().__init__(
            f"The export failed its smoke test ({faults}), so {location} was left as it was. "
            f"To look into the folder, export it without {option('verify', True)}."
        )
        self.smoke_test = smoke_test


def export(
    reader: Reader,
    destination: Location,
    *,
    selection: Selection | None = None,
    progress: ProgressFactory | None = None,
    **given: Unpack[ExportOptions],
) -> Exported:
    """Export a checkpoint. A caller that passes `progress` shows the result itself; for others it is logged."""
    options = complete_options(given)
    target = store_at(destination)
    name = CONFIG_ONLY if options["config_only"] else MANIFEST
    place = ExportDestination(target, overwrite=options["overwrite"], manifest=name)
    chosen = members_of(reader, selection, options)
    refuse_overlap(target, [place for member in chosen for place in member.reader.places()])
    place.check()  # Before anything is downloaded. It is done again under the lock.
    reader.integrity(Depth.FINISHED)

    members = plan_members(chosen, options)
    source, plan = members[0].source, members[0].plan
    refuse_overlap(target, [store for member in members for store in _read_by(member.plan)])
    record = provenance(source, plan.origins, plan.package.left_out, options)
    if len(members) > 1:
        combine(members)
        record["average"] = average_record(members)
    files = Files(plan.package, shard_limit(options))

    with place.writing([*files.parts, name]) as transaction:
        with (progress or byte_bar)("Exporting", files.size) as on_progress, closing(Background()) as checker:
            checked = checker.submit(partial(_check_sums, members))
            files.write(transaction, on_progress, before_configs=checked.result)
        if files.not_finite:
            log.warning(f"The export holds NaN or Inf, in {listed(sorted(files.not_finite))}.")
        smoke_test = verify_export(transaction.store, members) if options["verify"] else None
        if smoke_test and any(check.outcome == "failed" for check in smoke_test.checks):
            raise FailedSmokeTestError(target.location, smoke_test)
        contents = files.contents(transaction.store, record)
        summary = _summary(contents, finite=not files.not_finite)
        transaction.commit(encode_manifest(Manifest(summary, contents)), name)

    exported = Exported(target, summary, [*files.parts, name], record, smoke_test)
    if progress is None:
        _log_result(exported)
    return exported


def describe(exported: Exported) -> str:
    """Say in one line what was exported, and where to."""
    source, summary = exported.provenance["source"], exported.summary
    if MANIFEST not in exported.files:
        return f"Wrote {len(exported.files) - 1} files and no weights to {exported.location}. It is not a whole export."
    what = f"{source['weights']}{' (EMA)' if source['ema'] else ''}"
    step = "" if source["step"] is None else f" of step {source['step']:,}"
    if average := exported.provenance.get("average"):
        steps = [member["step"] for member in average]
        what = f"the average of {what}"
        step = f" in {len(steps)} checkpoints" if None in steps else f" at steps {listed(steps, 20)}"
    return f"Exported {what}{step} to {exported.location}: {summary.tensors:,} tensors, {size_text(summary.bytes)}."


def _check_sums(members: list[PlannedMember]) -> None:
    for member in members:
        member.source.reader.integrity(Depth.CHECKSUMS, tensors=member.plan.tensors)


def _read_by(plan: ExportPlan) -> list[Store]:
    """List the places that a plan reads. Single files are among them, since a link may lead out of its folder."""
    blobs = {chunk.blob for tensor in plan.tensors for chunk in tensor.chunks} | {*plan.package.copies.values()}
    return [*plan.inputs, *(blob.source.child(blob.key) for blob in blobs if isinstance(blob.source, Store))]


def _summary(contents: Contents, *, finite: bool) -> Summary:
    source, code = contents.provenance["source"], contents.provenance["code"]
    return Summary(
        kind="export",
        step=source["step"],
        finished=bool(source["finished"]),
        finite=finite,
        tensors=sum(len(entry.tensors) for entry in contents.entries),
        bytes=sum(file.size for file in contents.files),
        versions={"restpoint": contents.provenance["restpoint"]},
        code=code and Code(**code),
    )


def _log_result(exported: Exported) -> None:
    log.info(describe(exported))
    if smoke_test := exported.smoke_test:
        for check in smoke_test.checks:
            (log.info if check.outcome == "passed" else log.warning)(f"{check.outcome}: {check.name}, {check.detail}")
        if smoke_test.sample is not None:
            log.info(f"Sample, in {smoke_test.sample_path}: {smoke_test.sample}")
