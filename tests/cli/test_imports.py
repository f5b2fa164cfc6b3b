"""The commands read checkpoints without importing torch."""

import subprocess
import sys

from support.checks import WRITERS, written
from support.foreign import Net


def test_the_commands_read_every_format_without_torch(tmp_path):
    for kind in WRITERS:
        written(tmp_path / kind, Net(), kind)
    script = """if True:
        import contextlib, sys
        from restpoint._cli import main
        for path in sys.argv[1:]:
            for command in (["ls", path], ["show", path], ["verify", path], ["diff", path, sys.argv[1]]):
                try:
                    main(command)
                except SystemExit as exit:
                    assert not exit.code, command
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script, *WRITERS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
