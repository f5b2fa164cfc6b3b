"""Finds out what made a checkpoint: library versions, and the training code's git commit."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from restpoint._format.manifest import Code
from restpoint._version import __version__

_LIBRARIES = ("torch", "numpy", "transformers", "diffusers", "peft", "accelerate", "lightning", "pytorch_lightning")


def versions() -> dict[str, str]:
    """Return the versions of Python, restpoint and the training libraries that are loaded."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    found = {name: str(version) for name, version in loaded.items() if version}
    return {"restpoint": __version__, "python": platform.python_version(), **found}


@functools.cache
def training_code() -> Code | None:
    """Return the commit of the repository that holds the running script, or None outside one or without git."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    # An installed launcher says nothing about the user's code; the folder that it was started in does.
    installed = not script or "site-packages" in script or Path(script).parent == Path(sys.executable).parent
    folder = os.curdir if installed or not script else os.path.dirname(os.path.abspath(script))
    try:
        commit = _git(folder, "rev-parse", "HEAD")
        return Code(commit, bool(_git(folder, "status", "--porcelain", "--untracked-files=no")))
    except (OSError, subprocess.SubprocessError):
        return None


def _git(folder: str, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
