from typing import Annotated

import typer

from restpoint._cli import exits, options, output
from restpoint._log import listed, size_text

_STYLES = {"copied": "green", "already there": "dim", "skipped": "yellow", "failed": "bold red"}


def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run or a checkpoint: a path or a URL.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The folder that becomes the copy.")],
    step: options.StepOption = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out the optimizer and other training state.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Copy a checkpoint or a run between disks and buckets.

    Every byte is checked as it is read, and read back after it is written. Run it again to finish a copy that
    was cut short, or to add a run's new checkpoints.
    """
    from restpoint._ops.copy import Copy

    job = Copy(source, destination, step=options.chosen_step(step), weights_only=weights_only)
    with output.progress("copying and checking", job.work) as on_progress:
        report = job.run(on_progress)
    if json:
        output.print_json(report)
    else:
        output.line(f"{report.source} -> {report.destination}")
        rows: list[list[output.Cell]] = [
            [
                one.name,
                output.Styled(one.result, _STYLES[one.result]),
                size_text(one.bytes) if one.result == "copied" else "",
                one.detail.replace("\n", " "),
            ]
            for one in report.checkpoints
        ]
        output.table(None, rows, right=(2,), indent=2)
        if report.left_behind:
            output.line(f"Not part of any checkpoint, so not copied: {listed(report.left_behind)}.")
    if failed := [one.name for one in report.checkpoints if one.result == "failed"]:
        exits.fail(f"Could not copy {listed(failed)}. The source is untouched.")
