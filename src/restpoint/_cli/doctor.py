"""Parses and prints `restpoint doctor`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import Styled, checks_json, line, print_checks, print_json

if TYPE_CHECKING:
    from restpoint._ops.doctor import Diagnosis


def doctor(
    location: Annotated[
        str, typer.Argument(metavar="LOCATION", help="The folder or bucket in which you will save.")
    ] = ".",
    json: Json = False,
) -> None:
    """Test this machine and a storage: versions, locks, a kill and an exact resume on each device, and speed."""
    from restpoint._ops.doctor import doctor

    with exits.exiting_on_signals():
        result = doctor(location)
    if json:
        print_json(_json(result))
    else:
        _print(result)
    raise typer.Exit(exits.BY_OUTCOME[result.outcome])


def _json(result: "Diagnosis") -> dict[str, Any]:
    derived = ("limit", "stall_per_gb", "streamed_stall_per_gb")
    return {
        "location": result.location,
        "outcome": result.outcome,
        "checks": {topic: checks_json(checks) for topic, checks in result.checks.items()},
        "speeds": [vars(speeds) | {name: getattr(speeds, name) for name in derived} for speeds in result.speeds],
    }


def _print(result: "Diagnosis") -> None:
    for topic, checks in result.checks.items():
        line(Styled(topic.capitalize(), "bold"), f": {result.location}" if topic == "storage" else "")
        print_checks(checks, indent=2)
    for speeds in result.speeds:
        line(
            f"On {speeds.device}, expect a stall of ",
            Styled(f"{speeds.stall_per_gb * 1000:,.0f} ms for each GB", "bold"),
            f" without overlap, and {speeds.streamed_stall_per_gb * 1000:,.0f} ms for each GB beyond snapshot_memory.",
        )
