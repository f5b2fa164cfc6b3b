import json
import os
import shutil
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import restpoint
from restpoint._ops.ls import ls, metric_columns
from support.comparing import differing
from support.processes import torchrun


def steps(folder):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(folder)]


def listing(folder):
    return [vars(row) for row in ls(folder).checkpoints]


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
        assert evaluations(resumed) == evaluations(unbroken)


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


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_with_an_8_bit_optimizer_resumes_exactly(hf, bits, tmp_path):
    import peft

    wide = hf.TEXT | {"hidden_size": 64, "intermediate_size": 64}
    hf.transformers.LlamaForCausalLM(hf.transformers.LlamaConfig(**wide)).save_pretrained(tmp_path / "base")
    quantised = {"quantization_config": hf.transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})}

    def train(folder, resume):
        base = hf.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu", **quantised)
        assert type(base.model.layers[0].self_attn.q_proj).__module__.startswith("bitsandbytes")
        model = peft.get_peft_model(base, peft.LoraConfig(r=64, lora_dropout=0.1, target_modules=["q_proj"]))
        return hf.fit(folder, model=model, resume=resume, optim="adamw_bnb_8bit", save_steps=4)

    unbroken = train(tmp_path / "a", None)
    assert any(state["state1"].dtype == torch.uint8 for state in unbroken.optimizer.state.values())
    assert_same(unbroken, train(tmp_path / "b", str(tmp_path / "a/checkpoint-4")))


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
    with pytest.raises(restpoint.CheckpointError, match=r"_save_checkpoint.*works with 4.57"):
        hf.make(tmp_path)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_only_the_last_checkpoint_is_finished(hf, strategy, tmp_path):
    hf.fit(tmp_path, save_strategy=strategy, save_steps=3)
    assert [row["finished"] for row in listing(tmp_path)] == [False, True]


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_signal_in_the_last_step_loses_no_evaluation(hf, strategy, tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": strategy, "resume": True}
    options["load_best_model_at_end"] = strategy == "epoch"
    unbroken = hf.fit(tmp_path / "unbroken", **options)
    with pytest.raises(restpoint.Preempted):
        hf.fit(tmp_path / "broken", hf.Interrupt(6, signal.SIGTERM), **options)
    for _ in range(2):
        requeued = hf.fit(tmp_path / "broken", model_seed=1, **options)
        assert_same(unbroken, requeued)
        assert evaluations(requeued) == evaluations(unbroken)
        assert requeued.state.best_global_step == unbroken.state.best_global_step


def test_a_finished_run_that_is_extended_evaluates_each_epoch_once(hf, tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "resume": True}
    hf.fit(tmp_path, num_train_epochs=1, **options)
    assert [step for step, _ in evaluations(hf.fit(tmp_path, **options))] == [3, 6]


def test_an_epoch_that_a_callback_has_ended_stays_over(hf, tmp_path):
    class ShortEpochs(hf.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    unbroken = hf.fit(tmp_path / "a", ShortEpochs())
    assert_same(unbroken, hf.fit(tmp_path / "b", ShortEpochs(), resume=str(tmp_path / "a/checkpoint-2")))


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "steps", "eval_steps": 1},
        {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 100},
        {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 5},
    ],
)
def test_an_early_stopped_run_stays_stopped_until_its_patience_is_raised(hf, options, tmp_path, said):
    def train(patience, *callbacks):
        stopping = hf.transformers.EarlyStoppingCallback(patience)
        scoring = {"extra": {"compute_metrics": lambda _: {"score": 1}}, "metric_for_best_model": "score"}
        return hf.fit(tmp_path, stopping, *callbacks, resume=True, **scoring, **options)

    between = 3 if options["eval_strategy"] == "epoch" else 1
    with pytest.raises(InterruptedError):
        train(2, hf.Interrupt(3 * between))
    stopped = train(2)
    saved = steps(tmp_path)
    assert stopped.state.global_step == saved[-1] == 3 * between
    assert listing(tmp_path)[-1]["finished"]
    assert_same(stopped, train(2))
    assert steps(tmp_path) == saved
    assert "stopped early" in said()
    assert train(3).state.global_step == 4 * between


def test_a_callback_that_only_pauses_training_does_not_end_the_run(hf, tmp_path):
    class TimeLimit(hf.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step % 2 == 0

    assert [hf.fit(tmp_path / "a", TimeLimit(), resume=True).state.global_step for _ in range(2)] == [2, 4]
    assert_same(hf.fit(tmp_path / "a", resume=True), hf.fit(tmp_path / "b"))


def test_ls_shows_the_metric_that_picks_the_best(hf, tmp_path):
    scores = {"compute_metrics": lambda _: dict.fromkeys(["accuracy", "bleu", "f1", "precision", "recall"], 0.5)}
    hf.fit(tmp_path, extra=scores, eval_strategy="steps", eval_steps=1, max_steps=1, metric_for_best_model="recall")
    assert metric_columns(ls(tmp_path).checkpoints, 4)[0] == "eval_recall"


def test_run_options_reach_the_checkpointer(hf, tmp_path):
    committed, logged = [], []
    options = {
        "every": 1,
        "keep": restpoint.Keep(last=1, every=4),
        "on_commit": lambda checkpoint: committed.append(checkpoint.step),
        "trackers": SimpleNamespace(log=lambda metrics, step: logged.append(step)),
        "overlap": True,
        "snapshot_memory": "64MB",
        "timeout": "1m",
        "signals": False,
    }
    unbroken = hf.fit(tmp_path / "a", extra={"run_options": options}, save_strategy="no", logging_steps=3)
    assert (committed, steps(tmp_path / "a"), logged) == ([1, 2, 3, 4, 5, 6], [4, 6], [3, 6])
    source = {"run_options": {"resume_from": tmp_path / "a/checkpoint-4"}}
    assert_same(unbroken, hf.fit(tmp_path / "b", extra=source, model_seed=1))
    fresh = hf.fit(tmp_path / "b", resume=True, max_steps=7, extra={"run_options": {"skip": "optimizer"}})
    assert {int(state["step"]) for state in fresh.optimizer.state.values()} == {1}


def test_an_edited_learning_rate_is_named_in_the_trainers_terms_and_applied_on_request(hf, tmp_path, said):
    options = {"lr_scheduler_type": "constant", "resume": True}
    hf.fit(tmp_path, max_steps=1, **options)
    hf.fit(tmp_path, max_steps=2, learning_rate=0.5, **options)
    assert "set run_options={'apply_edits': True}" in said()
    edited = hf.fit(tmp_path, max_steps=3, learning_rate=0.5, extra={"run_options": {"apply_edits": True}}, **options)
    assert edited.optimizer.param_groups[0]["lr"] == 0.5


def test_the_keep_option_spares_the_best_that_is_loaded_at_the_end(hf, tmp_path):
    scores = iter([1, 3, 2, 2, 2, 2])
    extra = {"compute_metrics": lambda _: {"score": next(scores)}, "run_options": {"keep": 1}}
    scoring = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    hf.fit(tmp_path, extra=extra, load_best_model_at_end=True, **scoring)
    assert steps(tmp_path) == [2, 6]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"run_options": {"kep": 2}}, "does not take 'kep'. It takes .*keep"),
        ({"run_options": {"timeout": "soon"}}, "timeout"),
        ({"run_options": ["keep"]}, "must be a dict"),
        ({"extra_state": {"optimizer": 1}}, "saves 'optimizer' itself"),
        ({"extra_state": [1]}, "must be a dict"),
    ],
)
def test_bad_options_are_refused_at_once(hf, extra, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        hf.make(tmp_path, extra=extra)


def test_extra_state_is_saved_and_restored(hf, tmp_path):
    def train(folder, resume):
        state = {"seen": 0, "total": torch.nn.Linear(1, 1)}

        class Count(hf.transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                state["seen"] += 1
                state["total"].weight.data += torch.rand(())

        hf.fit(folder, Count(), resume=resume, extra={"extra_state": state})
        return state

    want, got = train(tmp_path / "a", None), train(tmp_path / "b", str(tmp_path / "a/checkpoint-4"))
    assert got["seen"] == 6
    assert not differing(got["total"].state_dict(), want["total"].state_dict())


def test_the_ranks_wait_as_long_as_ddp_timeout_says(hf, tmp_path, monkeypatch):
    from restpoint._run import checkpointer

    monkeypatch.setattr(checkpointer, "join_group", joined := Mock(wraps=checkpointer.join_group))
    hf.fit(tmp_path, max_steps=1, ddp_timeout=1234)
    joined.assert_called_once_with(1234)


@pytest.mark.slow
def test_two_ranks_are_killed_and_resume_exactly_or_on_one(hf, tmp_path, said):
    killed = torchrun("support.scripts.with_trainer", tmp_path, "first")
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert restpoint.open(tmp_path / "broken").step in (4, 5)
    resumed = torchrun("support.scripts.with_trainer", tmp_path, "second")
    assert resumed.returncode == 0, resumed.stderr
    for home in (tmp_path, tmp_path / "ddp", tmp_path / "fsdp"):
        assert not differing(*(restpoint.open(home / name, step=6).weights() for name in ("unbroken", "broken")))
    assert {"factor-0", "factor-1", "model.rank-00001.safetensors"} <= set(
        os.listdir(tmp_path / "fsdp/broken/checkpoint-6")
    )
    alone = hf.fit(tmp_path / "alone", resume=str(tmp_path / "broken" / "checkpoint-4"))
    assert "Epoch 1 goes on with the 12 samples" in said()
    assert (alone.state.global_step, alone.state.epoch) == (6, 2)
