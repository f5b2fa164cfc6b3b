"""Whole models: their names and configs, and how they fit a base."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import restpoint
from support import models, processes
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance, save_sharded
from support.files import read_files, tensors_in
from support.models import loaded, saved
from support.versions import needs


def test_a_state_dict_becomes_a_folder_that_loads(weights_file, base, out):
    done = cli("export", weights_file, out, "--base", base)
    assert done.code == 0
    assert str(out) in done.out
    assert_same_weights(loaded(out), models.gpt2(seed=1))
    assert "lm_head.weight" not in tensors_in(out)
    assert {"tokenizer.json", "tokenizer_config.json", "generation_config.json"} < read_files(out).keys()
    assert cli("verify", out).code == 0
    assert cli("show", out, "--json").json["kind"] == "export"


def test_a_base_as_the_hub_has_it_needs_no_torch(weights_file, base, tmp_path, out):
    hub = shutil.copytree(base, tmp_path / "hub")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors_in(base).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, hub / "model.safetensors")
    script = (
        "import sys, restpoint; restpoint.open(sys.argv[1]).export(sys.argv[2], base=sys.argv[3]); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, weights_file, out, hub], capture_output=True, text=True, check=True
    )
    assert not {"torch", "transformers", "huggingface_hub"} & set(done.stdout.split())
    assert_same_weights(loaded(out), models.gpt2(seed=1))


@pytest.mark.parametrize("make", [pytest.param(models.mixtral, marks=needs("transformers", "5")), models.llava])
@pytest.mark.parametrize("names", ["live", "hub"])
def test_hub_names_may_differ_from_live_names(make, names, tmp_path, out):
    stock = models.publish(make().to(torch.bfloat16), tmp_path / "base")
    model = make(seed=1)
    assert tensors_in(stock).keys() != model.state_dict().keys()
    state = model.state_dict() if names == "live" else tensors_in(models.publish(model, tmp_path / "hub"))
    export(saved(state, tmp_path / "last.pt"), out, base=stock, no_processor=True)
    assert_same_weights(loaded(out), model.to(torch.bfloat16))
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.bfloat16}

    state.pop(sorted(state)[4])
    with pytest.raises(restpoint.MismatchError):
        export(saved(state, tmp_path / "less.pt"), tmp_path / "less", base=stock, no_processor=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {f"net.{name}": tensor for name, tensor in state.items()}, "--rename net.="),
        (lambda state: state | {"value_head.weight": torch.ones(1, 16)}, "1 unexpected: value_head.weight"),
        (lambda state: {k: v for k, v in state.items() if "h.1.attn.c_attn.bias" not in k}, "h.1.attn.c_attn.bias"),
        (lambda state: models.gpt2(vocab_size=70).state_dict(), "tokens were added"),
        (lambda state: state | {"lm_head.weight": state["lm_head.weight"] + 1}, "tie_word_embeddings=False"),
    ],
)
def test_a_mismatch_writes_nothing_and_names_its_cause(change, words, base, tmp_path):
    source = saved(change(models.gpt2().state_dict()), tmp_path / "last.pt")
    done = cli("export", source, tmp_path / "new" / "out", "--base", base)
    assert done.code == 1
    assert words in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["last.pt"]


def test_the_advice_in_those_messages_works(base, tmp_path, out):
    model = models.gpt2(vocab_size=70, tie_word_embeddings=False)
    state = {f"net.{name}": tensor for name, tensor in model.state_dict().items()} | {
        "net.value.weight": torch.ones(2, 2)
    }
    flags = ["--rename", "net.=", "--without", "value", "--set", "vocab_size=70", "--set", "tie_word_embeddings=False"]
    assert cli("export", saved(state, tmp_path / "last.pt"), out, "--base", base, *flags).code == 0
    assert_same_weights(loaded(out), model)


def test_an_edit_that_breaks_the_fit_is_refused(weights_file, base, out):
    with pytest.raises(restpoint.MismatchError, match=r"unexpected: transformer\.h\.1"):
        export(weights_file, out, base=base, set={"n_layer": 1})
    with pytest.raises(restpoint.MismatchError, match="the config has no txet"):
        export(weights_file, out, base=base, set={"txet.size": 1})
    with pytest.raises(restpoint.MismatchError, match="no such module"):
        export(weights_file, out, base=base, without=["vision"])


def test_a_tied_tensor_under_its_second_name_gets_its_first(base, tmp_path, out):
    state = models.gpt2(seed=1).state_dict()
    del state["transformer.wte.weight"]
    export(saved(state, tmp_path / "last.pt"), out, base=base)
    assert tensors_in(out).keys() == tensors_in(base).keys()


def test_a_prefix_that_only_transformers_would_pass_over_is_removed(tmp_path, out):
    stock, model = models.publish(models.mixtral(), tmp_path / "base"), models.mixtral(seed=1)
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    export(saved(state, tmp_path / "last.pt"), out, base=stock)
    assert not [name for name in tensors_in(out) if name.startswith("model.model.")]
    assert_same_weights(loaded(out), model)
    with pytest.raises(restpoint.MismatchError, match="1 unexpected"):
        export(saved(state | {"lm_head.weight": torch.ones(64, 16)}, tmp_path / "two.pt"), tmp_path / "x", base=stock)


def test_a_trainers_checkpoint_ships_without_its_settings(base, tmp_path, out):
    folder = models.publish(models.gpt2(seed=1), tmp_path / "checkpoint-7")
    for name in ("trainer_state.json", "train_config.json", "ds_config.json"):
        (folder / name).write_text('{"global_step": 7}')
    for name in ("optimizer.pt", "scheduler.pt", "training_args.bin"):
        saved({}, folder / name)
    export(folder, out)
    assert read_files(out).keys() == read_files(base).keys() | {"restpoint.json"}
    assert provenance(out)["source"]["step"] == 7


@pytest.mark.slow
def test_fsdp_on_two_ranks_exports_in_one_process(base, tmp_path, out):
    ranks = [processes.start(save_sharded, rank, 2, tmp_path) for rank in range(2)]
    assert [processes.finish(process) for process in ranks] == [0, 0]
    export(tmp_path / "run", out, base=base)
    assert_same_weights(loaded(out), models.gpt2(seed=1))


def test_without_a_base_or_a_config_it_is_bare_and_says_so(weights_file, out, said):
    export(weights_file, out)
    assert read_files(out).keys() == {"model.safetensors", "restpoint.json"}
    assert "bare safetensors" in said()
    assert_same_weights(tensors_in(out), models.gpt2(seed=1))


def test_a_run_needs_no_options_and_ships_no_training_state(base, tmp_path, out):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.Adam(model.parameters())
    states = {}
    with restpoint.Run(tmp_path / "run", {"model": model, "optimizer": optimizer}, every=1, signals=False) as run:
        for step in run.steps(3):
            model(torch.tensor([[1, 2]])).logits.sum().backward()
            optimizer.step()
            run.log(loss=abs(step - 2))
            states[step] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert cli("export", tmp_path / "run", out, "--step", "lowest:loss").code == 0
    assert_same_weights(loaded(out), states[2])
    assert read_files(out).keys() == read_files(base).keys() | {"restpoint.json"}
    source = provenance(out)["source"]
    assert (source["step"], source["finished"], source["weights"]) == (2, False, "model")
    assert source["run"]
    restpoint.open(tmp_path / "run").export(tmp_path / "run" / "final")
    assert provenance(tmp_path / "run" / "final")["source"]["finished"] is True
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(tmp_path / "run")] == [1, 2, 3]


def test_a_recorded_base_need_not_fit_or_be_there(base, tmp_path, out, said):
    from transformers import AutoModelForSequenceClassification

    stock = shutil.copytree(base, tmp_path / "stock")
    model = AutoModelForSequenceClassification.from_pretrained(stock, num_labels=3)
    restpoint.save(tmp_path / "checkpoint", {"model": model, "tokenizer": models.tokenizer()})
    export(tmp_path / "checkpoint", out)
    assert_same_weights(loaded(out), model)
    with pytest.raises(restpoint.MismatchError, match="config of its own"):
        export(tmp_path / "checkpoint", tmp_path / "strict", base=stock)
    shutil.rmtree(stock)
    export(tmp_path / "checkpoint", tmp_path / "alone")
    assert "without the base" in said()
    assert read_files(tmp_path / "alone")["model.safetensors"] == read_files(out)["model.safetensors"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "int8"],
        ["--max-shard-size", "0"],
        ["--rename", "a"],
        ["--bundle", "../up=x"],
        ["--bundle-keys", "tower=a"],
        ["--config-only", "--verify"],
        ["--processor", "x", "--no-processor"],
        ["--revision", "main"],
        ["--base", "./missing"],
        ["--set", "a=1"],
    ],
)
def test_wrong_usage_exits_with_2(flags, weights_file, out):
    assert cli("export", weights_file, out, *flags).code == 2
    assert not out.exists()


def test_json_output(weights_file, base, out):
    shown = cli("export", weights_file, out, "--base", base, "--json").json
    assert shown["location"] == str(out)
    assert set(shown["files"]) == read_files(out).keys()
    assert json.dumps(shown["provenance"], sort_keys=True) == json.dumps(provenance(out), sort_keys=True)
