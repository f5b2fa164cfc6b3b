"""The image of the Modal example, which the tests cannot build."""

import ast
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.processes import ROOT


def project(requirement):
    return canonicalize_name(Requirement(requirement).name)


def test_the_image_installs_every_dependency_of_restpoint():
    needed = [text for text in requires("restpoint") if "extra ==" not in text]
    nodes = ast.walk(ast.parse((ROOT / "examples/modal_app.py").read_text()))
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "uv_pip_install"
    ]
    installed = {project(argument.value) for call in calls for argument in call.args}
    assert set(map(project, needed)) - installed == set()
