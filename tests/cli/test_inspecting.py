"""ls, show, verify and diff."""

import argparse
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import restpoint
from support.cli import cli
from support.files import flip_bit
from support.runs import ANSI, small_model, write_scored_run


def words(done):
    return [line.split() for line in done.out.splitlines()]


def test_ls_lists_oldest_first_with_metrics_and_sizes(run):
    rows = words(cli("ls", f"{run}/"))
    assert rows[0] == ["name", "step", "saved", "size", "loss"]
    assert [(row[0], row[6]) for row in rows[1:3]] == [("checkpoint-10", "1.5000"), ("checkpoint-20", "0.5000")]
    assert rows[4][-1] == "finished"
    listed = cli("ls", run, "--json").json["checkpoints"]
    assert [row["step"] for row in listed] == [10, 20, 30, 40]
    files = [file for file in (run / "checkpoint-10").rglob("*") if file.is_file() and file.name != "restpoint.json"]
    assert listed[0]["file_bytes"] == sum(file.stat().st_size for file in files)


def test_ls_accounts_for_what_is_odd(run):
    (run / "checkpoint-10").rename(run / "checkpoint-best")
    (run / "checkpoint-20/restpoint.json").write_text("{")
    (run / "checkpoint-30/restpoint.json").unlink()
    done = cli("ls", run)
    assert done.code == 0
    assert "not in the run's sequence" in done.out
    assert "checkpoint-20 cannot be read" in done.out
    assert "checkpoint-30 has no manifest" in done.out
    for name in ("checkpoint-best", "checkpoint-30", "checkpoint-40"):
        shutil.rmtree(run / name)
    assert cli("ls", run).code == 1


def test_json_is_strict_when_a_metric_is_nan(tmp_path):
    run = write_scored_run(tmp_path, 10, metrics=lambda step: {"loss": math.nan})
    assert cli("show", run, "--json").json["metrics"] == {"loss": "nan"}


@pytest.mark.parametrize(("step", "expected"), [("10", 10), ("latest", 40), ("lowest:loss", 20), ("highest:loss", 40)])
def test_show_picks_a_step(run, step, expected):
    facts = cli("show", run, "--step", step, "--json").json
    assert (facts["kind"], facts["step"]) == ("checkpoint", expected)


@pytest.mark.parametrize("step", ["15", "best", "lowest:accuracy"])
def test_show_refuses_a_step_that_is_not_there(run, step):
    assert cli("show", run, "--step", step).code == 2


def test_show_lists_entries_and_tensors(run):
    rows = words(cli("show", run, "--tensors"))
    assert ["model", "weights", "6", "50", "200", "B"] in [row[:6] for row in rows]
    assert ["fast.weight", "float32", "[2,", "4]", "32", "B"] in rows


def test_show_names_a_missing_file(run):
    (run / "checkpoint-40/model.safetensors").unlink()
    done = cli("show", run / "checkpoint-40")
    assert (done.code, "model.safetensors is missing" in done.err) == (1, True)


def test_show_prints_a_heads_metadata_in_full(tmp_path):
    metadata = {"note": "x" * 500, "odd": ANSI}
    restpoint.save_head(tmp_path / "head.safetensors", small_model(), modules=["fast"], label="spam", metadata=metadata)
    facts = cli("show", tmp_path / "head.safetensors", "--json").json
    assert (facts["step"], facts["tensors"], facts["bytes"]) == (None, 2, 40)
    rows = words(cli("show", tmp_path / "head.safetensors"))
    assert ["metadata.label", "spam"] in rows
    assert ["metadata.note", "x" * 500] in rows
    assert ["metadata.odd", r"\x1b[31m[bold]red\x07"] in rows


def test_show_prints_a_pickles_objects_without_building_them(tmp_path):
    saved = {"state_dict": small_model().state_dict(), "global_step": 7, "args": argparse.Namespace(rate=0.5)}
    torch.save(saved, tmp_path / "last.pt")
    done = cli("show", tmp_path / "last.pt")
    assert ["step", "7"] in words(done)
    assert "argparse.Namespace" in done.out


def test_verify_names_the_newest_intact_checkpoint(run):
    assert cli("verify", run, "--json").json["newest_whole"] == "checkpoint-40"
    flip_bit(run / "checkpoint-40/model.safetensors")
    done = cli("verify", run)
    assert done.code == 1
    assert "model.safetensors fails its checksum" in done.out
    assert done.out.endswith("that is intact: checkpoint-30\n")
    assert cli("verify", run, "--step", 30).code == 0
    assert cli("verify", run / "checkpoint-40", "--json").json["outcome"] == "failed"


def test_a_quick_check_sees_sizes_and_claims_no_more(run):
    flip_bit(run / "checkpoint-40/model.safetensors")
    done = cli("verify", run, "--quick")
    assert done.code == 0
    assert "not checked" in done.out
    assert "is intact" not in done.out
    (run / "checkpoint-10/model.safetensors").write_bytes(b"cut")
    assert cli("verify", run, "--quick").code == 1


def test_verify_fails_a_run_with_an_unreadable_manifest(run):
    (run / "checkpoint-20/restpoint.json").write_text("{")
    done = cli("verify", run, "--json")
    assert (done.code, list(done.json["unreadable"])) == (1, ["checkpoint-20"])


def test_a_run_check_that_cannot_be_made_is_3(tmp_path):
    save_file(small_model().state_dict(), tmp_path / "weights.safetensors")
    assert cli("verify", tmp_path / "weights.safetensors").code == 0
    done = cli("verify", tmp_path / "weights.safetensors", "--run", "--json")
    assert (done.code, done.json["outcome"]) == (3, "not checked")
    assert cli("verify", tmp_path / "weights.safetensors", "--trust-remote-code").code == 2


@pytest.mark.slow
def test_verify_runs_the_newest_intact_checkpoint(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokenizer = GPT2Tokenizer().train_new_from_iterator(["one two three"], vocab_size=300, show_progress=False)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    with restpoint.Run(tmp_path, {"model": GPT2LMHeadModel(config), "tokenizer": tokenizer}, every=1) as run:
        list(run.steps(2))
    flip_bit(tmp_path / "checkpoint-2/model.safetensors")
    done = cli("verify", tmp_path, "--run", "--json")
    whole, damaged = done.json["checkpoints"]
    assert (done.code, whole["failed"], damaged["failed"]) == (1, False, True)
    assert {check["name"]: check["outcome"] for check in whole["checks"]}["loads"] == "passed"
    assert "sample" not in damaged


def test_verify_shows_an_adapters_effect_by_module(tmp_path):
    import peft

    model = peft.get_peft_model(small_model(), peft.LoraConfig(r=2, target_modules=["slow", "fast"]))
    model.save_pretrained(tmp_path / "untrained")
    assert cli("verify", tmp_path / "untrained").code == 1
    torch.nn.init.ones_(model.base_model.model.fast.lora_B["default"].weight)
    model.save_pretrained(tmp_path / "trained")
    done = cli("verify", tmp_path / "trained")
    assert done.code == 0
    assert [(row[0], row[1], row[-1]) for row in words(done)[-2:]] == [
        ("slow", "16", "none"),
        ("fast", "12", "changed"),
    ]
    (result,) = cli("verify", tmp_path / "trained", "--json").json["checkpoints"]
    assert {module["module"]: module["changed"] for module in result["modules"]} == {"slow": False, "fast": True}


def test_diff_puts_the_largest_mover_first_and_names_the_frozen(run):
    done = cli("diff", run / "checkpoint-10", run)
    rows = words(done)
    assert done.code == 1
    assert [row[:5] for row in rows[1:3]] == [["fast", "1", "of", "2", "0.3000"], ["slow", "1", "of", "2", "0.0300"]]
    assert ["unchanged", "frozen"] in rows
    modules = cli("diff", run / "checkpoint-10", run, "--json").json["modules"]
    assert [(module["name"], module["changed"]) for module in modules] == [("fast", 1), ("slow", 1), ("frozen", 0)]


def test_diff_works_across_formats(run, tmp_path):
    weights = load_file(run / "checkpoint-40/model.safetensors")
    torch.save({"state_dict": weights}, tmp_path / "same.pt")
    assert cli("diff", run, tmp_path / "same.pt").code == 0
    weights |= {"new.bias": weights.pop("fast.bias"), "slow.bias": torch.zeros(9)}
    torch.save(weights, tmp_path / "other.pt")
    done = cli("diff", run, tmp_path / "other.pt")
    assert done.code == 1
    assert words(done)[:3] == [
        ["only", "in", "B", "new.bias"],
        ["only", "in", "A", "fast.bias"],
        ["reshaped", "slow.bias", "[4]", "to", "[9]"],
    ]


def test_diff_compares_one_set_of_weights_with_another(tmp_path):
    ema = small_model()
    ema.fast.bias += 1
    restpoint.save(tmp_path / "both", {"model": small_model(), "ema": ema})
    both = [tmp_path / "both"] * 2
    assert cli("diff", *both, "--weights", "ema").code == 0
    assert (
        cli("diff", *both, "--weights", "model", "--weights", "ema", "--json").json["changed"][0]["name"] == "fast.bias"
    )
    assert cli("diff", *both, "--weights", "other").code == 2
