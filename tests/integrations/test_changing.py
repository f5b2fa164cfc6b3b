"""Added tokens, edited settings, pins and followers, under the Trainer and under Lightning."""

import pytest
import torch

import restpoint
from restpoint import MismatchError
from support.comparing import assert_same_weights, copy_of
from support.runs import steps


def with_tokens(hf, tokens, kind, seed):
    torch.manual_seed(0)
    model = hf.build(kind)
    torch.manual_seed(seed)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


@pytest.mark.parametrize("way", ["gpt2", "lora", "stock"])
def test_the_trainer_goes_on_with_added_tokens(hf, tmp_path, way):
    kind, stock = ("gpt2", {"trainer": hf.transformers.Trainer}) if way == "stock" else (way, {})
    old = hf.fit(tmp_path, model=with_tokens(hf, 32, kind, 0), max_steps=2, **stock).model
    with pytest.raises(MismatchError, match=r"run_options=\{'grow'"):
        hf.fit(tmp_path, model=with_tokens(hf, 35, kind, 1), max_steps=2, resume=True)

    options = {"resume": True, "extra": {"run_options": {"grow": ["transformer.wte"]}}}
    model = with_tokens(hf, 35, kind, 1)
    expected = torch.cat([old.get_input_embeddings().weight, model.get_input_embeddings().weight[32:]])
    assert torch.equal(hf.fit(tmp_path, model=model, max_steps=2, **options).model.lm_head.weight, expected)
    trained = hf.fit(tmp_path, model=with_tokens(hf, 35, kind, 1), max_steps=3, **options).model
    assert_same_weights(hf.fit(tmp_path, model=with_tokens(hf, 35, kind, 2), max_steps=3, **options).model, trained)


def test_the_trainers_best_is_never_one_from_before_the_tokens_were_added(hf, tmp_path, said):
    def scored(score):
        return {"compute_metrics": lambda _: {"score": score}, "run_options": {"grow": ["transformer.wte"]}}

    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    hf.fit(tmp_path, max_steps=1, extra=scored(9), **best)
    trainer = hf.fit(tmp_path, model=with_tokens(hf, 35, "gpt2", 1), max_steps=3, resume=True, extra=scored(1), **best)
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert torch.equal(trainer.model.lm_head.weight, restpoint.open(tmp_path, step=2).weights()["lm_head.weight"])
    assert "of step 1, is of the smaller model" in said()


def test_save_total_limit_spares_what_is_pinned_or_held_and_the_follower_ends(hf, tmp_path):
    hf.fit(tmp_path, max_steps=2)
    restpoint.open(tmp_path, step=1).pin("first")
    follower = restpoint.follow(tmp_path)
    assert [next(follower).step for _ in range(2)] == [1, 2]
    hf.fit(tmp_path, max_steps=4, save_total_limit=1, resume=True)
    assert steps(tmp_path) == [1, 2, 3, 4]
    for checkpoint in follower:
        checkpoint.log(bleu=-checkpoint.step)
    keep = {"run_options": {"keep": restpoint.Keep(last=1, highest={"bleu": 1})}}
    for checkpoint in restpoint.checkpoints(tmp_path)[:2]:
        checkpoint.log(bleu=-9)
    hf.fit(tmp_path, max_steps=5, resume=True, extra=keep)
    assert steps(tmp_path) == [1, 3, 5]


def lightning_rates(pl, folder, epochs, *, apply_edits=False, **model):
    """Fit, and return the rate of each step."""
    rates = {}

    class Watch(pl.lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            rates[trainer.global_step] = optimizer.param_groups[0]["lr"]

    callbacks = [Watch(), pl.ExactResume(apply_edits=apply_edits)]
    options = {"ours": False, "plugins": [pl.CheckpointIO()], "saving": {"save_last": True}, "max_epochs": epochs}
    pl.fit(folder, *callbacks, model=model, resume="last", **options)
    return rates


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_new_rate_takes_effect_under_lightning_only_if_asked_and_then_lasts(pl, tmp_path, said, interval):
    edited, run = {"rate": 0.002, "interval": interval}, tmp_path / "run"
    expected = lightning_rates(pl, tmp_path / "edited from the start", 4, **edited)
    lightning_rates(pl, run, 1, interval=interval)
    assert lightning_rates(pl, run, 2, **edited)[4] == pytest.approx(5 * expected[4])
    assert said().count("set ExactResume(apply_edits=True)") == 1
    used = lightning_rates(pl, run, 3, apply_edits=True, **edited) | lightning_rates(pl, run, 4, **edited)
    assert used == {step: expected[step] for step in range(8, 16)}
    assert said().count("overrode") == 1


def test_a_new_rate_takes_effect_after_a_checkpoint_of_lightnings_own(pl, tmp_path, said):
    pl.fit(tmp_path, ours=False, saving={"save_last": True}, max_epochs=1)
    assert lightning_rates(pl, tmp_path, 2, apply_edits=True, rate=0.002)[4] == pytest.approx(0.002 * 0.9**4)
    assert "has no record" in said()


def test_lightning_refuses_to_grow_and_names_the_way_that_works(pl, tmp_path):
    with pytest.raises(TypeError, match=r"does not take 'grow'.*restore\(\{'model': module\}, grow="):
        pl.CheckpointIO(grow=["net"])
    with pytest.raises(TypeError, match=r"ExactResume\(apply_edits=True\)"):
        pl.CheckpointIO(apply_edits=True)
    old = copy_of(pl.fit(tmp_path, saving={"save_last": True}, max_epochs=1).lightning_module)
    module = pl.Regression()
    head = module.net[-1] = torch.nn.Linear(module.net[-1].in_features, module.net[-1].out_features + 2)
    restpoint.open(tmp_path / "last.ckpt").restore({"model": module}, grow=["net"])
    assert torch.equal(head.bias[:-2], [*old.values()][-1])


def test_lightning_spares_what_is_pinned_or_held(pl, tmp_path):
    options = {"saving": {"save_last": True}, "resume": "last"}
    pl.fit(tmp_path, max_epochs=1, **options)
    restpoint.open(tmp_path).pin("first")
    pl.fit(tmp_path, max_epochs=2, **options)
    follower = restpoint.follow(tmp_path, timeout=0)
    assert [next(follower).step for _ in range(2)] == [4, 8]
    pl.fit(tmp_path, max_epochs=4, **options)
    assert [checkpoint.step for checkpoint in follower] == [12, 16]
