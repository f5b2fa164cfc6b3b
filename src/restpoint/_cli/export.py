"""restpoint export"""

import json
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits, output
from restpoint._cli.options import Json, StepOption, chosen_step

if TYPE_CHECKING:
    from restpoint._export.smoke_test import SmokeTest


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def export(
    source: Annotated[str, typer.Argument(help="A checkpoint in any format that restpoint reads, or a run.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The folder to make: a path or a URL.")],
    step: StepOption = None,
    base: Annotated[
        str | None, _option("--base", "SOURCE", "What the checkpoint lacks. By default, the base that it recorded.")
    ] = None,
    revision: Annotated[
        str | None, _option("--revision", "REV", "The base's branch, tag or commit on the Hub.")
    ] = None,
    weights: Annotated[
        str | None, _option("--weights", "NAME", "Which set of weights. By default EMA, if there is one.")
    ] = None,
    component: Annotated[
        str | None, _option("--component", "NAME", "The part of a pipeline to replace. By default, found by its names.")
    ] = None,
    rename: Annotated[list[str] | None, _option("--rename", "OLD=NEW", "Change a leading prefix of names.")] = None,
    dtype: Annotated[
        str | None, _option("--dtype", "TYPE", "Cast floats to bfloat16, float16, float32 or float64.")
    ] = None,
    max_shard_size: Annotated[
        str, _option("--max-shard-size", "SIZE", "The largest file of weights. By default 5GB.")
    ] = "5GB",
    merge: Annotated[bool, _option("--merge", None, "Merge an adapter or a head into its base.")] = False,
    processor: Annotated[
        str | None, _option("--processor", "SOURCE", "The tokenizer or processor, if the checkpoint has none.")
    ] = None,
    no_processor: Annotated[bool, _option("--no-processor", None, "Ship no tokenizer or processor.")] = False,
    bundle: Annotated[
        list[str] | None, _option("--bundle", "NAME=SOURCE", "Copy a frozen part into the folder NAME.")
    ] = None,
    bundle_keys: Annotated[
        list[str] | None, _option("--bundle-keys", "NAME=KEY,KEY", "Complete its config from its source's root config.")
    ] = None,
    bundle_into: Annotated[
        list[str] | None, _option("--bundle-into", "NAME:OLD=NEW", "Put its tensors OLD* among the weights, as NEW*.")
    ] = None,
    without: Annotated[
        list[str] | None, _option("--without", "NAME", "Leave out a component, bundle or module.")
    ] = None,
    config: Annotated[
        str | None, _option("--config", "SOURCE", "The config to ship, in place of the checkpoint's or the base's.")
    ] = None,
    edits: Annotated[
        list[str] | None, _option("--set", "KEY.PATH=VALUE", "Edit the config. VALUE is JSON, or else text.")
    ] = None,
    config_only: Annotated[bool, _option("--config-only", None, "Write no weights.")] = False,
    overwrite: Annotated[bool, _option("--overwrite", None, "Replace an earlier export, and keep your files.")] = False,
    verify: Annotated[bool, _option("--verify", None, "Load and run it offline before it is published.")] = False,
    device: Annotated[str | None, _option("--device", "DEVICE", "For --verify. By default a GPU, if any.")] = None,
    trust_remote_code: Annotated[
        bool, _option("--trust-remote-code", None, "Let --verify run the model's own code.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Turn a checkpoint into a folder that is ready to ship.

    A SOURCE is a path, a URL, or a Hub id as org/name@revision:subfolder.
    """
    from restpoint._export import job
    from restpoint._foreign.locate import open_reader

    grafts = {}
    for text, new in _pairs("--bundle-into", "NAME:OLD=NEW", bundle_into).items():
        name, colon, old = text.partition(":")
        if not colon:
            raise ValueError(f"--bundle-into takes NAME:OLD=NEW, not {text}={new}.")
        grafts[name] = (old, new)
    keys = _pairs("--bundle-keys", "NAME=KEY,KEY", bundle_keys)
    try:
        exported = job.export(
            open_reader(source, step=chosen_step(step)),
            destination,
            watch=partial(output.progress, "Exporting"),
            base=base,
            revision=revision,
            weights=weights,
            component=component,
            rename=_pairs("--rename", "OLD=NEW", rename),
            dtype=dtype,
            max_shard_size=max_shard_size,
            merge=merge,
            processor=processor,
            no_processor=no_processor,
            bundle=_pairs("--bundle", "NAME=SOURCE", bundle),
            bundle_keys={name: text.split(",") for name, text in keys.items()},
            bundle_into=grafts,
            without=without or (),
            config=config,
            set={path: _value(text) for path, text in _pairs("--set", "KEY.PATH=VALUE", edits).items()},
            config_only=config_only,
            overwrite=overwrite,
            verify=verify,
            device=device,
            trust_remote_code=trust_remote_code,
        )
    except job.FailedSmokeTestError as error:
        if as_json:
            output.print_json({"location": None, **vars(error.trial)})
        else:
            _show(error.trial)
        raise
    trial = exported.trial
    if as_json:
        facts = {"tensors": exported.summary.tensors, "bytes": exported.summary.bytes, "files": exported.files}
        shown = {"location": exported.location, **facts, "provenance": exported.provenance}
        output.print_json(shown | (vars(trial) if trial else {}))
    else:
        output.line(job.describe(exported))
        if trial:
            _show(trial)
    if trial and any(check.outcome == "not checked" for check in trial.checks):
        raise typer.Exit(exits.NOT_CHECKED)


def _pairs(flag: str, form: str, texts: Iterable[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise ValueError(f"{flag} takes {form}, not {text}.")
        if key in pairs:
            raise ValueError(f"{flag} is given twice for {key}.")
        pairs[key] = value
    return pairs


def _value(text: str) -> Any:
    """Python's spellings count too: as the text "False", a setting would be true."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _show(trial: "SmokeTest") -> None:
    output.print_checks(trial.checks)
    if trial.sample is not None:
        output.line(output.Styled(f"Sample, in {trial.sample_path}:", "bold"))
        output.line(trial.sample)
