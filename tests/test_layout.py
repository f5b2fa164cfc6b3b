"""The rules of the source's layout that import-linter cannot hold."""

import ast
import re
from collections import defaultdict

from support.processes import ROOT

SOURCE = ROOT / "src/restpoint"


def defined_types(path):
    """Classes, and aliases that are spelled like one."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name.lstrip("_")
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            name = target.id.lstrip("_")
            if name[:1].isupper() and not name.isupper() and "TypeVar" not in ast.dump(node):
                yield name


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for name in defined_types(path):
            homes[name].append(str(path.relative_to(SOURCE)))
    assert "Checkpointer" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_development_page_names_every_package_and_only_files_that_exist():
    page = (ROOT / "docs/development.md").read_text()
    packages = [path.parent.name for path in SOURCE.glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}`" not in page] == []
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert "_run/checkpointer.py" in files
    assert [name for name in files if not ((SOURCE / name).exists() or (ROOT / name).exists())] == []
