"""Exports the checkpoint at a location. The work is `restpoint._export`'s."""

from typing_extensions import Unpack

from restpoint import _export
from restpoint._foreign.locate import Step, moving_on, open_reader
from restpoint._progress import ProgressFactory, no_bar
from restpoint._stores import Location


def export(
    source: Location,
    destination: Location,
    *,
    step: Step = None,
    progress: ProgressFactory = no_bar,
    **options: Unpack[_export.ExportOptions],
) -> _export.Exported:
    """Open a checkpoint, or the one of a run that `step` chooses, and write it as a folder that is ready to ship."""

    def attempt() -> _export.Exported:
        reader, selection = open_reader(source, step=step), _export.Selection(source, step)
        return _export.export(reader, destination, selection=selection, progress=progress, **options)

    return moving_on(attempt, source, step=step)
