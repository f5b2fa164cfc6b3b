"""The frameworks record their settings with no more code, and the Trainer's edits can take effect."""

import transformers

import restpoint
from support.files import read_files
from support.scripts import with_lightning, with_trainer


def test_the_trainer_records_its_arguments_as_the_stock_ones_are_read(tmp_path):
    options = {"max_steps": 1, "hub_token": "s3cr3t", "lr_scheduler_type": "cosine"}
    with_trainer.fit(tmp_path / "ours", extra={"run_options": {"config": {"dataset": "c4"}}}, **options)
    with_trainer.fit(tmp_path / "stock", trainer=transformers.Trainer, **options)
    ours, stock = (restpoint.open(tmp_path / name).config for name in ("ours", "stock"))
    wanted = {"learning_rate": 0.01, "lr_scheduler_type": "cosine", "hub_token": "<secret>", "max_steps": 1}
    assert {name: ours[name] for name in wanted} == {name: stock[name] for name in wanted} == wanted
    assert ours["dataset"] == "c4"
    assert [key for key, data in read_files(tmp_path / "ours").items() if b"s3cr3t" in data] == []


def test_a_new_rate_and_length_take_effect_under_the_trainer(tmp_path, said):
    def rates(trainer):
        return {row["step"]: row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row}

    edited = {"max_steps": 5, "learning_rate": 0.002, "logging_steps": 1}
    expected = rates(with_trainer.fit(tmp_path / "edited from the start", **edited))
    with_trainer.fit(tmp_path / "run", max_steps=2, logging_steps=1)
    resumed = with_trainer.fit(tmp_path / "run", resume=True, extra={"run_options": {"apply_edits": True}}, **edited)
    assert [rates(resumed)[step] for step in (3, 4, 5)] == [expected[step] for step in (3, 4, 5)]
    assert "learning_rate: 0.01 -> 0.002" in said()


def test_lightning_records_its_hyperparameters_as_its_own_files_are_read(tmp_path):
    for name in ("ours", "stock"):
        with_lightning.fit(tmp_path / name, ours=name == "ours", max_epochs=1, model={"rate": 0.5})
        config = restpoint.open(next((tmp_path / name).glob("*.ckpt"))).config
        assert config == {"rate": 0.5, "data": "map", "workers": 0, "interval": "step"}
