import errno
import shutil
import threading

import msgspec
import pytest
import torch
from torch.utils.data import DataLoader

import restpoint
from restpoint._stores import LocalStore
from support.comparing import differing
from support.files import flip_bit
from support.frameworks import Pairs, network
from support.processes import torchrun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
EVERY_STEP = {"every_n_train_steps": 1}


def names(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


def steps(folder):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(folder)]


def assert_same(one, other):
    assert one.global_step == other.global_step
    assert not differing(one.model.state_dict(), other.model.state_dict())


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        (EVERY_STEP, {"model": {"workers": 2}}),
        ({}, {"model": {"interval": "epoch"}}),
        ({}, {"val_check_interval": 2}),
        (EVERY_STEP, {"accumulate_grad_batches": 3}),
        (EVERY_STEP, {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}),
        (EVERY_STEP, {"model": {"data": "two"}}),
        (EVERY_STEP, {"model": {"data": "stream"}}),
        ({"save_on_train_epoch_end": False}, {"model": {"data": "stream"}}),
    ],
    ids=["workers", "epochs", "validations", "accumulating", "reloading", "two loaders", "stream", "stream's end"],
)
def test_a_resume_from_any_checkpoint_is_exact(pl, saving, options, tmp_path):
    unbroken = pl.fit(
        tmp_path / "a", saving={"save_top_k": -1, "filename": "{step}", **saving}, max_epochs=2, **options
    )
    assert len(names(tmp_path / "a")) >= 2
    for name in names(tmp_path / "a")[:5]:
        more = {"resume": tmp_path / "a" / name, "saving": {"save_top_k": 0}, "max_epochs": 2}
        assert_same(unbroken, pl.fit(tmp_path / "b", seed=1, **more, **options))


def test_last_goes_on_again_and_again_under_one_name(pl, tmp_path):
    options = {"saving": {**EVERY_STEP, "save_last": "link"}, "resume": "last", "accumulate_grad_batches": 2}
    for seed, stop in enumerate([1, 2, 5]):
        pl.fit(tmp_path / "broken", seed=seed, max_steps=stop, **options)
    assert_same(pl.fit(tmp_path / "unbroken", **options), pl.fit(tmp_path / "broken", seed=7, **options))
    assert names(tmp_path / "broken") == ["epoch=2-step=6.ckpt", "last.ckpt"]
    assert steps(tmp_path / "broken") == [6]
    assert restpoint.open(tmp_path / "broken" / "last.ckpt").step == 6


def test_it_keeps_the_names_that_lightning_keeps_and_saves_each_state_once(pl, tmp_path):
    options = {"saving": {"monitor": "epoch", "save_top_k": 2, "save_last": True, "filename": "best"}}
    pl.fit(tmp_path / "stock", ours=False, **options)
    trainer = pl.fit(tmp_path / "ours", **options)
    assert names(tmp_path / "ours") == names(tmp_path / "stock") == ["best-v1.ckpt", "best.ckpt", "last.ckpt"]
    assert steps(tmp_path / "ours") == sorted({restpoint.open(path).step for path in tmp_path.glob("stock/*.ckpt")})
    trainer.validate(ckpt_path="best", verbose=False)
    assert not differing(restpoint.open(tmp_path / "ours", step=4).weights(), trainer.model.state_dict())


def test_training_goes_on_during_a_save_and_a_failed_one_costs_no_checkpoint(pl, tmp_path, monkeypatch):
    went_on, write = threading.Event(), LocalStore.write

    def failing(store, key, *args, **kwargs):
        if "checkpoint-2" in store.locate(key):
            assert went_on.wait(60)
            raise restpoint.StorageError(f"errno {errno.ENOSPC}")
        return write(store, key, *args, **kwargs)

    class Notice(pl.lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                went_on.set()

    monkeypatch.setattr(LocalStore, "write", failing)
    with pytest.raises(restpoint.StorageError):
        pl.fit(tmp_path, Notice(), saving={**EVERY_STEP, "save_last": True})
    assert went_on.is_set()
    assert names(tmp_path) == ["epoch=0-step=1.ckpt", "last.ckpt"]
    assert restpoint.open(tmp_path / "last.ckpt").verify()


def test_load_from_checkpoint(pl, tmp_path, said):
    from restpoint.integrations.lightning import load_from_checkpoint

    trainer = pl.fit(tmp_path, model={"rate": 0.02}, max_epochs=1)
    trainer.model.hparams["activation"] = torch.nn.ReLU
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert "activation are not plain data" in said()
    for path in (tmp_path / "final.ckpt", tmp_path / "checkpoint-4", tmp_path):
        model = load_from_checkpoint(pl.Regression, path, workers=3)
        assert (model.hparams.rate, model.hparams.workers) == (0.02, 3)
        assert not differing(model.state_dict(), trainer.model.state_dict())


def test_it_goes_on_from_lightnings_own_file(pl, tmp_path, said):
    saving = {"every_n_train_steps": 2, "save_last": True}
    pl.fit(tmp_path, ours=False, saving=saving, max_steps=6)
    assert pl.fit(tmp_path, saving=saving, resume="last").global_step == 12
    assert "epoch 1 may repeat or skip" in said()
    assert restpoint.open(tmp_path / "last.ckpt").step == 12


def test_damage_and_stray_names_are_refused(pl, tmp_path):
    pl.fit(tmp_path / "run", max_epochs=1, saving={"save_last": True})
    plugin = pl.CheckpointIO()
    shutil.copy(tmp_path / "run" / "last.ckpt", tmp_path)
    with pytest.raises(restpoint.NotFoundError, match="only names its checkpoint"):
        plugin.load_checkpoint(tmp_path / "last.ckpt")
    (tmp_path / "last.ckpt").write_text('{"restpoint":"../run/checkpoint-4"}')
    with pytest.raises(restpoint.DamagedError):
        plugin.load_checkpoint(tmp_path / "last.ckpt")
    flip_bit(tmp_path / "run" / "checkpoint-4" / "model.safetensors")
    with pytest.raises(restpoint.DamagedError, match=r"model\.safetensors"):
        plugin.load_checkpoint(tmp_path / "run" / "last.ckpt")


KEEP_ALL = {**EVERY_STEP, "save_top_k": -1, "filename": "{step}", "save_last": True}


@pytest.mark.parametrize("resume", ["last", "last.ckpt"])
@pytest.mark.parametrize("broken", ["checkpoint-3/model.safetensors", "checkpoint-3/restpoint.json", "last.ckpt"])
def test_a_fit_falls_back_past_damage_and_keeps_it(pl, resume, broken, tmp_path, said):
    pl.fit(tmp_path / "a", saving=KEEP_ALL, max_steps=3)
    (tmp_path / "a/step=3.ckpt").unlink()
    if broken == "last.ckpt":
        (tmp_path / "a" / broken).write_bytes(b"")
    else:
        flip_bit(tmp_path / "a" / broken)
    resume = resume if resume == "last" else tmp_path / "a" / resume
    resumed = pl.fit(tmp_path / "a", saving=KEEP_ALL, max_steps=4, seed=1, resume=resume)
    assert_same(resumed, pl.fit(tmp_path / "b", max_steps=4))
    assert "Falling back to" in said()
    assert (tmp_path / "a/checkpoint-3/model.safetensors").exists()
    assert [name for name in names(tmp_path / "a") if "last" in name] == ["last.ckpt"]


def test_a_fit_never_starts_afresh_beside_a_committed_checkpoint(pl, tmp_path, said):
    saving = {**EVERY_STEP, "save_last": True}
    pl.fit(tmp_path / "a", saving=saving, max_steps=1)
    for name in names(tmp_path / "a"):  # As after a kill between the commit and its pointer files.
        (tmp_path / "a" / name).unlink()
    for copy in ("damaged", "again"):
        shutil.copytree(tmp_path / "a", tmp_path / copy)
    resumed = pl.fit(tmp_path / "a", saving=saving, max_steps=3, seed=1, resume="last")
    assert_same(resumed, pl.fit(tmp_path / "b", max_steps=3))
    assert (steps(tmp_path / "a"), names(tmp_path / "a")) == ([3], ["epoch=0-step=3.ckpt", "last.ckpt"])
    flip_bit(tmp_path / "damaged/checkpoint-1/model.safetensors")
    with pytest.raises(restpoint.DamagedError, match="can go on from none"):
        pl.fit(tmp_path / "damaged", saving=saving, resume="last")
    assert "starts from zero" not in said()
    pl.fit(tmp_path / "again", saving=saving, max_steps=1)
    assert "starts from zero, beside" in said()


def test_a_pointer_never_loads_another_runs_weights(pl, tmp_path):
    from restpoint.integrations.lightning import load_from_checkpoint

    for seed, run in enumerate("ab"):
        pl.fit(tmp_path / run, seed=seed, max_epochs=1, saving={"save_last": True})
    stray = shutil.copy(tmp_path / "a/last.ckpt", tmp_path / "b")
    for load in (
        restpoint.open,
        lambda path: load_from_checkpoint(pl.Regression, path),
        lambda path: pl.fit(tmp_path / "b", resume="last"),
    ):
        with pytest.raises(restpoint.MismatchError, match="written for another checkpoint-4"):
            load(stray)
    (tmp_path / "b/epoch=0-step=4.ckpt").unlink()
    pl.CheckpointIO().remove_checkpoint(stray)
    assert steps(tmp_path / "b") == [4]
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    assert restpoint.open(tmp_path / "moved/last.ckpt").step == 4


def test_what_an_accelerator_saved_is_loaded_to_the_cpu(pl, tmp_path, monkeypatch):
    from restpoint._native.reader import NativeReader

    pl.fit(tmp_path, max_epochs=1)
    read = NativeReader._tensors

    def from_a_gpu(reader, records):
        return read(reader, [msgspec.structs.replace(record, device="cuda") for record in records])

    monkeypatch.setattr(NativeReader, "_tensors", from_a_gpu)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    checkpoint = pl.CheckpointIO().load_checkpoint(tmp_path / "epoch=0-step=4.ckpt")
    tensors = [*checkpoint["state_dict"].values(), *checkpoint["optimizer_states"][0]["state"][0].values()]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


def test_a_logger_of_models_gets_a_warning_and_on_commit_gets_the_weights(pl, tmp_path, said):
    from lightning.pytorch.loggers import CSVLogger

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, checkpoint_callback):
            pass

    pl.fit(tmp_path / "a", max_epochs=1, logger=CSVLogger(tmp_path))
    assert "log checkpoints" not in said()
    uploaded = []
    plugin = pl.CheckpointIO(on_commit=lambda checkpoint: uploaded.append(dict(checkpoint.weights())))
    trainer = pl.fit(tmp_path / "b", ours=False, plugins=[plugin], max_epochs=1, logger=Uploader(tmp_path))
    assert "Uploader is set to log checkpoints" in said()
    assert not differing(uploaded[0], trainer.model.state_dict())
    with pytest.raises(TypeError, match="does not take 'keep'"):
        pl.CheckpointIO(keep=2)


def fabric_objects(pl, seed):
    fabric = pl.lightning.Fabric(accelerator="cpu", plugins=[pl.CheckpointIO()])
    torch.manual_seed(seed)
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(Pairs(), batch_size=6, shuffle=True))

    def step(batch):
        fabric.backward(torch.nn.functional.mse_loss(model(batch[0]), batch[1]))
        optimizer.step()
        optimizer.zero_grad()

    return fabric, {"model": model, "optimizer": optimizer, "data": loader}, step


def test_fabric_saves_and_loads(pl, tmp_path):
    fabric, state, step = fabric_objects(pl, 0)
    state["data"] = restpoint.resumable(state["data"])
    for number in (1, 2):
        step(next(iter(state["data"])))
        fabric.save(tmp_path / "state.ckpt", state | {"step": number})
    assert steps(tmp_path) == [2]
    fabric, other, _ = fabric_objects(pl, 1)
    other["data"] = restpoint.resumable(other["data"])
    assert fabric.load(tmp_path / "state.ckpt", other) == {"step": 2}
    assert not differing(state["model"].state_dict(), other["model"].state_dict())
    assert not differing(*(one["optimizer"].state_dict()["state"][0] for one in (state, other)))
    assert torch.equal(next(iter(state["data"]))[0], next(iter(other["data"]))[0])


def test_fabrics_objects_go_into_a_run(pl, tmp_path):
    def train(folder, seed, total):
        _, state, step = fabric_objects(pl, seed)
        with restpoint.Run(folder, state, progress=False) as run:
            while run.step < total:
                for batch in state["data"]:
                    step(batch)
                    run.advance()
                    if run.step == total:
                        break
        return state["model"].state_dict()

    train(tmp_path / "broken", 0, 6)
    assert not differing(train(tmp_path / "broken", 1, 10), train(tmp_path / "unbroken", 0, 10))


@pytest.mark.slow
def test_two_ranks_are_killed_and_resume_exactly_or_on_one(pl, tmp_path, said):
    killed = torchrun("support.scripts.with_lightning", tmp_path, "first")
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert restpoint.open(tmp_path / "broken" / "last.ckpt").step in (6, 7)
    shutil.copytree(tmp_path / "broken", tmp_path / "alone")
    assert pl.fit(tmp_path / "alone", resume=tmp_path / "alone" / "last.ckpt").global_step == 12
    assert "Epoch 1 goes on with the" in said()
    resumed = torchrun("support.scripts.with_lightning", tmp_path, "second")
    assert resumed.returncode == 0, resumed.stderr
    assert not differing(*(restpoint.open(tmp_path / name, step=12).weights() for name in ("unbroken", "broken")))
