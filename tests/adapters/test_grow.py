"""`grow` on models of which only a part is saved: added tokens in the adapter's own tensors, and in its frozen base."""

import peft
import pytest
import torch

import restpoint
from restpoint import MismatchError
from support.adapters import behaviour, finetune, gpt2, lora, lora_config, same, tensors_of
from support.models import loaded

EMBEDDINGS = ["transformer.wte", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def resized(tokens, seed, base=None):
    """The base is always the same, and its new rows depend on the seed."""
    base = base or gpt2()
    torch.manual_seed(seed)
    base.resize_token_embeddings(tokens, mean_resizing=False)
    return base


def with_norms(base):
    base.requires_grad_(False).transformer.ln_f.requires_grad_()
    return base


KINDS = {
    "frozen": lora,
    "modules_to_save": lambda base: lora(base, modules_to_save=["wte", "lm_head"]),
    "only the head saved": lambda base: lora(base, modules_to_save=["lm_head"]),
    "factors on the embedding": lambda base: lora(base, target_modules=["wte", "c_attn"]),
    "trainable": with_norms,
}


def session(location, kind, tokens, seed, steps, **options):
    model = KINDS[kind](resized(tokens, seed))
    entry = restpoint.trainable(model) if kind == "trainable" else None
    return finetune(location, model, steps, entry=entry, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_leave_the_old_outputs_and_survive_the_next_resume(tmp_path, kind):
    old = session(tmp_path, kind, 50, 0, 2)
    torch.testing.assert_close(behaviour(session(tmp_path, kind, 53, 1, 2, grow=EMBEDDINGS))[..., :50], behaviour(old))
    trained = session(tmp_path, kind, 53, 1, 4, grow=EMBEDDINGS)
    for grow in (EMBEDDINGS, []):
        assert torch.equal(behaviour(session(tmp_path, kind, 53, 2, 4, grow=grow)), behaviour(trained))


def test_the_pattern_may_be_there_from_the_start_and_the_result_merges(tmp_path):
    gpt2().save_pretrained(tmp_path / "base")
    for tokens, steps in ((50, 1), (50, 2), (53, 3)):
        model = lora(resized(tokens, 1, loaded(tmp_path / "base")))
        finetune(tmp_path / "run", model, steps, grow=["transformer.wte"])
    merged = restpoint.open(tmp_path / "run").export(tmp_path / "merged", merge=True, no_processor=True)
    torch.testing.assert_close(behaviour(loaded(merged)), behaviour(model))
    by_peft = peft.PeftModel.from_pretrained(resized(53, 2), restpoint.open(tmp_path / "run").location)
    torch.testing.assert_close(behaviour(by_peft), behaviour(model))


def test_classes_are_added_to_the_head_that_peft_saves(tmp_path):
    def classifier(classes, seed):
        base = gpt2(kind="GPT2ForSequenceClassification")
        torch.manual_seed(seed)
        base.score = torch.nn.Linear(16, classes, bias=False)
        return peft.get_peft_model(base, lora_config(task_type="SEQ_CLS"))

    old = finetune(tmp_path, classifier(2, 0), 2)
    torch.testing.assert_close(
        behaviour(finetune(tmp_path, classifier(3, 1), 2, grow=["score"]))[:, :2], behaviour(old)
    )


@pytest.mark.parametrize(
    ("tokens", "grow", "tampered", "cause"),
    [
        (53, [], False, "had 50 rows in training.* name it in the option grow"),
        (53, EMBEDDINGS, True, "another base.*transformer.wte.weight"),
        (48, EMBEDDINGS, False, "had 50 rows in training, and 48"),
    ],
)
def test_the_leading_part_of_the_base_is_still_checked(tmp_path, tokens, grow, tampered, cause):
    session(tmp_path, "frozen", 50, 0, 1)
    model = lora(resized(tokens, 1))
    model.get_input_embeddings().weight[47, 3] += tampered
    before = tensors_of(model)
    with pytest.raises(MismatchError, match=cause):
        finetune(tmp_path, model, 2, grow=grow)
    assert same(tensors_of(model), before)


def test_a_higher_rank_is_no_growth(tmp_path):
    finetune(tmp_path, lora(), 1)
    with pytest.raises(MismatchError, match=r"\br\b"):
        finetune(tmp_path, lora(r=4), 2, grow=["*"])
