"""An installed restpoint works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.processes import ROOT

pytestmark = pytest.mark.slow

TRAIN = """
import sys, torch, restpoint
assert restpoint.__file__.startswith(sys.prefix), restpoint.__file__
with restpoint.Run("run", {"model": torch.nn.Linear(2, 2)}, every=1) as run:
    for step in run.steps(2):
        run.log(loss=1 / step)
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed or not, in a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    shutil.copytree(ROOT / "src", copy / "src")
    call("git", "init", "--quiet", cwd=copy)
    call("git", "add", "--all", cwd=copy)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    call("git", *settings, "commit", "--quiet", "--message", "Copy", cwd=copy)
    return copy


def wheel(repository, folder):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", cwd=repository)  # By way of the sdist.
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


def sources(package):
    return {
        file.relative_to(package) for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts
    }


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_trains_and_reports(source, repository, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, command = home / "bin/python", home / "bin/restpoint"
    pip = (sys.executable, "-m", "pip", "--python", python)
    call(*pip, "install", "--no-deps", "--no-compile", source(repository, tmp_path), cwd=tmp_path)
    # Lend it the dependencies. A folder named in a .pth file has its own .pth files ignored, the editable one too.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert sources(packages / "restpoint") == sources(repository / "src/restpoint") >= {Path("py.typed")}
    call(python, "-c", TRAIN, cwd=tmp_path)
    assert json.loads(call(command, "show", "--json", "run", cwd=tmp_path))["step"] == 2
    call(python, "-m", "restpoint", "verify", "run", cwd=tmp_path)
    call(command, "report", "run", "--output", "report.html", cwd=tmp_path)
    assert "checkpoint-2" in (tmp_path / "report.html").read_text()
