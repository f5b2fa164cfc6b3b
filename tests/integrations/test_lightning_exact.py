"""A fit that is killed after every one of its saves ends where an unbroken one does, and has logged the same."""

import os

import pytest
import torch

from support.comparing import differing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
DRAWS = int(os.environ.get("RESTPOINT_DIFFERENTIAL", 6))


@pytest.fixture(scope="module")
def jobs(pl):
    from support.scripts import lightning_jobs

    return lightning_jobs


def outcome(trainer):
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    scores = [sorted(map(float, callback.best_k_models.values())) for callback in trainer.checkpoint_callbacks]
    return trainer.global_step, trainer.current_epoch, schedulers, scores


def assert_exact(jobs, settings, folder):
    want, got = {}, {}
    unbroken = jobs.fit(folder / "unbroken", settings, want)
    resumed, kills = jobs.fit_killed_at_each_save(folder / "broken", settings, got)
    assert kills == len(list(folder.glob("unbroken/checkpoint-*"))) > 0, settings
    assert outcome(resumed) == outcome(unbroken), settings
    assert not differing(resumed.model.state_dict(), unbroken.model.state_dict()), settings
    assert got == want, settings


@pytest.mark.parametrize(
    "settings",
    [
        {"finetunes": True},
        {"saving": "epochs", "monitor": "train_loss_epoch", "data": "stream"},
        {"saving": "two", "monitor": "val_loss", "patience": 1},
        {"saving": "validations", "monitor": "mean_loss", "val_check_interval": 3, "accumulate_grad_batches": 2},
        {"saving": "epochs", "patience": 1, "val_check_interval": 1},
    ],
    ids=["fine-tuning", "plateau", "early stopping", "accumulating", "stopped inside an epoch"],
)
def test_chosen_jobs(jobs, settings, tmp_path):
    assert_exact(jobs, settings, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_jobs(jobs, seed, tmp_path):
    assert_exact(jobs, jobs.draw(seed), tmp_path)


def test_an_early_stopped_fit_stays_stopped(jobs, tmp_path, said):
    settings = {"saving": "epochs", "patience": 1}
    assert [jobs.fit(tmp_path, settings, {}).current_epoch for _ in range(2)] == [2, 2]
    assert "Early stopping ended this run" in said()
    assert jobs.fit(tmp_path, {"saving": "epochs"}, {}).global_step == 12


def test_a_fit_that_max_steps_has_cut_short_goes_on_inside_its_epoch(pl, tmp_path):
    options = {"saving": {"save_last": True}, "resume": "last", "model": {"interval": "epoch"}}
    pl.fit(tmp_path / "a", max_steps=6, **options)
    resumed, unbroken = pl.fit(tmp_path / "a", seed=1, **options), pl.fit(tmp_path / "b", **options)
    assert not differing(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("data", ["map", "stream"])
def test_a_checkpoint_from_after_the_fit_goes_on_with_the_next_epoch(pl, data, tmp_path):
    pl.fit(tmp_path / "a", max_epochs=1, model={"data": data}).save_checkpoint(tmp_path / "final.ckpt")
    resumed = pl.fit(
        tmp_path / "a", seed=1, resume=tmp_path / "final.ckpt", model={"data": data}, enable_progress_bar=True
    )
    assert not differing(resumed.model.state_dict(), pl.fit(tmp_path / "b", model={"data": data}).model.state_dict())


def test_a_hook_that_needs_the_epochs_batches_does_not_keep_a_fit_from_resuming(pl, tmp_path, said):
    class Collect(pl.lightning.Callback):
        def __init__(self):
            self.losses = []

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.losses.append(outputs["loss"])

        def on_train_epoch_end(self, *_):
            torch.stack(self.losses)

    options = {"saving": {"every_n_train_steps": 4}, "resume": "last", "enable_progress_bar": True}
    pl.fit(tmp_path, Collect(), max_epochs=1, **options)
    assert pl.fit(tmp_path, Collect(), **options).global_step == 12
    assert "save those in on_save_checkpoint" in said()


def test_the_callback_alone_resumes_exactly_from_lightnings_own_files(pl, tmp_path):
    options = {"ours": False, "saving": {"every_n_train_steps": 4, "save_top_k": -1}, "model": {"interval": "epoch"}}
    unbroken = pl.fit(tmp_path / "a", pl.ExactResume(), **options)
    resumed = pl.fit(tmp_path / "b", pl.ExactResume(), seed=1, resume=tmp_path / "a/epoch=0-step=4.ckpt", **options)
    assert not differing(resumed.model.state_dict(), unbroken.model.state_dict())


def test_a_restart_of_a_finished_fit_saves_nothing(pl, tmp_path):
    for _ in range(2):
        pl.fit(tmp_path, saving={"every_n_train_steps": 2, "save_last": True}, max_steps=2, resume="last")
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_metric_that_the_script_now_logs_otherwise_starts_over(jobs, tmp_path, monkeypatch):
    with pytest.raises(jobs.Killed):
        jobs.fit(tmp_path, {}, {}, plugin=jobs.KilledAfterSaving())
    log = jobs.Job.log
    monkeypatch.setattr(jobs.Job, "log", lambda *args, **settings: log(*args, prog_bar=True, **settings))
    assert jobs.fit(tmp_path, {}, {}, max_epochs=1).global_step == 4
