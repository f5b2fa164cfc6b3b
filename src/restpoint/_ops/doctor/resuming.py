"""Checks that a small job is saved, killed and resumed exactly, on one device and one storage."""

import signal
import subprocess
from dataclasses import replace

import msgspec

from restpoint._format.integrity import Check
from restpoint._ops.doctor.scratch import cause_of_exit, child_process, empty
from restpoint._stores import Store

_JOB = "restpoint._run.doctor_job"
_PATIENCE = 300


def resume_check(scratch: Store, device: str, *, overlap: bool) -> Check:
    """Run the job until it is killed, and then again to its end. The job itself judges the result."""
    name = f"{device}, with overlap" if overlap else device
    run = scratch.child("run")
    try:
        for phase, expected in (("die", -signal.SIGKILL), ("resume", 0)):
            with child_process(_JOB, phase, run.location, device, *(["overlap"] if overlap else [])) as job:
                output, errors = job.communicate(timeout=_PATIENCE)
            if job.returncode != expected:
                return Check(name, "failed", cause_of_exit(job.returncode, errors))
        return replace(msgspec.json.decode(output.splitlines()[-1], type=Check), name=name)
    except subprocess.TimeoutExpired:
        return Check(name, "failed", f"the job had not ended after {_PATIENCE} s")
    finally:
        empty(run)
