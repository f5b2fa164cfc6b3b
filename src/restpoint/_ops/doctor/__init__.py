"""Tests this machine and a storage: versions, what the storage offers, an exact resume, and speed."""

from dataclasses import dataclass, field
from typing import Literal

from restpoint._device import accelerators
from restpoint._format.integrity import Check
from restpoint._log import log
from restpoint._ops.doctor.resuming import resume_check
from restpoint._ops.doctor.scratch import scratch_in
from restpoint._ops.doctor.speed import DeviceSpeeds, speed_check
from restpoint._ops.doctor.storage import feature_checks, write_check
from restpoint._ops.doctor.versions import version_checks
from restpoint._stores import Location, store_at

Topic = Literal["versions", "storage", "resume", "speed"]


@dataclass
class Diagnosis:
    """What the doctor found."""

    location: str
    checks: dict[Topic, list[Check]]
    speeds: list[DeviceSpeeds] = field(default_factory=list)
    """One for each kind of device whose speeds could be measured."""

    @property
    def outcome(self) -> Literal["passed", "failed"]:
        failed = any(check.outcome == "failed" for checks in self.checks.values() for check in checks)
        return "failed" if failed else "passed"


def doctor(location: Location) -> Diagnosis:
    """Make every check in a new hidden folder at `location`, and delete that folder."""
    store = store_at(location)
    found = Diagnosis(store.location, {"versions": list(version_checks()), "storage": [], "resume": [], "speed": []})
    with scratch_in(store) as scratch:
        log.info("Testing the storage at %s.", store.location)
        found.checks["storage"].append(written := write_check(scratch))
        if written.outcome == "failed":
            for topic in ("resume", "speed"):
                found.checks[topic].append(Check("every device", "not checked", "the storage must work first"))
            return found
        found.checks["storage"] += feature_checks(scratch)
        devices = [None, *accelerators()[:1]]
        for device in devices:
            name = str(device or "cpu")
            log.info("Saving, killing and resuming a small job on %s.", name)
            found.checks["resume"] += [resume_check(scratch, name, overlap=overlap) for overlap in (False, True)]
            log.info("Measuring the speeds of %s.", name)
            check, speeds = speed_check(scratch, device)
            found.checks["speed"].append(check)
            found.speeds += [speeds] if speeds else []
    if len(devices) == 1:
        found.checks["resume"].append(Check("accelerator", "not checked", "torch finds none"))
    return found
