"""What a Trainer subclass saves, loads and trains beside its model."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import restpoint
from support.comparing import differing


def mixed(kind, side="mixin first"):
    """Give a subclass restpoint's checkpoints. `kind` makes it from its base class."""
    import transformers

    from restpoint.integrations.transformers import Trainer, TrainerMixin

    if side == "on top":
        return kind(Trainer)
    return type("Mixed", (TrainerMixin if side == "mixin first" else Trainer, kind(transformers.Trainer)), {})


def with_a_scale(saves_in, loads_in):
    """A subclass whose loss has a factor that shrinks, and that it keeps in a file of its own."""

    def kind(base):
        class Scaled(base):
            scale = 1.0

            def compute_loss(self, *args, **kwargs):
                self.scale *= 0.9
                return self.scale * super().compute_loss(*args, **kwargs)

        def save(self, first=None, *args, **kwargs):
            getattr(super(Scaled, self), saves_in)(first, *args, **kwargs)
            own = os.path.join(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder = Path(own if saves_in == "_save_checkpoint" else first, "more")
            folder.mkdir()
            (folder / "scale.json").write_text(json.dumps(self.scale))

        def load(self, folder, *args, **kwargs):
            if loads_in.startswith("_load") and folder:
                self.scale = json.loads(Path(folder, "more/scale.json").read_text())
            return getattr(super(Scaled, self), loads_in)(folder, *args, **kwargs)

        def train(self, resume_from_checkpoint=None, *args, **kwargs):
            if resume_from_checkpoint:
                self.scale = json.loads(Path(resume_from_checkpoint, "more/scale.json").read_text())
            return super(Scaled, self).train(resume_from_checkpoint, *args, **kwargs)

        setattr(Scaled, saves_in, save)
        setattr(Scaled, loads_in, train if loads_in == "train" else load)
        return Scaled

    return kind


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name not in (".restpoint", "metrics.jsonl"))


def assert_same(one, other):
    assert not differing(one.model.state_dict(), other.model.state_dict())


@pytest.mark.parametrize(
    ("saves_in", "loads_in", "side"),
    [
        ("_save", "_load_from_checkpoint", "mixin first"),
        ("_save", "train", "mixin first"),
        ("save_model", "_load_rng_state", "on top"),
        ("_save_checkpoint", "_load_optimizer_and_scheduler", "mixin first"),
        ("_save_checkpoint", "_load_from_checkpoint", "on top"),
        ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler", "Trainer first"),
    ],
)
def test_a_subclass_finds_what_it_wrote(hf, saves_in, loads_in, side, tmp_path):
    options = {"trainer": mixed(with_a_scale(saves_in, loads_in), side), "save_steps": 2, "resume": True}
    unbroken = hf.fit(tmp_path / "unbroken", save_total_limit=1, **options)
    assert names_in(tmp_path / "unbroken") == ["checkpoint-6"]
    assert not {"optimizer.pt", "training_args.bin", "training_model"} & {*names_in(tmp_path / "unbroken/checkpoint-6")}
    with pytest.raises(InterruptedError):
        hf.fit(tmp_path / "broken", hf.Interrupt(5), **options)
    assert_same(unbroken, hf.fit(tmp_path / "broken", model_seed=1, **options))


def test_its_files_are_checked_and_never_rewritten(hf, tmp_path, said):
    options = {"trainer": mixed(with_a_scale("_save_checkpoint", "_load_from_checkpoint")), "save_steps": 2}
    unbroken = hf.fit(tmp_path, **options)
    file = tmp_path / "checkpoint-6/more/scale.json"
    file.write_text(wrong := file.read_text().replace("0", "1", 1))
    with pytest.raises(restpoint.DamagedError, match=r"scale\.json"):
        restpoint.open(tmp_path).verify()
    assert_same(unbroken, hf.fit(tmp_path, resume=True, model_seed=1, **options))
    assert file.read_text() == wrong
    assert json.loads((tmp_path / "checkpoint-6-2/more/scale.json").read_text()) == unbroken.scale
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6", "checkpoint-6-2"]


def test_what_a_kill_leaves_of_its_files_is_cleared_away(hf, tmp_path):
    def kind(base):
        class Copying(base):
            def _save(self, output_dir=None, state_dict=None):
                torch.save(self.args, os.path.join(output_dir, "training_args.bin"))
                if not (tmp_path / "killed").exists():
                    shutil.copytree(tmp_path / "run", tmp_path / "killed")

        return Copying

    hf.fit(tmp_path / "run", trainer=mixed(kind), max_steps=1)
    assert "training_args.bin" in names_in(tmp_path / "killed/checkpoint-1")
    assert restpoint.checkpoints(tmp_path / "killed") == []
    hf.fit(tmp_path / "killed", trainer=mixed(kind), max_steps=1, resume=True)
    assert names_in(tmp_path / "killed") == ["checkpoint-1"]
    restpoint.open(tmp_path / "killed").verify()


@pytest.mark.parametrize("model", ["gpt2", "lora"])
@pytest.mark.parametrize("way", ["state_dict", "swap", "copy"])
def test_other_weights_that_it_saves_stay_apart_from_the_live_ones(hf, model, way, tmp_path):
    def kind(base):
        class Zeroing(base):
            def _save(self, output_dir=None, state_dict=None):
                if way == "state_dict":
                    return super()._save(output_dir, {k: 0 * v for k, v in self.model.state_dict().items()})
                target = self.model if way == "swap" else copy.deepcopy(self.model)
                before = copy.deepcopy(target.state_dict())
                for parameter in target.parameters():
                    parameter.data.zero_()
                target.save_pretrained(output_dir)
                return target.load_state_dict(before)

        return Zeroing

    options = {"trainer": mixed(kind), "kind": model, "save_steps": 4}
    unbroken = hf.fit(tmp_path / "a", **options)
    theirs = load_file(tmp_path / "a/checkpoint-4" / ("adapter_" * (model == "lora") + "model.safetensors"))
    assert not any(tensor.any() for tensor in theirs.values())
    assert_same(unbroken, hf.fit(tmp_path / "b", resume=str(tmp_path / "a/checkpoint-4"), **options))
    restpoint.open(tmp_path / "a").verify()


def test_a_subclass_that_edits_the_stock_files_gets_them(hf, tmp_path, said):
    def kind(base):
        class Editing(base):
            def _save(self, output_dir=None, state_dict=None):
                super()._save(output_dir, state_dict)
                file = Path(output_dir, "config.json")
                file.write_text(json.dumps(json.loads(file.read_text()) | {"mine": 7}))

        return Editing

    unbroken = hf.fit(tmp_path / "a", trainer=mixed(kind), save_steps=4)
    assert said().count("reads the stock Trainer's files") == 1
    assert type(unbroken.model).from_pretrained(tmp_path / "a/checkpoint-6").config.mine == 7
    assert_same(unbroken, hf.fit(tmp_path / "b", trainer=mixed(kind), resume=str(tmp_path / "a/checkpoint-4")))


def test_a_subclass_may_pass_over_a_save(hf, tmp_path):
    def kind(base):
        class Late(base):
            def _save_checkpoint(self, model, trial):
                if self.state.global_step > 4:
                    super()._save_checkpoint(model, trial)

        return Late

    hf.fit(tmp_path, trainer=mixed(kind, "on top"))
    assert names_in(tmp_path) == ["checkpoint-5", "checkpoint-6"]


def test_save_model_outside_a_checkpoint_is_the_stock_one(hf, tmp_path):
    trainer = hf.fit(tmp_path / "run", trainer=mixed(with_a_scale("_save", "_load_from_checkpoint")), max_steps=1)
    trainer.save_model(str(tmp_path / "final"))
    assert {"model.safetensors", "config.json", "more"} <= {*names_in(tmp_path / "final")}


def with_companions(base):
    class Distilling(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.losses = {"main": torch.nn.ModuleDict({"model": self.model, "head": torch.nn.Linear(1, 1)})}
            self.teacher, self.follower = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
            torch.nn.init.ones_(self.teacher.weight)

        def create_optimizer(self, *args):
            self.optimizer = torch.optim.AdamW(self.losses["main"].parameters(), 0.01)

        def compute_loss(self, *args, **kwargs):
            head = self.losses["main"]["head"]
            head.zero_grad()
            self.follower.weight.data.lerp_(head.weight.data, 0.5)
            loss = head(super().compute_loss(*args, **kwargs)[None]).square().sum()
            return loss * self.teacher.weight.item() * self.follower.weight.item()

    return Distilling


def test_modules_that_train_outside_the_model_are_saved_and_frozen_ones_are_not(hf, tmp_path):
    class Average(hf.transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.model = copy.deepcopy(model)

        def on_step_end(self, args, state, control, model, **_):
            for mine, live in zip(self.model.parameters(), model.parameters(), strict=True):
                mine.data.lerp_(live.data, 0.1)

    averages, options = [Average(), Average()], {"trainer": mixed(with_companions), "save_steps": 4}
    unbroken = hf.fit(tmp_path / "a", averages[0], **options)
    resumed = hf.fit(tmp_path / "b", averages[1], resume=str(tmp_path / "a/checkpoint-4"), model_seed=1, **options)
    assert_same(unbroken, resumed)
    assert_same(*averages)
    saved = restpoint.open(tmp_path / "a")._reader.entries["companions"].value()
    assert sorted(saved) == ["Average.model", "follower", "losses.main"]
    assert sorted(saved["losses.main"]) == ["head.bias", "head.weight"]


def test_a_teacher_that_is_cast_during_training_does_not_keep_a_run_from_resuming(hf, tmp_path):
    class Teacher(hf.transformers.TrainerCallback):
        def __init__(self):
            self.model = torch.nn.Linear(2, 2)

        def on_step_begin(self, *_, **__):
            self.model.bfloat16()

    teachers = [Teacher(), Teacher()]
    hf.fit(tmp_path, teachers[0], max_steps=1)
    hf.fit(tmp_path, teachers[1], max_steps=2, resume=True)
    assert_same(*teachers)


def test_an_optimizer_that_is_not_saved_is_named(hf, tmp_path, said):
    def train(folder, is_given):
        critic = torch.nn.Linear(1, 1)
        state = {"critic": critic, "critic_optimizer": torch.optim.Adam(critic.parameters())}
        trainer = hf.make(folder, max_steps=2, extra={"extra_state": state} if is_given else {})
        vars(trainer).update(state)
        trainer.train()

    train(tmp_path / "a", is_given=True)
    assert "not be exact" not in said()
    train(tmp_path / "b", is_given=False)
    assert said().count("the optimizer critic_optimizer (add it to extra_state") == 1
