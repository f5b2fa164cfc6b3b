"""What the integrations do about the installed version of their library."""

import subprocess
import sys

import pytest

import restpoint
from support.comparing import differing
from support.processes import TIMEOUT

OLD_NAME = """
import sys
import pytorch_lightning as pl, torch
from restpoint.integrations.lightning import CheckpointIO, ExactResume
from support.frameworks import Pairs, network

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
    def training_step(self, batch, index):
        return (self.net(batch[0]) - batch[1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def fit(folder, steps):
    pl.seed_everything(0)
    module, saver = Module(), pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    trainer = pl.Trainer(max_steps=steps, plugins=[CheckpointIO()], callbacks=[saver, ExactResume()], logger=False)
    trainer.fit(module, torch.utils.data.DataLoader(Pairs(), 4, shuffle=True), ckpt_path="last")
    return module.state_dict()

fit("broken", 4)
torch.testing.assert_close(fit("broken", 9), fit("unbroken", 9), atol=0, rtol=0)
assert "lightning" not in sys.modules
"""


@pytest.mark.parametrize("version", ["4.54.1", "5.2.0"])
def test_an_unknown_older_trainer_is_refused(hf, version, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(restpoint.CheckpointError, match=r"does not know the Trainer.*4\.57 to .*not 5\.0 to 5\.2"):
        hf.make(tmp_path)


def test_a_newer_trainer_with_the_same_methods_warns(hf, tmp_path, monkeypatch, said):
    if not hasattr(hf.transformers.Trainer, "get_resumed_dataloader"):
        pytest.skip("needs the newest Trainer")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    hf.make(tmp_path)
    assert "and this is 5.99.0" in said()


def test_counting_tokens_does_not_move_the_data(hf, tmp_path):
    if not hasattr(hf.transformers.TrainingArguments, "include_tokens_per_second"):
        pytest.skip("only Transformers 4 reads the loader to count tokens")
    counted = hf.fit(tmp_path / "counted", max_steps=2, include_tokens_per_second=True)
    assert not differing(counted.model.state_dict(), hf.fit(tmp_path / "plain", max_steps=2).model.state_dict())


@pytest.mark.slow
def test_lightning_resumes_under_its_old_package_name(tmp_path):
    command = [sys.executable, "-c", OLD_NAME]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-4000:]
    assert restpoint.open(tmp_path / "broken/last.ckpt").step == 9
