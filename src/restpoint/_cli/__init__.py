"""The `restpoint` command line, which only parses and prints.

Each command is the function of its name in the module of its name. It turns its flags into plain arguments, calls
one function of `restpoint._ops`, and prints the result. It imports that function late, so that `--help` stays quick.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from restpoint._cli.exits import reporting_errors
from restpoint._version import __version__

COMMANDS = ("ls", "show", "verify", "diff", "prune", "pin", "unpin", "copy", "export", "report", "drill", "doctor")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and raise SystemExit with its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_restpoint)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        command = reporting_errors(getattr(import_module(f"{__name__}.{name}"), name))
        # Once the command that a drill runs has begun, every option is that command's.
        app.command(name, context_settings={"allow_interspersed_args": name != "drill"})(command)
    app(words, prog_name="restpoint")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"restpoint {__version__}")
        raise typer.Exit


def _restpoint(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, check, prune, copy and export PyTorch checkpoints.

    The exit code is 0 for success; 1 for damage, a difference, a refusal or a failed check; 2 for wrong usage or
    if nothing was found; and 3 if a check that you asked for could not be made.
    """
