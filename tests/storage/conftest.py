import os

import pytest

from support.storage_minio import Minio
from support.storage_mounts import rclone_mount
from support.storage_proxy import Proxy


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
def rclone(server, tmp_path_factory):
    with rclone_mount(server, tmp_path_factory.mktemp("rclone") / "mount") as point:
        yield point


@pytest.fixture
def proxy(minio, aim):
    """Stores that are made from now on go through it."""
    with Proxy(minio.port) as proxy:
        aim(proxy.environment)
        yield proxy
