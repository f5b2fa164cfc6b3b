"""The Trainer on iterable datasets that a resume has to read again."""

import pytest
from torch.utils.data import IterableDataset

import restpoint
from support.comparing import differing


def shuffled():
    datasets = pytest.importorskip("datasets")
    tokens = [[n % 30, n // 30, 1] for n in range(40)]
    rows = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    return rows.to_iterable_dataset(4).shuffle(seed=1, buffer_size=12)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_shuffled_stream_resumes_exactly_in_either_epoch(hf, tmp_path, workers, said):
    options = {"max_steps": 8, "dataloader_num_workers": workers}
    unbroken = hf.fit(tmp_path / "unbroken", dataset=shuffled(), **options)
    for step in (2, 5, 7):
        start = str(tmp_path / f"unbroken/checkpoint-{step}")
        resumed = hf.fit(tmp_path / str(step), resume=start, dataset=shuffled(), model_seed=1, **options)
        assert not differing(unbroken.model.state_dict(), resumed.model.state_dict())
    assert "batches of epoch 1 are read again" in said()
    assert "not exact" not in said()


@pytest.mark.parametrize("step", [1, 2])
def test_a_stream_goes_on_when_max_steps_is_raised(hf, tmp_path, step):
    options = {"lr_scheduler_type": "constant"}
    unbroken = hf.fit(tmp_path / "unbroken", dataset=shuffled(), max_steps=6, **options)
    hf.fit(tmp_path / "short", dataset=shuffled(), max_steps=2, **options)
    start = str(tmp_path / f"short/checkpoint-{step}")
    resumed = hf.fit(tmp_path / "longer", resume=start, dataset=shuffled(), max_steps=6, **options)
    assert not differing(unbroken.model.state_dict(), resumed.model.state_dict())


def test_a_subclass_can_do_without_the_replay(hf, tmp_path, said):
    class Hurried(hf.Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            restpoint.resumable(loader, replay=False)
            return loader

    for steps in (2, 3):
        hf.fit(tmp_path, resume=True, dataset=shuffled(), trainer=Hurried, max_steps=steps)
    assert "leaves out its shuffle buffer, and replay is False" in said()
    assert "are read again" not in said()


def test_the_advice_for_a_stream_that_has_shrunk_is_the_trainers_own(hf, tmp_path):
    class Shorter(IterableDataset):
        def __iter__(self):
            return map(hf.Samples("gpt2").__getitem__, range(8))

    hf.fit(tmp_path, dataset=hf.SampleStream(), max_steps=2)
    with pytest.raises(restpoint.MismatchError, match=r"now ends after 2\. .* set ignore_data_skip=True"):
        hf.fit(tmp_path, resume=True, dataset=Shorter(), max_steps=3)
    assert hf.fit(tmp_path, resume=True, dataset=Shorter(), max_steps=3, ignore_data_skip=True).state.global_step == 3
