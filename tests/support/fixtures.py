"""Fixtures that several folders share: finished runs, and the object stores' servers, with a mount and a proxy."""

import math
import os
import shutil

import pytest

import restpoint
from support import foreign as made
from support.azurite import Azurite
from support.foreign import Net
from support.gcs import GcsStub
from support.minio import Minio
from support.mounts import rclone_mount
from support.proxy import Proxy
from support.runs import write_scored_run


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    return write_scored_run(tmp_path_factory.mktemp("cli") / "run", 40)


@pytest.fixture
def run(finished_run, tmp_path):
    """A finished run with checkpoints at steps 10, 20, 30 and 40, for the test to change."""
    return shutil.copytree(finished_run, tmp_path / "a rün")


@pytest.fixture
def our_run(tmp_path):
    state = made.training_state() | {"ema": Net(1)}
    with restpoint.Run(tmp_path, state, every=1, progress=False) as run:
        for step in run.steps(3):
            made.train_net(state["model"], state["optimizer"])
            run.log(loss=[0.5, 0.4, math.nan][step - 1])
    return state


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


@pytest.fixture
def aim(monkeypatch):
    """Call it with an environment, to make that the only one that cloud clients see."""

    def at(environment):
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setenv("RESTPOINT_LEASE_SECONDS", "1.5")
    return at


@pytest.fixture
def minio(server, aim):
    aim(server.environment)
    return server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as emulator:
        yield emulator


@pytest.fixture
def azure(azurite, aim):
    aim(azurite.environment)
    return azurite


@pytest.fixture
def gcs(aim):
    with GcsStub() as stub:
        aim(stub.environment)
        yield stub


@pytest.fixture(scope="session")
def rclone(server, tmp_path_factory):
    with rclone_mount(server, tmp_path_factory.mktemp("rclone") / "mount") as point:
        yield point


@pytest.fixture
def proxy(minio, aim):
    """Stores that are made from now on go through it."""
    with Proxy(minio.port) as proxy:
        aim(proxy.environment)
        yield proxy
