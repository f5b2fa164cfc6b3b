import random

import numpy as np
import pytest

from support.mirrors import Gate, contents, logged
from support.training import train


def seed():
    """A checkpoint holds these RNGs too, and whatever ran earlier may have drawn from them."""
    random.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def seeded():
    seed()


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "0.2")
    return tmp_path / "mirror"


@pytest.fixture
def gate(mirror, monkeypatch):
    gate = Gate(monkeypatch, mirror)
    yield gate
    gate.let_pass()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The checkpoints and the metrics of six steps without a mirror."""
    location = tmp_path_factory.mktemp("unbroken")
    seed()
    train(location, 6, every=1)
    return contents(location), logged(location)
