"""DeepSpeed with LoRA, under the Trainer and under Accelerate."""

import json
import signal
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import restpoint
from restpoint import MismatchError
from support import adapters, zero
from support.cli import cli
from support.scripts import with_deepspeed as jobs
from support.scripts.with_deepspeed import assert_same, result

if find_spec("deepspeed") is None:
    pytest.skip("needs DeepSpeed", allow_module_level=True)

from support.scripts import deepspeed_frameworks as frameworks

pytestmark = pytest.mark.slow

LORA = ["stage 0, bf16", "stage 2, bf16", "stage 3", "stage 3, bf16"]
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
TRAINERS = {
    "stage 1": (1, {}),
    "stage 2, bf16, its own scheduler": (
        2,
        {"config": {"bf16": True, "scheduler": frameworks.WARMUP}, "warmup_steps": 9},
    ),
    "stage 3, bf16, zero.Init": (3, {"config": {"bf16": True}, "zero_init": True}),
    "stage 3, LoRA": (3, {"kind": "lora", "config": {"bf16": True}, "zero_init": True}),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    for seed, name in enumerate(["base", "other"]):
        adapters.gpt2(seed).save_pretrained(folder / name)
    return folder


def launch(home, size, work):
    return zero.succeeded(zero.launch(home, size, jobs.in_turn, work))


def lora_on(base):
    return {"model": partial(frameworks.lora, base, modules_to_save=["ln_f"]), "loss_of": jobs.language_loss}


@pytest.fixture(scope="module")
def adapted(home):
    work = {setup: (jobs.unbroken_and_resumed, [home / setup, setup], lora_on(home / "base")) for setup in LORA}
    work["other"] = (jobs.train, [home / "stage 3/run", "stage 3", 7], lora_on(home / "other"))
    return launch(home, 2, work)


@pytest.mark.parametrize("setup", LORA)
def test_a_lora_resumes_bit_for_bit_and_peft_loads_its_checkpoint(home, adapted, setup):
    import peft
    import transformers

    for unbroken, first, second in result(adapted, setup):
        assert first["losses"] | second["losses"] == unbroken["losses"]
        assert_same(second["end"], unbroken["end"])
        assert first["said"] + second["said"] == ""
    location = restpoint.open(home / setup / "run").location
    base = transformers.AutoModelForCausalLM.from_pretrained(home / "base")
    loaded = dict(peft.PeftModel.from_pretrained(base, location).named_parameters())
    trained = [name for name in unbroken["end"] if f"{name}/exp_avg" in unbroken["end"]]
    assert len(trained) == 6
    assert_same({name: loaded[name].data for name in trained}, {name: unbroken["end"][name] for name in trained})
    assert len(restpoint.open(location).weights()) == 6
    done = cli("verify", location)
    assert done.code == 0, done.out + done.err


def test_a_lora_refuses_another_base_though_zero_3_has_partitioned_it(adapted):
    for by_name in adapted:
        assert isinstance(by_name["other"], MismatchError)
        assert "base" in str(by_name["other"])


def test_a_lora_moves_to_three_ranks_and_to_fsdp(home, adapted):
    moves = [("stage 3, bf16", "stage 2, bf16"), ("stage 2, bf16", "stage 3, bf16"), ("stage 3", "fsdp")]
    work = {
        old: (
            jobs.train,
            [home / f"from {old}", new, 7, 2],
            lora_on(home / "base") | {"resume_from": home / old / "run"},
        )
        for old, new in moves
    }
    moved = launch(home, 3, work)
    for old, _ in moves:
        for found in result(moved, old):
            assert_same(found["start"], result(adapted, old)[0][0]["end"])


@pytest.fixture(scope="module")
def trained(home):
    work = {}
    for name, (stage, options) in TRAINERS.items():
        options = options | ({"zero_init": home / "base"} if "zero_init" in options else {})
        work[name] = (frameworks.fitted_with_a_break, [home / "trainer" / name, stage], options)
        work[f"stock, {name}"] = (frameworks.stock_and_taken_over, [home / "stock" / name, stage], options)
    work["best"] = (frameworks.fit, [home / "best", 3], BEST | {"config": {"bf16": True}})
    for stage in (2, 3):
        name = f"Accelerate, stage {stage}"
        work[name] = (frameworks.accelerated_with_a_break, [home / name, stage], {"own_scheduler": stage == 3})
    return launch(home, 2, work)


@pytest.mark.parametrize("name", [*TRAINERS, "Accelerate, stage 2", "Accelerate, stage 3"])
def test_a_framework_resumes_as_its_unbroken_run_goes_on(trained, name):
    for unbroken, resumed in result(trained, name):
        assert_same(resumed["end"], unbroken["end"])
        assert (resumed["rates"], resumed["steps"], resumed["said"]) == (unbroken["rates"], 6, "")


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_goes_on_from_the_stock_trainers_deepspeed_checkpoint(trained, name):
    for unbroken, resumed in result(trained, f"stock, {name}"):
        assert_same(resumed["end"], unbroken["end"])
        assert (resumed["rates"], resumed["steps"]) == (unbroken["rates"], 6)


def test_the_trainer_ends_with_the_best_model(trained):
    for found in result(trained, "best"):
        best = restpoint.open(found["best"])
        assert best.step < 6
        assert all(torch.equal(best.weights()[name], found["end"][name]) for name in found["end"] if "/" not in name)


def test_distilgpt2_survives_a_kill_moves_to_zero_3_and_fsdp_and_writes_text(tmp_path):
    import transformers

    run, record = tmp_path / "run", tmp_path / "before the kill.json"
    survivor, killed = zero.launch(tmp_path, 2, frameworks.train_distilgpt2, run, "stage 2, bf16", 3, record)
    assert (isinstance(survivor, Exception), killed) == (True, -signal.SIGKILL)
    assert restpoint.open(run).step == 1
    ends = []
    for size, setup, total in ((2, "stage 2, bf16", 2), (3, "stage 3, bf16", 3), (2, "fsdp", 4)):
        (start, end), *_ = zero.succeeded(zero.launch(tmp_path, size, frameworks.train_distilgpt2, run, setup, total))
        assert start == ends[-1] if ends else end == json.loads(record.read_text())
        assert len(end) == 3 * 76
        assert start["transformer.wte.weight"] != end["transformer.wte.weight"]
        ends.append(end)
    done = cli("export", run, tmp_path / "model")
    assert done.code == 0, done.out + done.err
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert all(frameworks.digest(parameter) == ends[-1][name] for name, parameter in model.named_parameters())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    prompt = tokenizer("The checkpoint", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0]).startswith(frameworks.SENTENCE[:24])
