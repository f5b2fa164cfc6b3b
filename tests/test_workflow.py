"""With the real programs, a Trainer is killed and resumed, and its adapter is merged and verified."""

import signal
import subprocess
import sys

import pytest
import torch

import restpoint
from support import models
from support.processes import TIMEOUT, restpoint_command

SCRIPT = """
import os, signal, sys
import peft, torch, transformers
from restpoint.integrations.transformers import Trainer

class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

def train(folder, *callbacks):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["wte"], lora_dropout=0.1)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), settings)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (28, 8))]
    args = transformers.TrainingArguments(
        folder, max_steps=8, save_steps=1, per_device_train_batch_size=4, learning_rate=0.05, report_to="none"
    )
    Trainer(model=model, args=args, train_dataset=data, callbacks=list(callbacks)).train(resume_from_checkpoint=True)
    return model

if sys.argv[1] == "first":
    train("unbroken")
    train("broken", Kill())
else:
    torch.save(train("broken").eval()(torch.arange(8)[None]).logits.detach(), "logits.pt")
"""


@pytest.mark.slow
def test_a_lora_is_killed_resumed_merged_and_verified(tmp_path):
    def start(which):
        command = [sys.executable, "-c", SCRIPT, which]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)

    models.publish(models.gpt2(), tmp_path / "base")
    assert (killed := start("first")).returncode == -signal.SIGKILL, killed.stderr
    assert restpoint.open(tmp_path / "broken").step in (4, 5)
    assert (resumed := start("second")).returncode == 0, resumed.stderr
    compared = restpoint_command("diff", "unbroken", "broken", cwd=tmp_path)
    assert compared.returncode == 0, compared.stdout

    exported = restpoint_command("export", "broken", "merged", "--merge", "--verify", cwd=tmp_path)
    assert exported.returncode == 0, exported.stdout + exported.stderr
    assert "same outputs" in exported.stdout
    assert "not checked" not in exported.stdout
    logits = models.loaded(tmp_path / "merged")(torch.arange(8)[None]).logits
    torch.testing.assert_close(logits, torch.load(tmp_path / "logits.pt"), atol=1e-3, rtol=0)
