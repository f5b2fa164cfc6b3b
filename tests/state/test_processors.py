"""A tokenizer or processor is saved as it is at each save, and is not written again while it stays the same."""

import json
import threading

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import restpoint
from support.models import WORDS, tokenizer


def vision_processor():
    return transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer(), patch_size=4)


def truncating_tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer().backend_tokenizer, truncation_side="right")


class Custom:
    """A tokenizer in plain Python, with a cache and with something that cannot be copied."""

    def __init__(self):
        self.vocabulary = {f"w{number}": number for number in range(500)}
        self.merges = [(f"w{number}", "s") for number in range(30_000)]
        self.mean, self.cache, self.lock = np.zeros(3), {}, threading.Lock()
        self.itself, self.filters = self, torch.zeros(3)

    def __call__(self, text):
        self.cache[text] = text.split()

    def save_pretrained(self, folder):
        with open(f"{folder}/custom.json", "w") as file:
            json.dump([self.vocabulary, self.merges, self.mean.tolist(), self.filters.tolist()], file)


def reversed_vocabulary():
    return tokenizers.models.WordLevel({word: number for number, word in enumerate(reversed(WORDS))}, "<unk>")


def large_model(renamed="w777", merges=(("a", "b"), ("b", "c"))):
    words = ["a", "b", "c", "ab", "bc", *(renamed if number == 777 else f"w{number}" for number in range(1000))]
    return tokenizers.models.BPE({word: number for number, word in enumerate(words)}, list(merges))


def large_tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(large_model()))


def with_model(**settings):
    return lambda tokenizer: setattr(tokenizer.backend_tokenizer, "model", large_model(**settings))


def set_edge(size):
    (size if isinstance(size, dict) else vars(size))["shortest_edge"] = 48


EDITS = {
    "one token of many": (large_tokenizer, with_model(renamed="<tool>")),
    "order of merges": (large_tokenizer, with_model(merges=[("b", "c"), ("a", "b")])),
    "tensor, through data": (Custom, lambda c: c.filters.data.fill_(1)),
    "image size": (vision_processor, lambda p: setattr(p.image_processor, "size", {"shortest_edge": 48})),
    "image size, in place": (vision_processor, lambda p: set_edge(p.image_processor.size)),
    "patch size": (vision_processor, lambda p: setattr(p, "patch_size", 8)),
    "inner tokenizer": (vision_processor, lambda p: p.tokenizer.add_tokens(["new"])),
    "truncation": (tokenizer, lambda t: t.backend_tokenizer.enable_truncation(5, direction="left")),
    "truncation side": (truncating_tokenizer, lambda t: setattr(t, "truncation_side", "left")),
    "init argument": (tokenizer, lambda t: t.init_kwargs.update(truncation_side="left")),
    "chat template": (tokenizer, lambda t: setattr(t, "chat_template", "{{ messages }}")),
    "pad token": (tokenizer, lambda t: setattr(t, "pad_token", "<unk>")),
    "normalizer": (tokenizer, lambda t: setattr(t.backend_tokenizer, "normalizer", tokenizers.normalizers.Lowercase())),
    "model option": (tokenizer, lambda t: setattr(t.backend_tokenizer.model, "unk_token", "</s>")),
    "model": (tokenizer, lambda t: setattr(t.backend_tokenizer, "model", reversed_vocabulary())),
    "one word": (Custom, lambda c: c.vocabulary.update(w333=7)),
    "one merge": (Custom, lambda c: c.merges.insert(5, c.merges.pop(6))),
    "array, in place": (Custom, lambda c: c.mean.fill(1)),
}


def files_in(folder, names=None):
    return {name: (folder / name).read_bytes() for name in names or (path.name for path in folder.iterdir())}


@pytest.mark.parametrize(("make", "edit"), EDITS.values(), ids=EDITS)
def test_an_edit_reaches_the_next_checkpoint(tmp_path, make, edit):
    processor = make()
    with restpoint.Run(tmp_path / "run", {"processor": processor}, every=1, keep=None, progress=False) as run:
        for step in run.steps(2):
            if step == 2:
                edit(processor)
    (tmp_path / "direct").mkdir()
    processor.save_pretrained(tmp_path / "direct")
    expected = files_in(tmp_path / "direct")
    assert files_in(tmp_path / "run/checkpoint-2", expected) == expected
    first = tmp_path / "run/checkpoint-1"
    assert any(not (first / name).exists() or (first / name).read_bytes() != data for name, data in expected.items())


@pytest.mark.parametrize("make", [tokenizer, vision_processor, Custom])
def test_a_processor_that_is_only_used_is_written_once(tmp_path, monkeypatch, make):
    processor, calls = make(), []
    save = type(processor).save_pretrained
    monkeypatch.setattr(type(processor), "save_pretrained", lambda *args: calls.append(save(*args)))
    processor(text="a b")
    with restpoint.Run(tmp_path, {"processor": processor}, every=1, progress=False) as run:
        for step in run.steps(3):
            processor(text=f"a {step}")
    assert len(calls) == 1
