"""Compares the installed versions with those that restpoint is tested with. It imports none of the libraries."""

import platform
from collections.abc import Iterator
from importlib import metadata

from restpoint._format.integrity import Check
from restpoint._tested import TESTED, is_tested, tested_versions


def version_checks() -> Iterator[Check]:
    """Give a check for each library that is installed. An untested version may well work, so it does not fail."""
    for name in TESTED:
        try:
            version = platform.python_version() if name == "python" else metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        if is_tested(name, version):
            yield Check(name, "passed", version)
        else:
            detail = f"{version} is not tested; restpoint is tested with {tested_versions(name)}"
            yield Check(name, "not checked", detail)
