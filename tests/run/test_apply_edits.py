"""With apply_edits, the rates after a resume are those of an unbroken run of the edited script."""

import json
import logging

import pytest
import torch
from torch.optim import lr_scheduler as lr

from restpoint import CheckpointError
from support.comparing import copy_of_state, same
from support.training import quiet_run, tiny_model, train_step


def transformers_schedule(name):
    def build(optimizer, length):
        from transformers import get_scheduler

        return get_scheduler(name, optimizer, num_warmup_steps=2, num_training_steps=length)

    return build


def warm_then_cosine(optimizer, length):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=2), lr.CosineAnnealingLR(optimizer, length)]
    return lr.SequentialLR(optimizer, parts, [2])


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lr.CosineAnnealingLR,
    "step": lambda optimizer, length: lr.StepLR(optimizer, length // 6),
    "multistep": lambda optimizer, length: lr.MultiStepLR(optimizer, [length // 6, length // 2]),
    "exponential": lambda optimizer, length: lr.ExponentialLR(optimizer, 1 - 1 / length),
    "polynomial": lr.PolynomialLR,
    "restarts": lambda optimizer, length: lr.CosineAnnealingWarmRestarts(optimizer, length // 4, 2),
    "one cycle": lambda optimizer, length: lr.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=length),
    "cyclic": lambda optimizer, length: lr.CyclicLR(optimizer, 1e-4, optimizer.defaults["lr"], length // 4),
    "closure": lambda optimizer, length: lr.LambdaLR(optimizer, lambda step: 1 - step / length),
    "multiplicative": lambda optimizer, length: lr.MultiplicativeLR(optimizer, lambda step: 1 - 1 / length),
    "sequential": warm_then_cosine,
    "chained": lambda o, length: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, length // 2), lr.ExponentialLR(o, 0.9)]),
    "transformers linear": transformers_schedule("linear"),
    "transformers cosine": transformers_schedule("cosine"),
}


def session(location, total, schedule, *, rate=0.01, decay=0.1, length=12, apply=True, before=None, **settings):
    """Return the settings that each step ran with."""
    model = tiny_model()
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "weight_decay": 0.0}]
    state = {"model": model, "optimizer": torch.optim.AdamW(groups, lr=rate, weight_decay=decay, **settings)}
    if (scheduler := schedule(state["optimizer"], length)) is not None:
        state["scheduler"] = scheduler
    used = {}
    with quiet_run(location, state, apply_edits=apply) as run:
        if before is not None:
            before(state)
        for step in run.steps(total):
            used[step] = [(float(g["lr"]), g["weight_decay"], g["betas"]) for g in state["optimizer"].param_groups]
            train_step(state)
            if scheduler is not None:
                scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
    return used, state


def forget_the_record(location):
    record = location / ".restpoint/start-000001.json"
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "settings"}))


@pytest.mark.parametrize("edit", [{}, {"rate": 0.002}, {"decay": 0.5}, {"length": 24}], ids=str)
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_edit_takes_effect_at_once_lasts_and_survives_the_next_resume(tmp_path, said, name, edit):
    schedule = SCHEDULES[name]
    expected, _ = session(tmp_path / "edited from the start", 10, schedule, **edit)
    _, saved = session(tmp_path / "run", 5, schedule)

    def has_the_saved_moments(state):
        assert same(state["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])

    used = session(tmp_path / "run", 7, schedule, before=has_the_saved_moments, **edit)[0]
    used |= session(tmp_path / "run", 10, schedule, apply=False, **edit)[0]
    assert used == {step: expected[step] for step in range(6, 11)}
    assert "overrode" not in said()


def test_without_an_edit_it_changes_nothing_not_even_a_rate_that_was_set_by_hand(tmp_path, said):
    def halve(state):
        state["optimizer"].param_groups[0]["lr"] /= 2

    for name in ("cosine", "closure"):
        saved = copy_of_state(session(tmp_path / name, 3, SCHEDULES[name], before=halve)[1])
        assert same(copy_of_state(session(tmp_path / name, 3, SCHEDULES[name])[1]), saved)
    assert "take effect" not in said()


def test_an_edit_that_was_overridden_at_first_can_be_applied_later(tmp_path, said):
    session(tmp_path, 2, SCHEDULES["none"])
    assert session(tmp_path, 3, SCHEDULES["none"], rate=0.5, apply=False)[0][3][0][0] == 0.01
    assert "set apply_edits=True" in said()
    assert session(tmp_path, 4, SCHEDULES["none"], rate=0.5)[0][4][0][0] == 0.5


@pytest.mark.parametrize(
    ("edit", "rate", "words"),
    [({"rate": 0.5}, 0.5, "starts again from the script's"), ({"length": 0}, 0.001, "stays as it was saved")],
)
def test_a_schedule_that_follows_a_metric_says_what_was_done(tmp_path, said, edit, rate, words):
    def plateau(optimizer, length):
        return lr.ReduceLROnPlateau(optimizer, patience=length // 6)

    session(tmp_path, 5, plateau)
    used, state = session(tmp_path, 6, plateau, **edit)
    assert (used[6][0][0], state["scheduler"].best) == (rate, 1.0)
    assert state["scheduler"].patience == edit.get("length", 12) // 6
    assert "may depend on more than the step" in said()
    assert words in said()


def test_a_rate_that_is_a_tensor_stays_one(tmp_path):
    expected = session(tmp_path / "a", 6, SCHEDULES["cosine"], rate=torch.tensor(0.5))[0]
    session(tmp_path / "b", 5, SCHEDULES["cosine"], rate=torch.tensor(0.01))
    used, state = session(tmp_path / "b", 6, SCHEDULES["cosine"], rate=torch.tensor(0.5))
    assert used[6] == expected[6]
    assert isinstance(state["optimizer"].param_groups[0]["lr"], torch.Tensor)


def test_a_setting_that_the_moments_depend_on_is_left_with_a_warning(tmp_path, said):
    session(tmp_path, 2, SCHEDULES["none"])
    session(tmp_path, 3, SCHEDULES["none"], amsgrad=True)
    assert "optimizer.param_groups.0.amsgrad is False, not True" in said()


def test_a_schedule_that_now_ends_before_the_checkpoint_is_an_error(tmp_path):
    session(tmp_path, 8, SCHEDULES["one cycle"])
    with pytest.raises(CheckpointError, match="cannot go on from its step 8"):
        session(tmp_path, 9, SCHEDULES["one cycle"], length=6)


@pytest.mark.parametrize("name", ["none", "cosine", "transformers linear"])
def test_a_run_from_before_the_records_takes_the_scripts_rate_and_schedule(tmp_path, caplog, name):
    edit = {"rate": 0.002, "decay": 0.5, "length": 24}
    expected, _ = session(tmp_path / "edited from the start", 7, SCHEDULES[name], **edit)
    session(tmp_path / "run", 5, SCHEDULES[name])
    forget_the_record(tmp_path / "run")
    with caplog.at_level(logging.WARNING):
        assert session(tmp_path / "run", 7, SCHEDULES[name], **edit)[0] == {6: expected[6], 7: expected[7]}
    assert "has no record" in caplog.text


class Warmup:
    """A hand-written scheduler, which descends from no class of torch's."""

    def __init__(self, optimizer, length):
        self.optimizer, self._plan = optimizer, {"peak": optimizer.defaults["lr"], "length": length, "done": 0}

    def step(self):
        self._plan["done"] += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self._plan["peak"] * self._plan["done"] / self._plan["length"]

    def state_dict(self):
        return {"_plan": dict(self._plan)}

    def load_state_dict(self, state):
        self._plan = dict(state["_plan"])


def test_a_hand_written_scheduler_takes_its_edited_fields_and_keeps_its_count(tmp_path, said):
    expected, _ = session(tmp_path / "edited from the start", 8, Warmup, rate=0.002, length=24)
    session(tmp_path / "run", 5, Warmup)
    used, _ = session(tmp_path / "run", 8, Warmup, rate=0.002, length=24)
    assert (used[6][0][0], used[7], used[8]) == (0.002, expected[7], expected[8])
    assert "was not replayed" in said()
    assert "overrode" not in said()


@pytest.mark.parametrize("has_record", [True, False])
def test_a_subclass_that_keeps_its_own_count_does_not_start_again(tmp_path, said, has_record):
    def rex(optimizer, length):
        return pytest.importorskip("pytorch_optimizer").REXScheduler(optimizer, length, optimizer.defaults["lr"])

    expected, _ = session(tmp_path / "edited from the start", 8, rex, rate=0.002)
    session(tmp_path / "run", 5, rex)
    if not has_record:
        forget_the_record(tmp_path / "run")
    used, _ = session(tmp_path / "run", 8, rex, rate=0.002)
    assert (used[7], used[8]) == (expected[7], expected[8])
    assert "was not replayed" in said()
