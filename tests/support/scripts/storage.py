"""What the storage tests run, in this process or in a child."""

import os
import signal
from unittest.mock import Mock

import pytest
import torch

import restpoint
from restpoint._stores import store_at
from support.minio import use_environment

LEASE = 1.5


def settle(environment):
    """A child has the fork server's environment, not the test's."""
    use_environment(environment or {})
    os.environ["RESTPOINT_LEASE_SECONDS"] = str(LEASE)


def hold_lease(environment, url, pipe):
    settle(environment)
    claim = store_at(url).acquire_lock("lock", "the run")
    pipe.send("holding")
    pipe.recv()
    with pytest.raises(restpoint.BusyError) as raised:
        claim.check()
    claim.release(remove=True)
    pipe.send(str(raised.value))


def list_after_fork(environment, url):
    settle(environment)
    store_at(url).list()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    signal.alarm(60)
    try:
        store_at(url).list()
    except restpoint.StorageError as error:
        os._exit(0 if "forked" in str(error) else 1)
    os._exit(1)


def write_slowly_on_volume(path, pipe):
    """One rank of a container, which stands in the middle of a file until it is told to go on."""
    from restpoint.integrations.modal import on_volume

    def chunks():
        yield b"a"
        pipe.send("writing")
        pipe.recv()
        yield b"b"

    on_volume(Mock(), path).write("file", 2, chunks())


def new_state(width=8, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 2))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}


def take_step(state):
    model, optimizer = state["model"], state["optimizer"]
    loss = model(torch.randn(4, model[0].in_features)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def unbroken(total, width=8):
    """The weights after so many steps, with no restpoint involved."""
    state = new_state(width)
    for _ in range(total):
        take_step(state)
    return state["model"].state_dict()


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in expected)


def resume_and_train(location, total, *, width=8, each=lambda run, step: None, **options):
    """The weights at the end, and the step that it resumed from."""
    state = new_state(width)
    with restpoint.Run(location, state, **{"every": 2, "progress": False, "signals": False} | options) as run:
        first = run.step
        for step in run.steps(total):
            each(run, step)
            run.log(loss=take_step(state))
    return state["model"].state_dict(), first


def die_before(ending, method="publish"):
    """Be killed just before a key with this ending is published, written or deleted, on any store."""
    from restpoint._stores.cloud import CloudStore
    from restpoint._stores.local import LocalStore

    for kind in (CloudStore, LocalStore):

        def call(store, key, *arguments, real=getattr(kind, method), **options):  # noqa: B008
            if store.locate(key).endswith(ending):
                os.kill(os.getpid(), signal.SIGKILL)
            return real(store, key, *arguments, **options)

        setattr(kind, method, call)


def train_until_killed(environment, location, total, ending, method="publish", **options):
    settle(environment)
    die_before(ending, method)
    resume_and_train(location, total, **options)


def race(environment, location, total, barrier, results):
    """The winner keeps the run until the loser has given up."""
    settle(environment)
    barrier.wait()
    try:
        resume_and_train(location, total, each=lambda run, step: step == 1 and barrier.wait())
        results.put("trained")
    except restpoint.BusyError:
        barrier.wait()
        results.put("busy")


def train_and_freeze(environment, location, ending, pipe):
    """Freeze, as a paused machine does, after step 4 and after the very last check before a key is published."""
    from restpoint._stores.bucket import Bucket

    settle(environment)
    real, armed = Bucket.put_if, []

    def put_if(bucket, path, *args, **options):
        if armed == [4] and path.endswith(ending):
            armed.clear()
            pipe.send("freezing")
            signal.raise_signal(signal.SIGSTOP)
        return real(bucket, path, *args, **options)

    Bucket.put_if = put_if
    with pytest.raises(restpoint.BusyError, match="taken over"):
        resume_and_train(location, 1000, keep=1, on_commit=lambda checkpoint: checkpoint.step == 4 and armed.append(4))


def sharded_rank(environment, rendezvous, rank, location, total):
    """One of two ranks, each with 32 MiB of a weight."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    settle(environment)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    own = torch.zeros(2048, 4096)
    model = torch.nn.ParameterDict({"weight": DTensor.from_local(own, init_device_mesh("cpu", (2,)), [Shard(0)])})
    with restpoint.Run(location, {"model": model}, progress=False, signals=False) as run:
        for _ in run.steps(total):
            own += rank + 1
    assert own.unique().tolist() == [total * (rank + 1)]
    dist.destroy_process_group()
