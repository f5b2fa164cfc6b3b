"""Files that `torch.save` writes, against the live tensors."""

import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from restpoint._foreign.locate import open_reader
from support import foreign as made
from support.checks import opened, roles
from support.comparing import assert_holds
from support.foreign import Net


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_torch_save_gives_every_dtype_and_view(tmp_path, options):
    base = torch.randn(6, 8)
    tensors = {
        "base": base,
        "transposed": base.t(),
        "window": base[1:4, 2:7:2],
        "expanded": base[0].expand(3, 8),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(torch.randn(3)),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
    }
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128 float8_e4m3fn uint16"
    tensors |= {name: torch.rand(2, 3).mul(9).to(getattr(torch, name)) for name in dtypes.split()}
    torch.save(tensors, tmp_path / "file", **options)
    assert_holds(opened(tmp_path / "file", "torch").weight_set(), tensors)


@pytest.mark.parametrize("container", [None, "state_dict", "model", "module", "net", "model_state_dict"])
def test_wrappers_and_containers_leave_no_trace(tmp_path, container):
    model = Net()
    state = nn.DataParallel(torch.compile(model)).state_dict()
    assert "module._orig_mod.embed.weight" in state
    torch.save({container: state, "epoch": 3, "loss": torch.tensor(0.5)} if container else state, tmp_path / "a.pt")
    weights = opened(tmp_path / "a.pt", "torch").weight_set()
    assert_holds(weights, model.state_dict())
    assert weights.tensors["out.weight"] is weights.tensors["embed.weight"]


def test_real_children_called_module_or_model_keep_their_names(tmp_path):
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "model": nn.Linear(2, 2)})
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert_holds(open_reader(tmp_path / "a.pt").weight_set(), model.state_dict())


def test_a_training_dict_is_sorted_into_entries(tmp_path):
    state, critic = made.training_state(), Net(1)
    saved = {"generator": state["model"], "discriminator": critic, "opt": state["optimizer"], "lr": state["scheduler"]}
    torch.save({k: v.state_dict() for k, v in saved.items()} | {"global_step": 7, "loss": 0.25}, tmp_path / "gan.pth")
    reader = opened(tmp_path / "gan.pth", "torch", step=7)
    assert roles(reader) == {
        **dict.fromkeys(["generator", "discriminator"], "weights"),
        "opt": "optimizer",
        "lr": "scheduler",
        "global_step": "value",
        "loss": "value",
    }
    assert_holds(reader.weight_set("discriminator"), critic.state_dict())
    assert reader.metrics == {"loss": 0.25}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_module_that_was_pickled_whole(tmp_path, zipped):
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    torch.save(model, tmp_path / "whole.pt", _use_new_zipfile_serialization=zipped)
    assert_holds(opened(tmp_path / "whole.pt", "torch").weight_set(), model.state_dict())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_containers_are_rebuilt(tmp_path, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    plain = [{1, 2}, frozenset("a"), b"\xff", bytearray(b"x"), Counter({3: 1}), 2**70, 1j, np.float32(1.5), (None,)]
    torch.save(
        {"model": Net().state_dict(), "extra": [plain, array, array]}, tmp_path / "a.pt", pickle_protocol=protocol
    )
    again, first, second = open_reader(tmp_path / "a.pt").entries["extra"].value()
    assert [(type(value), value) for value in again] == [(type(value), value) for value in plain]
    assert first.tolist() == second.tolist() == array.tolist()


def test_lightning_opens_without_its_classes(tmp_path, monkeypatch):
    import lightning

    home = types.ModuleType("their_project")
    home.Settings = type("Settings", (), {"__module__": "their_project"})
    monkeypatch.setitem(sys.modules, "their_project", home)
    settings = home.Settings()
    settings.width = 6

    class Task(lightning.LightningModule):
        def __init__(self, settings, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()

        def training_step(self, tokens):
            self.log("loss", loss := nn.functional.cross_entropy(self.net(tokens), tokens))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    task = Task(settings)
    keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "checkpoints", monitor="loss", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[keep], **quiet).fit(
        task, torch.utils.data.DataLoader(torch.arange(24) % 11, 8)
    )
    del sys.modules["their_project"]
    reader = opened(tmp_path, "lightning", step=6)
    assert "their_project" not in sys.modules
    assert_holds(reader.weight_set(), task.state_dict())
    assert reader.details["hyper_parameters"] == {"settings": {"<their_project.Settings>": {"width": 6}}, "rate": 0.1}
    assert roles(reader).items() >= {"optimizer": "optimizer", "scheduler": "scheduler"}.items()
    assert open_reader(tmp_path, step="lowest:loss").location == keep.best_model_path
