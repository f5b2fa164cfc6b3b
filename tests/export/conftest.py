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


@pytest.fixture
def verified(monkeypatch, tmp_path_factory):
    """Export with `verify`, and return the comparison's check. The child's code runs here, to save its imports."""
    from restpoint._export.smoke_child import stages
    from restpoint._export.smoke_test import SmokeTest
    from restpoint._format.reader import Check
    from support.exports import export

    def ask(request, scratch):
        *_, found = stages(request)
        return SmokeTest([Check(*check) for check in found.checks], found.sample, found.sample_path)

    def run(source, destination, **options):
        checks = export(source, destination, verify=True, **options).smoke_test.checks
        return next(check for check in checks if check.name == "same outputs")

    monkeypatch.setattr("restpoint._export.smoke_test._ask_child", ask)
    monkeypatch.setattr("gc.collect", lambda: 0)  # It frees a large model in the child, and takes a second here.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("scratch")))
    return run
