"""Each kind of writer as one call, and processes that stop in the middle of one."""

import json
from contextlib import nullcontext

import restpoint
from restpoint._native.pruning import prune
from restpoint._ops.copy import copy
from restpoint._stores import LocalStore, store_at
from restpoint._stores.cloud import CloudStore
from support.exports import failing_at
from support.scripts.storage import settle
from support.training import tiny_state, train

KINDS = ("run", "save", "copy", "copy of a run", "export", "export in place", "prune")

RELEASED = {
    "run": (".restpoint/lock", None),
    "save": (".restpoint.lock", {"folder": "out", "run": None}),
    "copy": (".restpoint-copy.lock", {"folder": "", "run": "copy"}),
    "export in place": (".restpoint-export.lock", {"folder": "export 0123456789abcdef", "run": None}),
    "export": (".out.restpoint-export.lock", None),
}
"""The lock that each writer of release 0.1.0 takes for a folder named "out", and how it signs its marker."""


def write_source(folder):
    """Write what the writers read: a checkpoint in `saved`, and a run of two checkpoints in `run`."""
    restpoint.save(folder / "saved", tiny_state())
    train(folder / "run", 2, every=1, signals=False)
    return folder


def write(kind, source, target, **options):
    if kind == "run":
        train(target, 3, every=1, signals=False)
    elif kind == "save":
        restpoint.save(target, tiny_state())
    elif kind == "prune":
        prune(store_at(target), restpoint.Keep(last=1))
    elif kind.startswith("copy"):
        copy(source / ("saved" if kind == "copy" else "run"), target)
    else:
        in_place = kind == "export in place" and "://" not in str(target)
        with failing_at(-1, None, "none") if in_place else nullcontext():
            restpoint.open(source / "saved").export(target, **options)


def write_with_a_pause(environment, kind, source, target, options, pipe):
    """Write, but wait for a word just before the first weights are written or deleted."""
    settle(environment)
    waiting = [pipe]

    def pausing(real):
        def call(store, key, *args, **kwargs):
            if key == "model.safetensors" and waiting:
                waiting.pop().send("writing")
                pipe.recv()
            return real(store, key, *args, **kwargs)

        return call

    for store in (LocalStore, CloudStore):
        store.write, store.delete = pausing(store.write), pausing(store.delete)
    write(kind, source, target, **options)


def take_released_lock(kind, target):
    store = store_at(target)
    return (store.split()[0] if kind == "export" else store).acquire_lock(RELEASED[kind][0], store.location)


def hold_as_released(environment, kind, target, pipe):
    """Do what a writer of release 0.1.0 has done by the middle of its work, and wait for a word."""
    settle(environment)
    lock = take_released_lock(kind, target)
    if signature := RELEASED[kind][1]:
        marker = {"files": ["model.safetensors"], **signature, "generation": 0}
        store_at(target).publish("restpoint.unfinished.json", json.dumps(marker).encode())
        store_at(target).publish("model.safetensors", b"half")
    pipe.send("writing")
    pipe.recv()
    lock.release(remove=kind != "run")
