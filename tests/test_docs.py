"""The manual works as written. support/pages.py says how a page is run."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.pages import FENCE, as_script
from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def name(page):
    return str(page.relative_to(ROOT))


def run_page(text, tmp_path):
    folder, script = tmp_path / "empty", tmp_path / "page.py"
    folder.mkdir()
    script.write_text(as_script(text, tmp_path / "shell"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if as_script(page.read_text(), "").strip()], ids=name)
def test_page_runs(page, tmp_path):
    done = run_page(page.read_text(), tmp_path)
    assert done.returncode == 0, f"page.py has the line numbers of {name(page)}:\n{done.stdout[-6000:]}"


def test_blocks_run_in_order_and_a_failing_one_fails_the_page(tmp_path):
    blocks = [
        "```python\nword = 'one'\n```",
        "```bash\nWORD=two\n```",
        "<!-- not run -->\n```bash\nexit 1\n```",
        "<!-- file: three.py -->\n```python\nprint('three')\n```",
        "```python\nprint(word, flush=True)\n```",
        "```bash\necho $WORD\npython three.py\nfalse\necho four\n```",
    ]
    done = run_page("\n\n".join(blocks), tmp_path)
    assert done.stdout.startswith("one\ntwo\nthree\nTraceback")
    assert done.returncode == 1


def anchors(page):
    headings = re.findall(r"^#+ +(.+?) *$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for target in re.findall(r"""(?:\]\(|\b(?:src|href)=")([^)\s"]+)""", prose):
        if not re.match(r"[a-z]+:", target):
            file, _, anchor = unquote(target).partition("#")
            yield target, (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    broken = [
        target
        for target, file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {file for _, file, _ in links(PAGES[0])}
    assert [name(page) for page in PAGES[1:] if page.resolve() not in linked] == []
