"""Parses and prints `restpoint export`."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits, output
from restpoint._cli.options import Json, StepOption, chosen_step
from restpoint._errors import UsageError
from restpoint._progress import byte_bar

if TYPE_CHECKING:
    from restpoint._export.smoke_test import SmokeTest


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A checkpoint in any format, or a run.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The folder to make: a path or a URL.")],
    step: StepOption = None,
    base: Annotated[
        str | None,
        _option(
            "--base", "SOURCE", "The model that supplies what the checkpoint lacks. By default, its recorded base."
        ),
    ] = None,
    revision: Annotated[
        str | None, _option("--revision", "REV", "The base's branch, tag or commit on the Hub.")
    ] = None,
    weights: Annotated[
        str | None,
        _option("--weights", "NAME", "The weight set, or a top-level child of one. By default the EMA, if any."),
    ] = None,
    component: Annotated[
        str | None, _option("--component", "NAME", "The part of a pipeline to replace. By default, found by its names.")
    ] = None,
    rename: Annotated[
        list[str] | None, _option("--rename", "OLD=NEW", "Replace a prefix of the tensors' names.")
    ] = None,
    dtype: Annotated[
        str | None, _option("--dtype", "TYPE", "Cast floats to bfloat16, float16, float32 or float64.")
    ] = None,
    max_shard_size: Annotated[
        str, _option("--max-shard-size", "SIZE", "The largest file of weights. By default 5GB.")
    ] = "5GB",
    merge: Annotated[bool, _option("--merge", None, "Merge an adapter or a head into its base.")] = False,
    average: Annotated[
        int | None, _option("--average", "N", "Export the mean of the N checkpoints that --step ranks first.")
    ] = None,
    average_with: Annotated[
        list[str] | None, _option("--average-with", "SOURCE", "Export the mean of the source and this one. Repeatable.")
    ] = None,
    average_weights: Annotated[
        str | None, _option("--average-weights", "W,W", "Each checkpoint's weight in the mean, in their order.")
    ] = None,
    hub_names: Annotated[
        bool, _option("--hub-names", None, "Ship the tensor names and shapes that save_pretrained writes.")
    ] = False,
    processor: Annotated[
        str | None, _option("--processor", "SOURCE", "The tokenizer or processor, if the checkpoint has none.")
    ] = None,
    no_processor: Annotated[bool, _option("--no-processor", None, "Ship no tokenizer or processor.")] = False,
    bundle: Annotated[
        list[str] | None, _option("--bundle", "NAME=SOURCE", "Copy a frozen part into the folder NAME.")
    ] = None,
    bundle_keys: Annotated[
        list[str] | None,
        _option("--bundle-keys", "NAME=KEY,KEY", "Add these keys of its source's root config to a bundle's."),
    ] = None,
    bundle_into: Annotated[
        list[str] | None,
        _option("--bundle-into", "NAME:OLD=NEW", "Put a bundle's tensors OLD* among the weights, as NEW*."),
    ] = None,
    without: Annotated[
        list[str] | None, _option("--without", "NAME", "Leave out a component, bundle, module, file or folder.")
    ] = None,
    config: Annotated[
        str | None, _option("--config", "SOURCE", "The config to ship, in place of the checkpoint's or the base's.")
    ] = None,
    edits: Annotated[
        list[str] | None, _option("--set", "KEY.PATH=VALUE", "Edit the config. VALUE is JSON, or else text.")
    ] = None,
    config_only: Annotated[bool, _option("--config-only", None, "Write no weights.")] = False,
    overwrite: Annotated[bool, _option("--overwrite", None, "Replace an earlier export, and keep your files.")] = False,
    verify: Annotated[bool, _option("--verify", None, "Run the export, and compare it with its source.")] = False,
    device: Annotated[
        str | None, _option("--device", "DEVICE", "The device for --verify. By default a GPU, if any.")
    ] = None,
    trust_remote_code: Annotated[
        bool, _option("--trust-remote-code", None, "Let --verify run the model's own code.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Turn a checkpoint into a folder that is ready to ship.

    A SOURCE is a path, a URL, or a Hub id as org/name@revision:subfolder.
    """
    from restpoint._export import job
    from restpoint._ops.export import export

    for text in (*(rename or ()), *(edits or ())):
        _require_utf8(text)
    if average is not None and average_with:
        raise UsageError("--average chooses among a run's checkpoints, and --average-with names others. Give one.")
    keys = _pairs("--bundle-keys", "NAME=KEY,KEY", bundle_keys)
    try:
        exported = export(
            source,
            destination,
            step=chosen_step(step),
            progress=byte_bar,
            base=base,
            revision=revision,
            weights=weights,
            component=component,
            rename=_pairs("--rename", "OLD=NEW", rename),
            dtype=dtype,
            max_shard_size=max_shard_size,
            merge=merge,
            average=average_with or average,
            average_weights=_numbers(average_weights),
            hub_names=hub_names,
            processor=processor,
            no_processor=no_processor,
            bundle=_pairs("--bundle", "NAME=SOURCE", bundle),
            bundle_keys={name: text.split(",") for name, text in keys.items()},
            bundle_into=_inlined_bundles(bundle_into),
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
            output.print_json({"location": None, **_smoke_test_json(error.smoke_test)})
        else:
            _print_smoke_test(error.smoke_test)
        raise
    smoke_test = exported.smoke_test
    if as_json:
        facts = {"tensors": exported.summary.tensors, "bytes": exported.summary.bytes, "files": exported.files}
        shown = {"location": exported.location, **facts, "provenance": exported.provenance}
        output.print_json(shown | (_smoke_test_json(smoke_test) if smoke_test else {}))
    else:
        output.line(job.describe(exported))
        if smoke_test:
            _print_smoke_test(smoke_test)
    if smoke_test and not smoke_test.ran:
        raise typer.Exit(exits.NOT_CHECKED)


def _require_utf8(text: str) -> None:
    """Refuse an argument with bytes that the terminal's encoding lacks, since it is bound for a JSON file."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{text} is not valid text, so it cannot be written into an export.") from None


def _numbers(text: str | None) -> list[float] | None:
    """Parse --average-weights."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"--average-weights takes numbers with commas between them, not {text}.") from None


def _pairs(flag: str, form: str, texts: Iterable[str] | None) -> dict[str, str]:
    """Parse the values of a repeated KEY=VALUE option. `form` is how the error spells them."""
    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"{flag} takes {form}, not {text}.")
        if key in pairs:
            raise UsageError(f"{flag} is given twice for {key}.")
        pairs[key] = value
    return pairs


def _inlined_bundles(texts: Iterable[str] | None) -> dict[str, tuple[str, str]]:
    """Parse --bundle-into: for each bundle, the prefix of its tensors and the prefix that replaces it."""
    prefixes = {}
    for text, new in _pairs("--bundle-into", "NAME:OLD=NEW", texts).items():
        name, colon, old = text.partition(":")
        if not colon:
            raise UsageError(f"--bundle-into takes NAME:OLD=NEW, not {text}={new}.")
        if name in prefixes:
            raise UsageError(f"--bundle-into is given twice for {name}.")
        prefixes[name] = (old, new)
    return prefixes


def _value(text: str) -> Any:
    """Parse a value of --set. Python's spellings count too, since the text "False" would be a true setting."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _smoke_test_json(smoke_test: "SmokeTest") -> dict[str, Any]:
    return {
        "checks": output.checks_json(smoke_test.checks),
        "sample": smoke_test.sample,
        "sample_path": smoke_test.sample_path,
    }


def _print_smoke_test(smoke_test: "SmokeTest") -> None:
    output.print_checks(smoke_test.checks)
    if smoke_test.sample is not None:
        output.line(output.Styled(f"Sample, in {smoke_test.sample_path}:", "bold"))
        output.line(smoke_test.sample)
