"""Export, read what was exported, and make an export fail."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import torch

from support.files import read_json
from support.models import gpt2


def provenance(folder):
    return read_json(Path(folder, "restpoint.json"))["contents"]["provenance"]


def export(source, destination, **options):
    from restpoint._export import export
    from restpoint._foreign.locate import open_reader

    return export(open_reader(source), destination, **options)


STEPS = ("write", "publish", "sync", "delete", "move_folder", "link_tree", "remove_tree")


@contextlib.contextmanager
def failing_at(number, fail, moves=None):
    """Call `fail` before the Nth change to local storage. `moves` makes it look as if it could do only that."""
    from restpoint._stores import LocalStore

    originals = {name: getattr(LocalStore, name) for name in (*STEPS, "folder_moves")}
    count = iter(range(10**9))

    def counted(original):
        def call(*args, **kwargs):
            if next(count) == number:
                fail()
            return original(*args, **kwargs)

        return call

    for name in STEPS:
        setattr(LocalStore, name, counted(originals[name]))
    if moves:
        LocalStore.folder_moves = lambda self, name: moves
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(LocalStore, name, original)


def export_and_die(number, moves, source, destination, options):
    with failing_at(number, lambda: os.kill(os.getpid(), signal.SIGKILL), moves):
        export(source, destination, **options)


def make_repository(folder):
    """A git repository with a script that saves a checkpoint. Returns its commit."""
    folder.mkdir()
    script = "import restpoint, sys, torch\nrestpoint.save(sys.argv[1], {'model': torch.nn.Linear(2, 2)})\n"
    (folder / "train.py").write_text(script)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Train"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()


def run_script(path, *arguments):
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


def save_sharded(rank, ranks, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import restpoint

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    model = fully_shard(gpt2(seed=1), mesh=init_device_mesh("cpu", (ranks,)))
    with restpoint.Run(folder / "run", {"model": model}, progress=False) as run:
        run.advance()
    torch.distributed.destroy_process_group()
