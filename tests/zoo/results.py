"""What a check of a case can come to, and the file that keeps it from one sweep to the next."""

from enum import Enum

import msgspec


class Check(Enum):
    RESUME = "resume"
    VERIFY = "verify"
    LOAD = "load"
    EXPORT = "export"
    HUB_NAMES = "hub names"
    MERGE = "merge"


class Outcome(Enum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"
    LIBRARY_FAILS = "library fails"
    NO_MINIATURE = "no miniature"


FAULTS = (Outcome.WRONG, Outcome.CRASHED)


class Verdict(msgspec.Struct, omit_defaults=True):
    outcome: Outcome
    detail: str = ""
    uncounted: "Verdict | None" = None
    """How restpoint fared in a check that does not count because the library fails it."""


class Result(msgspec.Struct):
    """The verdicts on one case, with the commit that they were reached on."""

    case: str
    commit: str
    verdicts: dict[Check, Verdict]
    notes: list[str] = []
    """Where the case covers less than its kind usually does."""
    warnings: list[str] = []
    cpu_seconds: float = 0.0

    def has(self, *outcomes):
        return any(verdict.outcome in outcomes for verdict in self.verdicts.values())


def read_results(path):
    """Return the latest result of each case in the file."""
    lines = path.read_bytes() if path.exists() else b""
    return {result.case: result for result in msgspec.json.Decoder(Result).decode_lines(lines)}


def append_result(path, result):
    with path.open("ab") as file:
        file.write(msgspec.json.encode(result) + b"\n")


def is_due(result, commit, outcomes_to_rerun):
    """Say whether a case must be run. Unless only some outcomes are rerun, a result holds for its own commit alone."""
    if result is None:
        return True
    if outcomes_to_rerun:
        return result.has(*outcomes_to_rerun)
    return result.commit != commit or commit.endswith("-dirty")
