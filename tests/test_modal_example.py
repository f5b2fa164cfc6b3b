"""The image of the Modal example, which the tests cannot build."""

import ast
import tomllib

from packaging.requirements import Requirement

from support.processes import ROOT


def test_the_image_installs_every_dependency_of_restpoint():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    nodes = ast.walk(ast.parse((ROOT / "examples/modal_app.py").read_text()))
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "uv_pip_install"
    ]
    installed = {Requirement(argument.value).name for call in calls for argument in call.args}
    assert {Requirement(text).name for text in needed} - installed == set()
