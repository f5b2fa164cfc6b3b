"""What every command shares: exit codes, errors, colour, progress and imports."""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

import restpoint
from restpoint._cli import COMMANDS, main
from restpoint._cli.output import table
from restpoint._export import ExportOptions
from support.cli import cli
from support.processes import ROOT, TIMEOUT, restpoint_command
from support.runs import ANSI, write_scored_run


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "restpoint", *map(str, arguments)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment | variables):
        os.close(theirs)
        output = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode()


def test_help_names_every_command_and_the_version_is_the_packages():
    assert re.findall(r"^  (\w+)  ", cli("--help").out, re.MULTILINE) == list(COMMANDS)
    assert cli("--version").out == f"restpoint {restpoint.__version__}\n"
    assert cli("no-such-command").code == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_in_the_manual(command):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    options = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", cli(command, "--help").out, re.MULTILINE)) - {"--help"}
    assert options
    assert [option for option in options if option not in manual] == []


@pytest.mark.parametrize("command", [["ls"], ["show"], ["verify"], ["diff", "."], ["prune", "--keep", 1], ["report"]])
def test_nothing_found_is_2_and_creates_nothing(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli(command[0], tmp_path / "nowhere", *command[1:])
    assert (done.code, done.out) == (2, "")
    assert "nowhere" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["show", "verify"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (b"<!DOCTYPE html>", "web page")],
)
def test_a_failed_download_is_1_with_its_file_and_cause(command, content, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    done = cli(command, tmp_path / "model.safetensors")
    assert done.code == 1
    assert "model.safetensors" in done.out + done.err
    assert cause in done.out + done.err


@pytest.mark.parametrize("kind", [KeyError, ValueError])
def test_a_bug_is_one_message_unless_a_traceback_is_asked_for(kind, monkeypatch, capsys):
    def broken(location):
        raise kind("inside restpoint")

    monkeypatch.setattr("restpoint._ops.ls.find", broken)
    with pytest.raises(SystemExit, match="1"):
        main(["ls"])
    assert f"unexpected {kind.__name__}" in capsys.readouterr().err
    monkeypatch.setenv("RESTPOINT_TRACEBACK", "1")
    with pytest.raises(kind):
        main(["ls"])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ls ftp://host/run", "no store for ftp://"),
        ("ls s3:/bucket/run", "lost a slash"),
        ("show RUN --step best", "lowest:METRIC"),
        ("verify RUN --base model", "only apply with --run"),
        ("diff RUN RUN --weights a --weights b --weights c", "Give --weights once"),
        ("prune RUN --lowest loss=none", "METRIC=N"),
        ("copy RUN RUN", "is the source itself"),
        ("report RUN --output page.txt", "--output names"),
        ("drill true", "needs {run}"),
        ("export RUN out --dtype int8", "cannot be cast"),
        ("export RUN out --max-shard-size large", "'large'"),
        ("export RUN out --processor RUN --no-processor", "--processor and --no-processor"),
        ("export RUN out --revision main", "--revision"),
        ("export RUN out --set size=1", "--set"),
        ("export RUN out --rename =\udcff", "not valid text"),
        ("export RUN out --rename old", "OLD=NEW"),
        ("export RUN out --bundle a=RUN --bundle-into a:x=y --bundle-into a:z=y", "given twice for a"),
    ],
)
def test_wrong_usage_is_2_and_names_its_cause(command, cause, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli(*(word.replace("RUN", str(run)) for word in command.split()))
    assert (done.code, done.out) == (2, "")
    assert cause in done.err
    assert list(tmp_path.iterdir()) == [run]


def test_python_is_told_keywords_even_after_a_command_was_told_flags(run, tmp_path):
    assert "--config-only" in cli("export", run, tmp_path / "out", "--config-only", "--verify").err
    with pytest.raises(ValueError, match="config_only=True"):
        restpoint.open(run).export(tmp_path / "out", config_only=True, verify=True)


def test_export_has_one_flag_for_each_keyword():
    flags = set(re.findall(r"^  --([\w-]+)", cli("export", "--help").out, re.MULTILINE)) - {"step", "json"}
    flags.remove("average-with")  # In Python, `average` takes the sources too.
    assert {flag.replace("-", "_") for flag in flags} == set(ExportOptions.__annotations__)


def test_columns_line_up_after_wide_and_combining_characters(capsys):
    table(None, [["損失", "x"], ["e\u0301", "y"], ["loss", "z"]])
    assert capsys.readouterr().out.splitlines() == ["損失  x", "e\u0301     y", "loss  z"]


def test_reading_commands_import_no_torch(run, tmp_path):
    commands = [["ls", run], ["show", run], ["verify", run], ["diff", run, run], ["prune", run, "--keep", 1]]
    commands += [["report", run, "-o", tmp_path / "page.html"], ["--help"]]
    script = f"""
import sys
from restpoint._cli import main
for command in {[[str(word) for word in command] for command in commands]!r}:
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code, command
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIMEOUT)


def test_colour_and_progress_are_for_terminals(run):
    coloured, plain = on_a_terminal("verify", run), on_a_terminal("verify", run, NO_COLOR="1")
    assert "\x1b[32mpassed" in coloured
    assert "verify:   0%" in plain
    assert "\x1b" not in plain
    piped = restpoint_command("verify", run)
    assert (piped.returncode, piped.stderr) == (0, "")
    assert "\x1b" not in piped.stdout


def test_names_stay_text(tmp_path):
    run = write_scored_run(tmp_path / ANSI, 10, metrics=lambda step: {ANSI: 1.0})
    for arguments in (["ls", run], ["show", run], ["verify", run], ["show", run, "--step", 5]):
        done = cli(*arguments)
        assert r"\x1b[31m[bold]red\x07" in done.out + done.err
        assert "\x1b" not in done.out + done.err
    assert cli("ls", run, "--json").json["checkpoints"][0]["metrics"] == {ANSI: 1.0}


def test_an_ascii_terminal_and_a_closed_pipe_raise_nothing(run):
    assert r"a r\xfcn" in restpoint_command("show", run, env={**os.environ, "PYTHONIOENCODING": "ascii"}).stdout
    reading, writing = os.pipe()
    os.close(reading)
    for flags in ([], ["--json"]):
        command = [sys.executable, "-m", "restpoint", "ls", run, *flags]
        assert subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=TIMEOUT).stderr == b""
    os.close(writing)
