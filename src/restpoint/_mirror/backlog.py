"""Decides which checkpoints a mirror lacks, and how urgent each is."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec

from restpoint._format.manifest import CheckpointId, Summary
from restpoint._native.directory import RunDirectory
from restpoint._native.protection import Pin, pin_reasons
from restpoint._native.retention import Candidate, Keep, Policy, ReasonKind, RetentionAction, judge, spare
from restpoint._native.scan import candidate

_FOR_NOW = (ReasonKind.RECENT, ReasonKind.UNSCORED)


class SavedCheckpoint(NamedTuple):
    """What is known of a checkpoint in either place, in a form that another thread may hold."""

    summary: Summary
    candidate: Candidate


def saved_in(directory: RunDirectory) -> list[SavedCheckpoint]:
    """Describe the checkpoints of a folder that the caller's thread owns, oldest first."""
    return [SavedCheckpoint(reader.summary, candidate(reader)) for reader in directory.run_index.managed]


class Urgency(IntEnum):
    """Why the mirror should have a checkpoint."""

    NEWEST = 0
    FOR_GOOD = 1
    """The rules keep it even when newer ones come, as they do a milestone, the best or a pinned one."""
    FOR_NOW = 2
    """It is among the last few. A mirror that is behind skips it."""


class Upload(NamedTuple):
    """A checkpoint that the mirror lacks."""

    summary: Summary
    urgency: Urgency
    weights_only: bool


def backlog(
    keep: Keep | Policy | None,
    local: Sequence[SavedCheckpoint],
    mirrored: Sequence[SavedCheckpoint],
    pins: Collection[Pin],
    settled: Collection[CheckpointId],
) -> list[Upload]:
    """List the local checkpoints that the mirror lacks and should have, the most urgent and then the newest first.

    The rules judge both places as one run, since a new disk lacks the milestones and the best that the mirror has.
    """
    here = {each.summary.identity: each for each in local if not each.candidate.damaged}
    there = {each.summary.identity: each for each in mirrored if not each.candidate.damaged}
    both = sorted((there | here).items())
    # A slash keeps the name of one that only the mirror has apart from every local name.
    candidates = [
        each.candidate if identity in here else msgspec.structs.replace(each.candidate, name=f"/{each.candidate.name}")
        for identity, each in both
    ]
    pinned = {one.name: pin_reasons(pins, identity) for (identity, _), one in zip(both, candidates, strict=True)}
    uploads: list[Upload] = []
    for (identity, each), decision in zip(both, spare(judge(keep, candidates), pinned), strict=True):
        if identity in there or identity in settled or decision.action is RetentionAction.DELETE:
            continue
        if identity == both[-1][0]:
            urgency = Urgency.NEWEST
        else:
            urgency = Urgency.FOR_NOW if all(why.kind in _FOR_NOW for why in decision.reasons) else Urgency.FOR_GOOD
        uploads.insert(0, Upload(each.summary, urgency, decision.action is RetentionAction.STRIP))
    return sorted(uploads, key=lambda upload: upload.urgency)
