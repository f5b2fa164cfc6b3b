"""Turns a page of the manual into one script.

Its ```python blocks share a namespace, and its ```bash blocks their variables and folder; all run in the page's order.
The line before a block may be `<!-- not run -->`, or `<!-- file: NAME -->` to save the block under that name instead.
"""

import re
import subprocess
import textwrap
from pathlib import Path

FENCE = re.compile(r"^( *)(`{3,})([^\n`]*)\n(.*?)^\1\2 *$", re.MULTILINE | re.DOTALL)


def as_script(text, shell_state):
    """Each line of Python keeps its number, so that a traceback points into the page."""
    lines = [""] * (text.count("\n") + 1)
    for block in FENCE.finditer(text):
        language, body = block[3].strip(), textwrap.dedent(block[4])
        fence = text.count("\n", 0, block.start())
        mark = text[: block.start()].rstrip().rpartition("\n")[2].strip()
        if mark == "<!-- not run -->":
            continue
        if saved := re.fullmatch(r"<!-- file: (\S+) -->", mark):
            lines[fence] = _call("save", saved[1], body)
        elif language == "bash":
            lines[fence] = _call("bash", body, str(shell_state))
        elif language == "python":
            lines[fence + 1 : fence + 1 + body.count("\n")] = body.split("\n")[:-1]
    return "\n".join(lines)


def _call(function, *arguments):
    return f"if __name__ == '__main__': __import__('support.pages').pages.{function}(*{arguments!r})"


def save(name, body):
    Path(name).write_text(body)


def bash(body, state):
    script = f'set -aeo pipefail\n[ ! -f "$1" ] || . "$1"\n{body}\n{{ export -p; printf "cd %q" "$PWD"; }} > "$1"'
    subprocess.run(["bash", "-c", script, "page", state], check=True)
