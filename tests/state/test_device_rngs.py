"""The RNGs of accelerators, with CPU generators standing in for those of the devices."""

import pytest
import torch

import restpoint
from restpoint._device import Device
from restpoint._state import rng


class Gpu(Device):
    has_rng = True

    def __init__(self, index):
        super().__init__(torch.device("cuda", index))
        self.generator = torch.Generator().manual_seed(index)
        self.get_rng_state, self.set_rng_state = self.generator.get_state, self.generator.set_state

    def draw(self):
        return torch.rand(3, generator=self.generator).tolist()


def machine(monkeypatch, count, *, current, with_model=None):
    gpus = [Gpu(index) for index in range(count)]
    monkeypatch.setattr(rng, "accelerators", lambda **_: gpus)
    monkeypatch.setattr(rng, "current_accelerator", lambda **_: gpus[current])
    monkeypatch.setattr(rng, "devices_of", lambda tensors: [with_model and gpus[with_model] for _ in tensors])
    return gpus


@pytest.mark.parametrize(("before", "after"), [((4, 1), (8, 5)), ((8, 5), (1, 0)), ((2, 1), (2, 0)), ((2, 1), (2, 1))])
@pytest.mark.parametrize("selected", [True, False], ids=["set_device", "only the model is moved"])
def test_the_device_that_trains_goes_on_with_the_stream_of_the_one_that_did(
    tmp_path, monkeypatch, before, after, selected
):
    def on(count, index):
        return machine(monkeypatch, count, current=index * selected, with_model=None if selected else index or None)

    trained = on(*before)
    with restpoint.Run(tmp_path, {"model": torch.nn.Linear(1, 1)}) as run:
        trained[before[1]].draw()
        run.advance()
    resumed = on(*after)
    with restpoint.Run(tmp_path, {"model": torch.nn.Linear(1, 1)}):
        draws = [gpu.draw() for gpu in resumed]
    assert draws[after[1]] == trained[before[1]].draw()
    assert len(set(map(tuple, draws))) == len(draws)


def test_a_process_that_uses_all_its_devices_gets_each_stream_back(tmp_path, monkeypatch, said):
    trained = machine(monkeypatch, 3, current=0)
    with restpoint.Run(tmp_path, {}) as run:
        assert all(gpu.draw() for gpu in trained)
        run.advance()
    resumed = machine(monkeypatch, 2, current=0)
    with restpoint.Run(tmp_path, {}):
        assert [gpu.draw() for gpu in resumed] == [gpu.draw() for gpu in trained[:2]]
    assert "the RNGs of 3 cuda devices; 2 are here" in said()
