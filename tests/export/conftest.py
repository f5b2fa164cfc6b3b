import pytest

from support import models


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny GPT-2 with its tokenizer."""
    return models.publish(models.gpt2(), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def weights_file(tmp_path_factory):
    """The file that torch.save makes of the same model with other weights."""
    return models.saved(models.gpt2(seed=1), tmp_path_factory.mktemp("trained") / "last.pt")


@pytest.fixture(scope="session")
def inpainting(tmp_path_factory):
    return models.publish(models.pipeline(9), tmp_path_factory.mktemp("inpainting"), None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
