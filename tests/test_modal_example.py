"""The image of the Modal example, which the tests cannot build."""

import ast
from importlib.metadata import requires

from packaging.requirements import Requirement

from support.processes import ROOT


def test_the_image_installs_every_dependency_of_restpoint():
    needed = [text for text in requires("restpoint") if "extra ==" not in text]
    nodes = ast.walk(ast.parse((ROOT / "examples/modal_app.py").read_text()))
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "uv_pip_install"
    ]
    installed = {Requirement(argument.value).name for call in calls for argument in call.args}
    assert {Requirement(text).name for text in needed} - installed == set()
