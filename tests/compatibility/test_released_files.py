"""What release 0.1.0 wrote opens and verifies, and its runs go on to the result that it reached unbroken."""

import json

import pytest
import torch

import restpoint
from compatibility import scenarios
from compatibility.scenarios import FIRST_SEED, FROZEN_STEP, LAST_STEP, OTHER_SEED, SCRIPTS
from support.versions import needs

# Rounding differs between CPUs by less than 1e-7. Losing any one entry of the state moves a weight by over 1e-4.
TOLERANCE = 1e-5


def distance(ended, expected):
    assert ended["weights"].keys() == expected["weights"].keys()
    ours, theirs = (
        torch.cat([torch.tensor(result["weights"][name]) for name in expected["weights"]])
        for result in (ended, expected)
    )
    return (ours - theirs).abs().max().item()


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


# Under Transformers 4, the same script trains to other weights even without a break.
NAMES = [pytest.param(name, marks=needs("transformers", "5")) if name == "transformers" else name for name in SCRIPTS]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_goes_on_to_the_unbroken_result(released, name):
    expected = json.loads((released / f"{name}.expected.json").read_text())
    assert restpoint.open(name).step == FROZEN_STEP
    assert all(checkpoint.verify() for checkpoint in restpoint.checkpoints(name))

    resumed = SCRIPTS[name](name, OTHER_SEED)
    assert resumed["batches"] == expected["batches"]
    assert distance(resumed, expected) < TOLERANCE
    newest = restpoint.open(name)
    assert newest.step == (9 if name == "lightning" else LAST_STEP)
    assert newest.verify()

    from_zero = SCRIPTS[name]("empty", OTHER_SEED)
    assert from_zero["batches"][FROZEN_STEP:] != expected["batches"]
    assert distance(from_zero, expected) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_a_new_run_of_the_same_seed_reaches_the_released_result(released, name):
    expected = json.loads((released / f"{name}.expected.json").read_text())
    ended = SCRIPTS[name]("empty", FIRST_SEED)
    assert ended["batches"][FROZEN_STEP:] == expected["batches"]
    assert distance(ended, expected) < TOLERANCE


@pytest.mark.parametrize("name", ["lora", "trainable"])
def test_an_adapter_still_refuses_another_base(released, monkeypatch, name):
    other = scenarios.base()
    other[0].weight.data[1, 1] += 0.125
    monkeypatch.setattr(scenarios, "base", lambda: other)
    with pytest.raises(restpoint.MismatchError, match=r"0\.(base_layer\.)?weight"):
        SCRIPTS[name](name, OTHER_SEED)


def test_lightning_pointers_name_the_best_and_the_last(released):
    from restpoint.integrations.lightning import load_from_checkpoint

    for pointer, step in (("best.ckpt", 3), ("last.ckpt", FROZEN_STEP)):
        assert restpoint.open(f"lightning/{pointer}").step == step
        module = load_from_checkpoint(scenarios.lightning_module(), f"lightning/{pointer}")
        assert module.hparams.decay == 0.9
        stored = dict(restpoint.open("lightning", step=step).weights())
        torch.testing.assert_close(dict(module.state_dict()), stored, rtol=0, atol=0)

    scenarios.train_lightning("lightning", OTHER_SEED)
    assert [restpoint.open(f"lightning/{name}.ckpt").step for name in ("best", "last")] == [3, 9]
    assert [checkpoint.step for checkpoint in restpoint.checkpoints("lightning")] == [3, 9]


def test_a_head_verifies_loads_and_can_be_replaced(released):
    assert restpoint.open("head.safetensors").verify()
    model = scenarios.classifier(OTHER_SEED)
    metadata = restpoint.load_head("head.safetensors", model, backbone="tiny")
    assert metadata["classes"] == '["ham", "spam"]'
    assert_same_weights(model, scenarios.classifier(FIRST_SEED))

    with restpoint.claim("head.safetensors"):
        restpoint.save_head("head.safetensors", scenarios.classifier(OTHER_SEED))
    restpoint.load_head("head.safetensors", model)
    assert_same_weights(model, scenarios.classifier(OTHER_SEED))


def test_a_head_still_refuses_another_base(released):
    model = scenarios.classifier(OTHER_SEED)
    model[0].weight.data[1, 1] += 0.125
    with pytest.raises(restpoint.MismatchError, match=r"0\.weight"):
        restpoint.load_head("head.safetensors", model)


def test_an_export_verifies_loads_and_can_be_replaced(released):
    from transformers import AutoModelForCausalLM

    assert restpoint.open("export").verify()
    assert_same_weights(AutoModelForCausalLM.from_pretrained("export"), scenarios.language_model(FIRST_SEED))

    (released / "export" / "NOTES.md").write_text("mine")
    with pytest.raises(restpoint.CheckpointError, match="overwrite"):
        scenarios.export_language_model("refused", "export", OTHER_SEED)
    scenarios.export_language_model("source", "export", OTHER_SEED, overwrite=True)
    assert restpoint.open("export").verify()
    assert_same_weights(AutoModelForCausalLM.from_pretrained("export"), scenarios.language_model(OTHER_SEED))
    assert (released / "export" / "NOTES.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("location", "file"),
    [
        ("lora", "lora/checkpoint-6/adapter_model.safetensors"),
        ("trainable", "trainable/checkpoint-6/trainable.safetensors"),
        ("transformers", "transformers/checkpoint-6/state/tensors.safetensors"),
        ("lightning/best.ckpt", "lightning/checkpoint-3/model.safetensors"),
        ("head.safetensors", "head.safetensors"),
        ("export", "export/model.safetensors"),
    ],
)
def test_the_released_checksums_are_still_checked(released, location, file):
    content = bytearray((released / file).read_bytes())
    content[-4] ^= 1
    (released / file).write_bytes(content)
    with pytest.raises(restpoint.DamagedError):
        restpoint.open(location).verify()
