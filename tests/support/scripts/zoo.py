"""A sweep of the zoo in which one case is killed and one hangs."""

import os
import signal
from functools import partial

import torch

import restpoint
from zoo import sweep
from zoo.optimizers import subject_for
from zoo.results import Check, append_result
from zoo.subject import Case


def sweep_with_dying_cases(path):
    def subject_whose_verify(does):
        restpoint.Checkpoint.verify = lambda self: does()
        return subject_for(torch.optim.SGD)

    sweep.SILENT_SECONDS = 10
    faults = {"dies": lambda: os.kill(os.getpid(), signal.SIGKILL), "hangs": signal.pause, "sound": list}
    checks = (Check.RESUME, Check.VERIFY)
    cases = [Case("torch", "SGD", name, checks, partial(subject_whose_verify, does)) for name, does in faults.items()]
    for result in sweep.sweep(cases, "commit"):
        append_result(path, result)
