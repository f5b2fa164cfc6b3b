"""The options of an export, and how messages name them to a Python caller and on the command line."""

import pytest

import restpoint
from support.cli import cli
from support.exports import export, provenance


@pytest.mark.parametrize(
    ("options", "flags", "keyword", "flag"),
    [
        ({"merge": True}, ["--merge"], "Give base=.", "Give --base."),
        ({"revision": "main"}, ["--revision", "main"], "Give base= too", "Give --base too"),
        ({"weights": "nope"}, ["--weights", "nope"], "with weights=:", "with --weights:"),
        ({"without": ["vae"]}, ["--without", "vae"], "without=['vae']:", "--without vae:"),
        ({"max_shard_size": "0"}, ["--max-shard-size", "0"], "max_shard_size= must", "--max-shard-size must"),
    ],
)
def test_a_message_names_an_option_as_the_caller_spells_it(options, flags, keyword, flag, weights_file, out):
    assert flag in cli("export", weights_file, out, *flags).err
    with pytest.raises((restpoint.CheckpointError, ValueError)) as raised:
        restpoint.open(weights_file).export(out, **options)
    assert keyword in str(raised.value)
    assert " --" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bsae": "gpt2"}, "no option 'bsae'"),
        ({"rename": ["a"]}, "takes a dict"),
        ({"without": "vae"}, "list of names"),
    ],
)
def test_an_unknown_keyword_or_a_wrong_type_is_a_type_error(options, words, weights_file, out):
    with pytest.raises(TypeError, match=words):
        restpoint.open(weights_file).export(out, **options)
    assert not out.exists()


def test_the_provenance_lists_the_options_that_shape_the_files(weights_file, base, out):
    export(weights_file, out, config=base, processor=base, dtype="bf16", max_shard_size="1MB")
    assert provenance(out)["processor"]["from"] == "--processor"
    assert provenance(out)["options"] == {
        "component": None,
        "rename": {},
        "dtype": "bfloat16",
        "max_shard_size": 1_000_000,
        "merge": False,
        "hub_names": False,
        "no_processor": False,
        "bundle_keys": {},
        "bundle_into": {},
        "without": [],
        "config": "<given>",
        "set": {},
        "config_only": False,
    }
