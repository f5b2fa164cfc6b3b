import shutil

import pytest

from support import frozen_shards


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """The checkpoints that other tools once wrote. Copy one before you change it."""
    return frozen_shards.unpack(tmp_path_factory.mktemp("frozen"))


@pytest.fixture
def copy_of(frozen, tmp_path):
    return lambda name: shutil.copytree(frozen / name, tmp_path / name)
