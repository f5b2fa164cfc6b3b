import json
import signal

import pytest

import restpoint
from support import processes
from support.scripts.adapters import finetune_until_killed, load_example

pytestmark = pytest.mark.slow


def test_the_lora_example_is_killed_resumes_exactly_and_peft_loads_it(tmp_path, capsys):
    example, killed, unbroken = load_example("lora_finetune"), str(tmp_path / "killed"), str(tmp_path / "unbroken")
    assert processes.run(finetune_until_killed, killed, 16) == -signal.SIGKILL
    assert 0 < restpoint.open(killed).step < 16
    example.main([killed, "--steps", "16", "--every", "3"])
    assert "we found" in capsys.readouterr().out
    example.train(unbroken, "distilbert/distilgpt2", 16, 3)
    first, second = (tmp_path / name / "checkpoint-16/adapter_model.safetensors" for name in ("killed", "unbroken"))
    assert first.read_bytes() == second.read_bytes()
    assert processes.restpoint_command("verify", killed).returncode == 0


def test_another_encoder_refuses_the_head_of_the_example(tmp_path, capsys):
    example, path = load_example("train_head"), str(tmp_path / "head.safetensors")
    example.main(["train", path])
    example.main(["ask", path, "Where is the station?"])
    assert capsys.readouterr().out.splitlines()[-1] == "question"
    with pytest.raises(SystemExit, match="is another base"):
        example.main(["ask", path, "--base", "cross-encoder/ms-marco-MiniLM-L6-v2"])


def test_the_backbone_is_read_without_the_weights(tmp_path, monkeypatch):
    from huggingface_hub import constants

    example = load_example("train_head")
    (tmp_path / "rl_agent_config.json").write_text(json.dumps({"encoder": "org/encoder"}))
    assert example.backbone_of(str(tmp_path), "rl_agent_config.json", "encoder") == "org/encoder"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    assert "MiniLM" in example.backbone_of("sentence-transformers/all-MiniLM-L6-v2")
    assert [file.name for file in tmp_path.glob("cache/*/snapshots/*/*")] == ["config.json"]
