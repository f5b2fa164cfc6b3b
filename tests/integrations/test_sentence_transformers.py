"""sentence-transformers, whose Trainer writes and reads its model in a layout of its own."""

import shutil

import pytest

import restpoint
from support.comparing import differing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(hf, tmp_path_factory):
    from restpoint.integrations.transformers import TrainerMixin
    from support.scripts import differential

    differential.save_bases(bases := tmp_path_factory.mktemp("bases"))
    stock = differential.CLASSES["sentences"]

    def train(folder, resume=None, *, ours=True, lora=False, loss="ranking", **arguments):
        hf.transformers.set_seed(0)
        common = {"output_dir": str(folder), "max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        common |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "learning_rate": 0.01} | arguments
        kind = type("Mixed", (TrainerMixin, stock), {}) if ours else stock
        trainer = differential.make_trainer(kind, "sentences", common, bases, loss=loss, batch_sampler="batch_sampler")
        if lora:
            trainer.model.add_adapter(differential.peft.LoraConfig(r=2, target_modules=["query"]))
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    return train


def loaded(model, folder):
    return type(model)(str(folder), device="cpu")


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_loads_in_its_library_and_resumes(train, lora, tmp_path):
    model = train(tmp_path / "a", lora=lora)
    assert (loaded(model, tmp_path / "a/checkpoint-4").encode(["w4 w5"]) == model.encode(["w4 w5"])).all()
    assert lora or not (tmp_path / "a/checkpoint-4/training_model").exists()
    restpoint.open(tmp_path / "a").verify()
    resumed = train(tmp_path / "b", str(tmp_path / "a/checkpoint-2"), lora=lora)
    assert not differing(resumed.state_dict(), model.state_dict())


def test_the_best_is_loaded_at_the_end_from_a_checkpoint_with_only_weights(train, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    model = train(tmp_path, load_best_model_at_end=True, save_only_model=True, **best)
    worst = restpoint.open(tmp_path, step="highest:eval_loss")
    assert not differing(loaded(model, worst.location).state_dict(), model.state_dict())
    assert not differing(worst.weights(), model.state_dict())


def test_it_goes_on_from_the_stock_trainers_checkpoint(train, tmp_path, said):
    train(tmp_path, ours=False, loss="softmax")
    shutil.rmtree(tmp_path / "checkpoint-4")
    saved = train(tmp_path, True, loss="softmax", max_steps=2)
    assert not differing(saved.state_dict(), loaded(saved, tmp_path / "checkpoint-2").state_dict())
    assert "does not hold the weights of loss" in said()
    train(tmp_path, True, loss="softmax")
    assert restpoint.open(tmp_path).step == 4
