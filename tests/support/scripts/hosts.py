"""Two ranks on two make-believe hosts: network namespaces with their own host names, joined by a virtual cable.

Both namespaces are new, and go with their processes. Nothing of the real host's network is touched.
"""

import ctypes
import os
import pickle
import socket
import subprocess
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import restpoint
from support.scripts import engines

_USER, _NETWORK, _HOST_NAME = 0x10000000, 0x40000000, 0x04000000
_ADDRESSES = ("10.99.0.1", "10.99.0.2")


def _unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")


def _become_first_host():
    user, group = os.getuid(), os.getgid()
    _unshare(_NETWORK | _HOST_NAME | (_USER if user else 0))
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")) if user else ():
        Path("/proc/self", name).write_text(text)


def launch(folder, ip):
    """Leave each rank's result in the folder, or else the reason why this machine makes no such namespaces."""

    def configure(command):
        subprocess.run([ip, *command.split()], check=True, capture_output=True, text=True)

    try:
        _become_first_host()
        configure("link add cable0 type veth peer name cable1")
    except (OSError, subprocess.CalledProcessError) as error:
        (folder / "forbidden").write_text(getattr(error, "stderr", None) or str(error))
        return
    ours, theirs = socket.socketpair()
    if child := os.fork():
        ours.recv(1)
        configure(f"link set cable1 netns {child}")
        ours.send(b"!")
    else:
        _unshare(_NETWORK | _HOST_NAME)
        theirs.send(b"!")
        theirs.recv(1)
    rank = int(not child)
    try:
        socket.sethostname(f"node-{rank}.invalid")
        for command in (
            "link set lo up",
            f"addr add {_ADDRESSES[rank]}/24 dev cable{rank}",
            f"link set cable{rank} up",
        ):
            configure(command)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(_rank(folder, rank)))
    except BaseException:
        traceback.print_exc()
    if child:
        os.waitpid(child, 0)
    os._exit(0)


def _rank(folder, rank):
    # Only training's own group is told of the cable, as NCCL is by NCCL_SOCKET_IFNAME.
    os.environ["GLOO_SOCKET_IFNAME"] = f"cable{rank}"
    patience = timedelta(seconds=60)
    dist.init_process_group("gloo", f"tcp://{_ADDRESSES[0]}:29500", timeout=patience, rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]
    unbroken, resumed = engines.train_and_resume(folder, "fsdp2")
    try:
        with restpoint.Run(folder / "failing", {}, progress=False) as run:
            neighbours = run._checkpointer._group.local_size
            for step in run.steps(10**9):
                if rank and step == 3:
                    raise ValueError("broken on purpose")
    except ValueError as error:
        failure = str(error)
    dist.barrier()
    return {
        "host": (socket.gethostname(), os.readlink("/proc/self/ns/net")),
        "neighbours": neighbours,
        "unbroken": unbroken,
        "resumed": resumed,
        "failure": failure,
    }
