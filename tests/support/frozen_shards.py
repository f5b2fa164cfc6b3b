"""Checkpoints that DeepSpeed, verl and Megatron have written, kept in an archive so that tests need none of them.

To write it again, install the three and run `PYTHONPATH=tests python -m support.frozen_shards`.
"""

import tarfile
import tempfile
from pathlib import Path

import torch

ARCHIVE = Path(__file__).parents[1] / "foreign" / "frozen_shards.tar.xz"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def expected(folder, name):
    """The live values from which the checkpoint `name` was saved."""
    return torch.load(folder / f"{name}.expected", weights_only=True)


def pack(*folders):
    def bare(member):
        member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
        return None if member.name.endswith(".py") else member  # DeepSpeed copies its own scripts into each folder.

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(path for folder in folders for path in Path(folder).iterdir()):
            archive.add(path, path.name, filter=bare)


def main():
    from support import zero
    from support.scripts import deepspeed_files, rank_files, ranks

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "files").mkdir()
        deepspeed_files.write(folder)
        for write in (rank_files.write_with_verl, rank_files.write_with_megatron, rank_files.write_with_lightning):
            zero.succeeded(ranks.launch(scratch, 2, write, folder))
        pack(folder)


if __name__ == "__main__":
    main()
