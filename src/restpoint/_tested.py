"""The versions of other software that restpoint is tested with. A test holds this table to the pins of CI."""

import re
from functools import cache
from typing import NamedTuple

from restpoint._log import log

MinorVersion = tuple[int, int]


class TestedRange(NamedTuple):
    """The oldest and the newest minor version that are tested. Those between them are expected to work."""

    oldest: MinorVersion
    newest: MinorVersion

    def __str__(self) -> str:
        return " to ".join(f"{major}.{minor}" for major, minor in dict.fromkeys(self))


TESTED = {
    "python": TestedRange((3, 10), (3, 11)),
    "torch": TestedRange((2, 6), (2, 13)),
    "numpy": TestedRange((1, 26), (2, 4)),
    "xxhash": TestedRange((4, 1), (4, 1)),
    "obstore": TestedRange((0, 11), (0, 12)),
    "huggingface_hub": TestedRange((0, 34), (2, 8)),
    "transformers": TestedRange((4, 57), (5, 27)),
    "accelerate": TestedRange((1, 15), (1, 16)),
    "peft": TestedRange((0, 18), (0, 22)),
    "diffusers": TestedRange((0, 36), (0, 43)),
    "datasets": TestedRange((4, 4), (5, 2)),
    "lightning": TestedRange((2, 5), (2, 6)),
    "pytorch-lightning": TestedRange((2, 5), (2, 6)),
    "deepspeed": TestedRange((0, 20), (0, 20)),
}
_GAPS = {"transformers": TestedRange((5, 0), (5, 2))}
"""Versions inside those ranges whose insides differ from those on both sides."""


def minor_version(text: str) -> MinorVersion:
    """Cut a version down to its first two numbers, so that a vendor's "2.8.0a0+5228986" counts as 2.8."""
    major, minor, *_ = (*map(int, re.findall(r"\d+", text)), 0, 0)
    return major, minor


def is_tested(package: str, version: str) -> bool:
    """Tell whether a version of a package is in its tested range."""
    minor, tested, gap = minor_version(version), TESTED[package], _GAPS.get(package)
    return tested.oldest <= minor <= tested.newest and not (gap and gap.oldest <= minor <= gap.newest)


def tested_versions(package: str) -> str:
    """Name a package's tested versions for a message, such as "2.5 to 2.6"."""
    return f"{TESTED[package]}, but not {_GAPS[package]}" if package in _GAPS else str(TESTED[package])


@cache
def warn_if_untested(package: str, version: str, advice: str) -> None:
    """Warn once that a feature is about to rely on the insides of a version that is not tested."""
    if not is_tested(package, version):
        log.warning(
            "restpoint is tested with %s %s, and this is %s. %s", package, tested_versions(package), version, advice
        )
