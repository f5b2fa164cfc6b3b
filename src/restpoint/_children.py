"""Builds the command that runs one of restpoint's modules in a child process."""

import sys


def module_command(module: str, *arguments: str) -> list[str]:
    """Do as `python -m` does, but import nothing from the working folder. Python 3.10 lacks `-P`, which does that."""
    prelude = "import sys; sys.path[:] = filter(None, sys.path); import runpy"
    return [sys.executable, "-c", f"{prelude}; runpy.run_module({module!r}, None, '__main__', True)", *arguments]
