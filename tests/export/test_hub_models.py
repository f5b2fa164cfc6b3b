"""Real models from the Hub, trained for a few steps, give the trained model's outputs from one command."""

import peft
import pytest
import torch
import transformers

import restpoint
from support.cli import cli

pytestmark = pytest.mark.slow


def train(location, state, loss, rate):
    optimizer = torch.optim.AdamW([p for p in state["model"].parameters() if p.requires_grad], rate)
    with restpoint.Run(location, state | {"optimizer": optimizer}, progress=False, signals=False) as run:
        for _ in run.steps(3):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()


def export_and_verify(*arguments):
    done = cli("export", *arguments, "--verify", "--json")
    assert done.code == 0, done.out + done.err
    outcomes = {check["name"]: check["outcome"] for check in done.json["checks"]}
    assert outcomes["same outputs"] == "passed"


def test_a_sentence_encoder(tmp_path, out):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    sentences = ["A checkpoint is a folder.", "The cat sleeps on the mat.", "Rain falls. " * 100]
    before = model.encode(sentences, convert_to_tensor=True)

    def loss():
        first, second = model(model.preprocess(sentences[:2]))["sentence_embedding"]
        return -first @ second

    train(tmp_path / "run", {"model": model}, loss, 1e-4)
    export_and_verify(tmp_path / "run", out)
    shipped, trained = (
        each.encode(sentences, convert_to_tensor=True) for each in (SentenceTransformer(str(out), device="cpu"), model)
    )
    torch.testing.assert_close(shipped, trained, atol=1e-6, rtol=0)
    assert (trained - before).abs().max() > 0.01


def test_a_lora_with_added_tokens_and_a_new_stop_token(tmp_path, out):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer.add_special_tokens({"eos_token": "<|done|>", "additional_special_tokens": ["<|tool|>"]})
    stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    stock.config.eos_token_id = stock.generation_config.eos_token_id = tokenizer.eos_token_id
    added = tokenizer.convert_tokens_to_ids(["<|tool|>", "<|done|>"])
    settings = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], trainable_token_indices=added, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(stock, settings)
    tokens = tokenizer("Call <|tool|> and stop.<|done|>", return_tensors="pt").input_ids
    train(tmp_path / "run", {"model": model, "tokenizer": tokenizer}, lambda: model(tokens, labels=tokens).loss, 1e-3)

    export_and_verify(tmp_path / "run", out, "--merge", "--dtype", "float32")
    shipped, words = (
        transformers.AutoModelForCausalLM.from_pretrained(out),
        transformers.AutoTokenizer.from_pretrained(out),
    )
    assert words("Call <|tool|> and stop.<|done|>").input_ids == tokens[0].tolist()
    assert shipped.generation_config.eos_token_id == words.eos_token_id == added[1]
    with torch.no_grad():
        torch.testing.assert_close(shipped(tokens).logits, model.eval()(tokens).logits, atol=2e-3, rtol=0)
