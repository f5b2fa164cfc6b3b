import shutil

import pytest

from support.cli_runs import train


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("cli") / "run", 40)


@pytest.fixture
def run(_trained, tmp_path):
    """A finished run with checkpoints at steps 10, 20, 30 and 40, for the test to change."""
    return shutil.copytree(_trained, tmp_path / "a rün")
