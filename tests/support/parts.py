"""Real programs that some tests need. `.ci/install-parts` installs them."""

import os
import shutil
from pathlib import Path

import pytest

PARTS = Path(__file__).parents[2] / ".parts"
SEARCH_PATH = os.pathsep.join([str(PARTS / "bin"), str(PARTS / "sbin"), os.environ.get("PATH", ""), "/usr/sbin"])


def absent(reason):
    """Skip the test; or fail it, where every part must be present."""
    if os.environ.get("RESTPOINT_REQUIRE_PARTS") == "1":
        pytest.fail(f"{reason}, and RESTPOINT_REQUIRE_PARTS is set", pytrace=False)
    pytest.skip(reason)


def require(program):
    """The program's path."""
    return shutil.which(program, path=SEARCH_PATH) or absent(f"needs {program}: run .ci/install-parts")
