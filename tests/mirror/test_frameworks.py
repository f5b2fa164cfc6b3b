"""The Trainer and Lightning outlive their disk."""

import os
import shutil
import signal

import pytest
import torch

import restpoint
from restpoint import CheckpointError
from restpoint.integrations.lightning import CheckpointIO, load_from_checkpoint
from support import processes
from support.comparing import assert_same_weights, stored_state
from support.files import flip_bit
from support.runs import steps
from support.scripts import with_lightning, with_trainer

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 2}


@pytest.mark.slow
@pytest.mark.parts
def test_a_trainer_that_is_killed_and_loses_its_disk_ends_where_an_unbroken_one_does(local, minio, tmp_path):
    mirror = minio.url()
    # The loss falls, so the best by this measure is the first checkpoint, which only the mirror still has.
    options = BEST | {"metric_for_best_model": "loss", "greater_is_better": True, "resume": True}
    unbroken = with_trainer.fit(tmp_path / "unbroken", **options)
    assert unbroken.state.best_global_step < 3
    killed = processes.run(with_trainer.killed_with_a_mirror, minio.environment, local, mirror, options)
    assert killed == -signal.SIGKILL
    shutil.rmtree(local)
    mirrored = {"extra": {"run_options": {"mirror": mirror}}, "model_seed": 1}
    resumed = with_trainer.fit(local, **options, **mirrored)
    assert_same_weights(resumed.model, unbroken.model)
    assert steps(mirror) == steps(local) == steps(tmp_path / "unbroken")
    assert stored_state(mirror) == stored_state(tmp_path / "unbroken")


def test_a_trainer_that_was_not_asked_to_resume_refuses_a_mirror_with_checkpoints(local, mirror):
    options = {"extra": {"run_options": {"mirror": mirror}}, "max_steps": 1}
    with_trainer.fit(local, **options)
    shutil.rmtree(local)
    with pytest.raises(CheckpointError, match="already holds checkpoints, the newest at step 1"):
        with_trainer.fit(local, **options)


SAVING = {"monitor": "step", "mode": "max", "save_top_k": 2, "save_last": True}


def pointers(folder):
    return {path.name: restpoint.open(path).step for path in folder.glob("*.ckpt")}


@pytest.mark.parametrize("disk", ["empty", "stale", "damaged"])
def test_lightning_goes_on_from_the_mirror_with_its_best_and_its_last(local, mirror, tmp_path, disk):
    def fit(folder, epochs, seed=0, **options):
        return with_lightning.fit(folder, saving=SAVING, max_epochs=epochs, seed=seed, resume="last", **options)

    unbroken = fit(tmp_path / "unbroken", 4)
    fit(local, 1, mirror=mirror)
    shutil.copytree(local, tmp_path / "stale")
    fit(local, 3, mirror=mirror)
    if disk == "damaged":
        flip_bit(f"{restpoint.open(local / 'last.ckpt').location}/model.safetensors")
    else:
        shutil.rmtree(local)
        if disk == "stale":
            (tmp_path / "stale").rename(local)
    resumed = fit(local, 4, seed=1, mirror=mirror)
    assert_same_weights(resumed.lightning_module, unbroken.lightning_module)
    assert resumed.fit_loop.epoch_loop.batch_progress.total.completed == 16
    left_over = {"epoch=0-step=4.ckpt": 4} if disk == "stale" else {}
    assert pointers(mirror) == pointers(local) == pointers(tmp_path / "unbroken") | left_over
    assert steps(mirror) == [*left_over.values(), 12, 16]
    best = os.path.basename(resumed.checkpoint_callback.best_model_path)
    models = [
        load_from_checkpoint(with_lightning.Regression, place / best) for place in (mirror, tmp_path / "unbroken")
    ]
    assert_same_weights(*models)


def test_a_mirror_that_is_one_save_behind_has_a_last_pointer(local, mirror, gate):
    plugin, state = CheckpointIO(mirror=mirror), {"state_dict": {"weight": torch.ones(1)}}
    saves = plugin._saves
    saves.fetch(str(local))
    for step in (1, 2, 3):
        plugin._save(state | {"global_step": step}, str(local / "last.ckpt"))
        saves.wait()
        gate.let_pass(step > 1)
        gate.await_upload(step)
        assert pointers(mirror) == ({"last.ckpt": step - 1} if step > 1 else {})
    gate.let_pass()
    plugin.teardown()
    assert steps(mirror) == steps(local) == [3]


def test_a_first_save_does_not_outrank_a_mirror_that_was_never_loaded(local, mirror):
    def save(step):
        state = {"state_dict": {"weight": torch.ones(1)}, "global_step": step}
        CheckpointIO(mirror=mirror).save_checkpoint(state, local / "last.ckpt")

    save(50)
    shutil.rmtree(local)
    with pytest.raises(CheckpointError, match="has not resumed from it"):
        save(1)
    assert pointers(local) == pointers(mirror) == {"last.ckpt": 50}


@pytest.mark.slow
def test_lightnings_ranks_wait_for_the_download(tmp_path):
    assert processes.torchrun("support.scripts.with_lightning", tmp_path, "first", "mirrored").returncode != 0
    shutil.rmtree(tmp_path / "broken")
    done = processes.torchrun("support.scripts.with_lightning", tmp_path, "second", "mirrored")
    assert done.returncode == 0, done.stderr
    assert_same_weights(*(dict(restpoint.open(tmp_path / name).weights()) for name in ("mirror", "unbroken")))
