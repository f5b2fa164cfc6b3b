import json
import os
import shutil
import signal

import pytest
import torch

import restpoint
from support.comparing import differing
from support.processes import torchrun


@pytest.fixture(scope="module")
def hf():
    from accelerate.state import AcceleratorState

    from support.scripts import with_trainer

    yield with_trainer
    AcceleratorState._reset_state(reset_partial_state=True)


def steps(folder):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(folder)]


def assert_same(one, other):
    assert one.state.global_step == other.state.global_step
    assert not differing(one.model.state_dict(), other.model.state_dict())


def evaluations(trainer):
    return [(row["step"], row["eval_loss"]) for row in trainer.state.log_history if "eval_loss" in row]


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_num_workers": 2, "eval_strategy": "epoch"},
        {"eval_strategy": "epoch", "save_strategy": "epoch"},
        {"train_sampling_strategy": "group_by_length", "eval_strategy": "steps", "eval_steps": 2},
        {"stream": True, "max_steps": 7},
    ],
    ids=["workers", "by epoch", "by length", "stream"],
)
def test_a_resume_from_any_checkpoint_is_exact(hf, options, tmp_path):
    options = dict(options)
    if options.pop("stream", False):
        options["dataset"] = hf.SampleStream()
    unbroken = hf.fit(tmp_path / "unbroken", **options)
    saved = restpoint.checkpoints(tmp_path / "unbroken")
    assert len(saved) >= 2
    for checkpoint in saved:
        resumed = hf.fit(tmp_path / str(checkpoint.step), resume=checkpoint.location, model_seed=1, **options)
        assert_same(unbroken, resumed)
        assert evaluations(resumed) == evaluations(unbroken) or checkpoint == saved[-1]


@pytest.mark.parametrize("kind", ["llava", "vit", "mixtral", "lora"])
def test_every_tensor_comes_back(hf, kind, tmp_path):
    unbroken = hf.fit(tmp_path / "unbroken", kind=kind, save_strategy="no")
    assert not any((tmp_path / "unbroken").iterdir())
    with pytest.raises(InterruptedError):
        hf.fit(tmp_path / "broken", hf.Interrupt(5), kind=kind, save_steps=2, resume=True)
    assert steps(tmp_path / "broken") == [2, 4]
    assert_same(unbroken, hf.fit(tmp_path / "broken", kind=kind, model_seed=kind != "lora", resume=True))
    last = restpoint.open(tmp_path / "broken").location
    if kind == "lora":
        torch.manual_seed(0)
        loaded = type(unbroken.model).from_pretrained(hf.build("gpt2"), last)
    else:
        loaded = type(unbroken.model).from_pretrained(last)
    assert not differing(loaded.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("kind", ["gpt2", "llava", "vit", "mixtral", "lora"])
def test_it_goes_on_from_the_stock_trainer(hf, kind, tmp_path):
    # Within one epoch: at the start of the next, the stock loader draws from the generator that dropout uses.
    options = {"kind": kind, "dataset": hf.Samples(kind, noisy=False), "num_train_epochs": 1}
    stock = hf.fit(tmp_path, trainer=hf.transformers.Trainer, **options)
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    ours = hf.fit(tmp_path, resume=True, model_seed=kind != "lora", save_total_limit=1, **options)
    assert (tmp_path / "checkpoint-1" / "optimizer.pt").exists()
    assert steps(tmp_path) == [3]
    assert_same(stock, ours)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"save_steps": 4}, [4, 6]),
        ({"save_total_limit": 2, "metric_for_best_model": None}, [5, 6]),
        ({"save_strategy": "epoch"}, [3, 6]),
        ({"save_strategy": "best"}, [1, 2]),
        ({"save_total_limit": 3, "load_best_model_at_end": True}, [2, 5, 6]),
        ({"save_total_limit": 1, "load_best_model_at_end": True}, [2, 6]),
    ],
)
def test_it_keeps_what_the_arguments_say(hf, options, expected, tmp_path):
    scores = iter([1, 3, 2, 2, 2, 2])
    scoring = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    extra = {"compute_metrics": lambda _: {"score": next(scores)}}
    (tmp_path / "checkpoint-best-1").mkdir()
    trainer = hf.fit(tmp_path, extra=extra, **scoring | options)
    assert steps(tmp_path) == expected
    assert (tmp_path / "checkpoint-best-1").exists()
    if options.get("load_best_model_at_end"):
        best = restpoint.open(tmp_path, step="highest:eval_score")
        assert trainer.state.best_model_checkpoint == best.location == str(tmp_path / "checkpoint-2")
        loaded = type(trainer.model).from_pretrained(best.location)
        assert not differing(loaded.state_dict(), trainer.model.state_dict())


def test_the_best_checkpoint_and_early_stopping_survive_a_resume(hf, tmp_path):
    def train(scores, *callbacks):
        return hf.fit(
            tmp_path,
            hf.transformers.EarlyStoppingCallback(3),
            *callbacks,
            resume=True,
            extra={"compute_metrics": lambda _: {"score": scores.pop(0)}},
            eval_strategy="steps",
            eval_steps=1,
            metric_for_best_model="score",
            save_total_limit=1,
            load_best_model_at_end=True,
            restore_callback_states_from_checkpoint=True,
        )

    with pytest.raises(InterruptedError):
        train([1, 3, 2], hf.Interrupt(4))
    assert train([2, 2, 2]).state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert steps(tmp_path) == [2, 5]


def test_save_only_model_leaves_the_newest_able_to_resume(hf, tmp_path):
    hf.fit(tmp_path, save_steps=3, save_only_model=True)
    assert [(tmp_path / f"checkpoint-{step}" / "state").exists() for step in (3, 6)] == [False, True]


def test_on_save_finds_the_checkpoint_there(hf, tmp_path):
    found = []

    class Uploader(hf.transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            found.append((restpoint.open(folder).step, json.loads((folder / "trainer_state.json").read_text())))

    hf.fit(tmp_path, Uploader(), save_steps=3)
    assert [(step, state["global_step"]) for step, state in found] == [(3, 3), (6, 6)]


def test_sigterm_saves_the_step_and_exits(hf, tmp_path):
    with pytest.raises(restpoint.Preempted):
        hf.fit(tmp_path / "broken", hf.Interrupt(2, signal.SIGTERM), save_steps=100)
    assert steps(tmp_path / "broken") == [2]
    assert_same(hf.fit(tmp_path / "unbroken"), hf.fit(tmp_path / "broken", resume=True))


def test_damage_falls_back_and_a_named_checkpoint_rolls_back(hf, tmp_path, said):
    unbroken = hf.fit(tmp_path, save_steps=2)
    os.truncate(tmp_path / "checkpoint-6" / "model.safetensors", 100)
    assert_same(unbroken, hf.fit(tmp_path, resume=True, model_seed=1, save_steps=2))
    assert "checkpoint-6 is damaged" in said()
    with pytest.raises(InterruptedError):
        hf.fit(tmp_path, hf.Interrupt(4), resume=str(tmp_path / "checkpoint-2"))
    assert restpoint.open(tmp_path).step == 3


def test_it_does_not_start_from_zero_over_checkpoints(hf, tmp_path):
    hf.fit(tmp_path, max_steps=1)
    with pytest.raises(restpoint.CheckpointError, match="resume_from_checkpoint=True"):
        hf.fit(tmp_path)
    assert steps(tmp_path) == [1]


def test_the_mixin_on_another_subclass(hf, tmp_path):
    from restpoint.integrations.transformers import TrainerMixin

    class Own(hf.transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=4, shuffle=True)

    class Mixed(TrainerMixin, Own):
        pass

    unbroken = hf.fit(tmp_path / "a", trainer=Mixed)
    assert_same(unbroken, hf.fit(tmp_path / "b", trainer=Mixed, model_seed=1, resume=str(tmp_path / "a/checkpoint-4")))
    with pytest.raises(TypeError, match="before"):
        type("Backwards", (Own, TrainerMixin), {})


def test_a_hook_that_is_gone_is_named(hf, tmp_path, monkeypatch):
    monkeypatch.delattr(hf.transformers.Trainer, "_save_checkpoint")
    with pytest.raises(restpoint.CheckpointError, match=r"_save_checkpoint.*tested with"):
        hf.make(tmp_path)


@pytest.mark.slow
def test_two_ranks_are_killed_and_resume_exactly_or_on_one(hf, tmp_path, said):
    killed = torchrun("support.scripts.with_trainer", tmp_path, "first")
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert restpoint.open(tmp_path / "broken").step in (4, 5)
    resumed = torchrun("support.scripts.with_trainer", tmp_path, "second")
    assert resumed.returncode == 0, resumed.stderr
    assert not differing(*(restpoint.open(tmp_path / name, step=6).weights() for name in ("unbroken", "broken")))
    alone = hf.fit(tmp_path / "alone", resume=str(tmp_path / "broken" / "checkpoint-4"))
    assert "Epoch 1 goes on with the 12 samples" in said()
    assert (alone.state.global_step, alone.state.epoch) == (6, 2)
