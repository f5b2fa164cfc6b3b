import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Work in a copy of the files that release 0.1.0 wrote."""
    folder = shutil.copytree(Path(__file__).parent / "frozen" / "release-0.1.0", tmp_path / "released")
    monkeypatch.chdir(folder)
    return folder
