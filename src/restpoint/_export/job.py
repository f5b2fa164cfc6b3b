"""An export from start to end: plan, write, try, commit."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

from restpoint._errors import CheckpointError
from restpoint._export.destination import CONFIG_ONLY, Destination, refuse_overlap
from restpoint._export.options import ExportOptions, Options
from restpoint._export.plan import Plan
from restpoint._export.provenance import provenance
from restpoint._export.smoke_test import SmokeTest, run_folder
from restpoint._export.source import check_crcs, check_finished, places_of, starts_of
from restpoint._export.write import Files
from restpoint._format.manifest import MANIFEST, Code, Contents, Manifest, Summary, encode_manifest
from restpoint._format.reader import Reader
from restpoint._log import ProgressCallback, listed, log, no_progress, size_text
from restpoint._stores import Location, Store, store_at

ProgressFactory = Callable[[int], AbstractContextManager[ProgressCallback]]
"""Shows the progress of a job of so many bytes."""


@dataclass(frozen=True)
class Exported:
    store: Store
    summary: Summary
    files: list[str]
    provenance: dict[str, Any]
    trial: SmokeTest | None

    @property
    def location(self) -> str:
        return self.store.location


class FailedSmokeTestError(CheckpointError):
    """The folder did not run, so it was not published."""

    def __init__(self, location: str, trial: SmokeTest) -> None:
        faults = "; ".join(f"{check.name}: {check.detail}" for check in trial.checks if check.outcome == "failed")
        super().__init__(
            f"The export failed its check ({faults}), so {location} was left as it was. "
            "To look into the folder, export it without --verify."
        )
        self.trial = trial


def export(
    reader: Reader, destination: Location, *, watch: ProgressFactory | None = None, **options: Unpack[ExportOptions]
) -> Exported:
    """With `watch`, the caller shows the progress and the result; without, they go to a bar and the log."""
    chosen = Options(**options)
    target = store_at(destination)
    name = CONFIG_ONLY if chosen.config_only else MANIFEST
    place = Destination(target, overwrite=chosen.overwrite, manifest=name)
    refuse_overlap(target, places_of(reader))
    place.survey()  # Before anything is downloaded. It is done again under the claim.
    check_finished(reader)
    plan = Plan(reader, chosen)
    starts = {} if chosen.config_only else starts_of(plan.stored_tensors())
    linked = [
        blob.source.child(blob.key)
        for blob in (*starts, *plan.package.copies.values())
        if isinstance(blob.source, Store)
    ]
    refuse_overlap(target, [*plan.inputs, *linked])
    files = Files(plan.package, chosen.shard_limit)
    record = provenance(reader, plan.choice, plan.origins, chosen)
    trial = None
    with place.writing([*files.parts, name]) as site:
        with (watch or _bar)(files.size) as on_progress, ThreadPoolExecutor(1, "restpoint-crc") as checker:
            checked = checker.submit(check_crcs, reader, starts)
            files.write(site, on_progress, loadable=False)
            checked.result()
            files.write(site, on_progress, loadable=True)
        if files.not_finite:
            log.warning(f"The export holds NaN or Inf, in {listed(sorted(files.not_finite))}.")
        if chosen.verify:
            log.info("Loading and running the export in a fresh, offline process.")
            base = plan.base_of_adapter()
            trial = run_folder(site.store, base=base, device=chosen.device, trust_remote_code=chosen.trust_remote_code)
            if any(check.outcome == "failed" for check in trial.checks):
                raise FailedSmokeTestError(target.location, trial)
        contents = files.contents(site.store, record)
        summary = _summary(contents, finite=not files.not_finite)
        site.commit(name, encode_manifest(Manifest(summary, contents)))
    exported = Exported(target, summary, [*files.parts, name], record, trial)
    if watch is None:
        _log_result(exported)
    return exported


def describe(exported: Exported) -> str:
    source, summary = exported.provenance["source"], exported.summary
    if MANIFEST not in exported.files:
        return f"Wrote {len(exported.files) - 1} files and no weights to {exported.location}. It is not a whole export."
    what = f"{source['weights']}{' (EMA)' if source['ema'] else ''}"
    step = "" if source["step"] is None else f" of step {source['step']:,}"
    return f"Exported {what}{step} to {exported.location}: {summary.tensors:,} tensors, {size_text(summary.bytes)}."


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
    if trial := exported.trial:
        for check in trial.checks:
            (log.info if check.outcome == "passed" else log.warning)(f"{check.outcome}: {check.name}, {check.detail}")
        if trial.sample is not None:
            log.info(f"Sample, in {trial.sample_path}: {trial.sample}")


@contextmanager
def _bar(total: int) -> Iterator[ProgressCallback]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield no_progress
        return
    from tqdm import tqdm

    with tqdm(desc="Exporting", total=total, unit="B", unit_scale=True, leave=False) as bar:

        def on_progress(count: int) -> None:
            bar.update(count)

        yield on_progress
