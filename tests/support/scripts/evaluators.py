"""Processes that read and score a run while another trains it."""

import os
import signal

import restpoint


def score_each(location, metric, best_step, ready):
    """Follow a run, read every byte of each checkpoint, and score it by its distance from `best_step`."""
    for checkpoint in restpoint.follow(location):
        checkpoint.verify()
        checkpoint.log({metric: abs(checkpoint.step - best_step)})
        ready.put(checkpoint.step)


def hold_the_first(location, ready, lease_seconds):
    os.environ["RESTPOINT_LEASE_SECONDS"] = lease_seconds
    for checkpoint in restpoint.follow(location):
        ready.put(checkpoint.step)
        signal.pause()
