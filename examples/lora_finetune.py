"""Fine-tune a language model with LoRA. Kill it at any moment; the same command resumes from its last checkpoint.

    python examples/lora_finetune.py runs/lora
    restpoint verify runs/lora

Each checkpoint holds the adapter and not the base, and PEFT loads it directly.
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import restpoint

PLACES = ["harbour", "orchard", "library", "station", "market", "bridge", "meadow", "workshop"]
THINGS = ["a lantern", "two maps", "the old key", "a red kite"]
TEXTS = [f"Log of the {place}: we found {thing}, and wrote it down." for place in PLACES for thing in THINGS]


def train(location: str, base: str, steps: int, every: int) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).train()
    restpoint.memory.reduce(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
    data = restpoint.resumable(DataLoader(TEXTS, batch_size=2, shuffle=True))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "tokenizer": tokenizer}
    with restpoint.Run(location, state, every=every, keep=2) as run:
        batches = data.forever()
        for _ in run.steps(steps):
            batch = tokenizer(list(next(batches)), padding=True, return_tensors="pt")
            loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            run.log(loss=loss)


def sample(location: str, base: str) -> str:
    """Generate text from the newest checkpoint, which only Transformers and PEFT read."""
    folder = restpoint.open(location).location
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    prompt = tokenizer("Log of the", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=14, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("location", help="the run's folder")
    parser.add_argument("--base", default="distilbert/distilgpt2", help="a model of the GPT-2 family")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--every", type=int, default=10)
    args = parser.parse_args(argv)
    train(args.location, args.base, args.steps, args.every)
    print(sample(args.location, args.base))


if __name__ == "__main__":
    main()
