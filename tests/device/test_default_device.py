"""What a resume and a loader must not put on, or expect of, an accelerator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import restpoint
from support.comparing import same


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loaders_generators_are_on_the_default_device(shuffle):
    class Asked(Exception):
        pass

    class Spy(torch.Generator):
        def __new__(cls, device="cpu"):
            raise Asked(device)

    loader = restpoint.resumable(DataLoader(range(4), shuffle=shuffle))
    with pytest.MonkeyPatch.context() as patch, torch.device("meta"), pytest.raises(Asked, match="meta"):
        patch.setattr(torch, "Generator", Spy)
        next(iter(loader))


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            self.shapes.append(args[0].shape)
        return function(*args, **(kwargs or {}))


def test_float32_moments_of_bfloat16_parameters_are_not_cast_on_the_way(tmp_path):
    def new_state():
        model = torch.nn.Linear(3, 5).bfloat16()
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}

    saved, live = new_state(), new_state()
    saved["optimizer"].state[saved["model"].weight] = {"momentum_buffer": torch.rand(5, 3)}
    restpoint.save(tmp_path, saved)
    with Casts() as ours:
        restpoint.open(tmp_path).restore(live)
    assert same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    with Casts() as torchs:
        live["optimizer"].load_state_dict(saved["optimizer"].state_dict())
    assert (ours.shapes, torchs.shapes) == ([], [(5, 3)])
