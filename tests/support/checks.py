"""Write and open checkpoints of any format, and read what `verify` says of them."""

import json

import torch
from safetensors.torch import save_file

import restpoint
from restpoint import DamagedError
from restpoint._foreign.locate import open_reader
from restpoint._ops.verify.checks import verify_checkpoint
from support import foreign as made


def verify(reader, **options):
    return verify_checkpoint(reader, **options).checks


def is_whole(checks):
    return all(check.outcome != "failed" for check in checks)


def outcomes(checks):
    return {check.name: check.outcome for check in checks}


def failures(checks):
    return " ".join(check.detail for check in checks if check.outcome == "failed")


def complaint(path):
    """What a user is told, whether by opening or by verifying."""
    try:
        return failures(verify(open_reader(path)))
    except DamagedError as error:
        return str(error)


WRITERS = {
    "ours": lambda path, model: restpoint.save(path, {"model": model}),
    "safetensors": lambda path, model: save_file({k: t.clone() for k, t in model.state_dict().items()}, path),
    "zip": lambda path, model: torch.save({"state_dict": model.state_dict()}, path),
    "legacy": lambda path, model: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "dcp": lambda path, model: made.save_dcp(path, {"model": model.state_dict()}),
}


def written(path, model, kind="zip"):
    WRITERS[kind](path, model)
    return open_reader(path)


def of_tensors(path, **tensors):
    torch.save({"model": tensors}, path)
    return open_reader(path)


def opened(path, kind, step=None):
    reader = open_reader(path)
    assert (reader.kind, reader.step) == (kind, step)
    checks = verify(reader)
    assert is_whole(checks), checks
    json.dumps(reader.details)
    return reader


def assert_every_file_opens_it(reader, folder):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        again = open_reader(file)
        assert (again.kind, again.location, again.step) == (reader.kind, reader.location, reader.step), file


def roles(reader):
    return {name: entry.role for name, entry in reader.entries.items()}
