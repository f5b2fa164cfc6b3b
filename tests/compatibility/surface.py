"""Describe the public surface as lines of text, one fact each. A later release may add lines, but must keep all."""

import inspect
import io
import json
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch
import typer

import restpoint
from compatibility import scenarios
from restpoint._cli import main


def signature_facts(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    # A new parameter without a default changes this line.
    yield f"{name} requires ({', '.join(one.name for one in named if one.default is one.empty)})"
    for index, one in enumerate(parameters):
        place = f" {index}" if one.kind <= one.POSITIONAL_OR_KEYWORD else ""
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name} takes {one.kind.description}{place}" + (f": {one.name}{default}" if one in named else "")


def member_facts(name, kind, members=None):
    for member in members or [member for member in dir(kind) if not member.startswith("_")]:
        if inspect.isfunction(value := getattr(kind, member)):
            yield from signature_facts(f"{name}.{member}", value)
        else:
            yield f"{name}.{member} is an attribute"


def python_facts():
    from restpoint.integrations import lightning, modal, transformers

    for module in (restpoint, restpoint.memory, lightning, modal, transformers):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            yield f"{name} is public"
            if inspect.isfunction(value):
                yield from signature_facts(name, value)
    for kind in (restpoint.Run, restpoint.Keep, restpoint.Preempted, restpoint.memory.Reduction):
        yield from signature_facts(kind.__name__, kind)
    for kind in (lightning.CheckpointIO, lightning.ExactResume, transformers.Trainer, transformers.TrainerMixin):
        yield from signature_facts(kind.__name__, kind.__init__)
    for kind in (restpoint.Run, restpoint.Checkpoint):
        yield from member_facts(kind.__name__, kind)
    yield from member_facts("Checkpoint", restpoint.Checkpoint, ["__fspath__"])
    yield from member_facts("resumable(...)", type(scenarios.loader("map", 0, scenarios.FIRST_SEED)))
    # The other methods of the integrations are hooks, which only the framework calls.
    yield from member_facts("TrainerMixin", transformers.TrainerMixin, ["train"])
    storing = ["save_checkpoint", "load_checkpoint", "remove_checkpoint"]
    yield from member_facts("CheckpointIO", lightning.CheckpointIO, storing)


def command_facts():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        main(["--help"])
    root = typer.main.get_command(call.call_args.args[0])
    for name, command in {"restpoint": root, **root.commands}.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield f"{name} requires {sum(one.required for one in command.params)} parameters"
        for index, one in enumerate(arguments):
            form = "many values" if one.nargs == -1 else "a value"
            default = "required" if one.required else f"default {one.default!r}"
            yield f"{name} argument {index} takes {form}, {default}"
        for one in (one for one in command.params if one not in arguments):
            form = "no value" if one.is_flag else "a value, repeatedly" if one.multiple else "a value"
            yield from (f"{name} {flag} takes {form}, default {one.default!r}" for flag in one.opts)


def run_command(line):
    """Return the exit code and what was printed to stdout."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main([sys.executable if word == "PYTHON" else word for word in shlex.split(line)])
        except SystemExit as ending:
            return ending.code or 0, printed.getvalue()
    raise AssertionError(f"`restpoint {line}` did not exit.")


# In order, on the frozen files and on what `add_odd_checkpoints` writes.
COMMAND_LINES = """
ls lightning --json
ls lora --json
ls odd --json
show lora --tensors --json
show trainable --json
show transformers --json
show lightning/best.ckpt --json
show head.safetensors --json
show export --json
verify lora --json
verify transformers --quick --json
verify export --json
verify head.safetensors --run --json
verify odd --json
diff lightning/best.ckpt lightning/last.ckpt --json
diff export export --json
diff before after --json
copy lora copied --json
copy ./lora copied --json
copy odd copied-odd --json
prune odd --keep 1 --dry-run --json
prune plain --keep 2 --full 1 --json
export transformers exported --no-processor --json
export trainable tried --verify --json
report lora --json
drill --json --folder drilled -- PYTHON -c 'raise SystemExit(5)' {run}
--version
--help
unknown
ls --unknown
ls ./missing --json
show lora --step 5 --json
verify lora --base other --json
prune lora --json
export transformers head.safetensors --no-processor --json
export transformers other --dtype int8 --json
drill --json -- PYTHON
""".strip().splitlines()

# Programs compare these keys' values with constants. Of the others, only the type is pinned.
FIXED_VALUES = {"name", "kind", "role", "layout", "dtype", "outcome", "action", "result", "verdict", "step", "equal"}
JSON_TYPES = {bool: "boolean", str: "string", int: "number", float: "number"}


def add_odd_checkpoints():
    """Write what fills the parts of the JSON that are empty for a healthy run."""
    for location in ("plain", "odd"):
        with restpoint.Run(location, {"model": scenarios.base()}, every=1, progress=False) as run:
            for step in run.steps(3):
                run.log(loss=1 / step)
    Path("odd/checkpoint-1/restpoint.json").write_text("{")
    damaged = Path("odd/checkpoint-3/model.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
    Path("odd/checkpoint-9").mkdir()
    Path("odd/checkpoint-9/notes.txt").write_text("mine")

    one = torch.ones(2)
    for location, tensors in {
        "before": {"same": one, "moved": one, "gone": one, "longer": one, "halved": one},
        "after": {"same": one, "moved": one * 2, "new": one, "longer": torch.ones(3), "halved": one.half()},
    }.items():
        model = torch.nn.ParameterDict({name: tensor.clone() for name, tensor in tensors.items()})
        restpoint.save(location, {"model": model})


def json_facts(value, path=""):
    """Of a null, only the key is pinned: whether it has a value can depend on the machine, as a git commit does."""
    if isinstance(value, dict):
        yield f"{path or '.'} is an object"
        for key, item in value.items():
            yield f"{path or '.'} has {key}"
            yield from json_facts(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            yield from json_facts(item, f"{path}[]")
    elif value is not None and path.rpartition(".")[2] in FIXED_VALUES:
        yield f"{path} = {json.dumps(value)}"
    elif value is not None:
        yield f"{path} is a {JSON_TYPES[type(value)]}"


def output_facts():
    """Run the commands in the current folder, which must be a copy of the frozen files."""
    add_odd_checkpoints()
    for line in COMMAND_LINES:
        code, printed = run_command(line)
        yield f"{line}: exits with {code}"
        if "--json" in line:
            facts = json_facts(json.loads(printed)) if printed else ["prints nothing"]
            yield from (f"{line}: {fact}" for fact in facts)


PARTS = {"python": python_facts, "commands": command_facts, "output": output_facts}
