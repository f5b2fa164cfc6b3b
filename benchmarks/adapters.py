"""LoRA r=8 on GPT-2: what a save costs, beside PEFT's own, and whether that follows the size of the base."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import restpoint
from benchmarks.harness import Figures, files_in, interleave, ratio, scratch, table, timed


def build(**changes: int) -> tuple[Any, torch.optim.Optimizer]:
    """GPT-2's shapes with random weights, and an optimizer that has its moments."""
    config = LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(**changes)), config)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters)
    optimizer.step()
    return model, optimizer


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


class Ours:
    def __init__(self, folder: Path, tokenizer: Any, **changes: int) -> None:
        self.model, self.optimizer = build(**changes)
        state = {"model": self.model, "optimizer": self.optimizer, "tokenizer": tokenizer}
        self.folder, self.run = folder, restpoint.Run(folder, state, keep=1, progress=False)
        self.entering = timed(self.run.__enter__)

    def save(self) -> Figures:
        self.optimizer.step()
        self.run.advance()
        stall = timed(self.run.save)
        durable = stall + timed(self.run.wait)
        size = size_of(Path(restpoint.open(self.folder).location))
        return {"stall ms": 1e3 * stall, "durable ms": 1e3 * durable, "MB": size / 1e6}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    with scratch() as folder:
        full = Ours(folder / "full", tokenizer)
        slim = Ours(folder / "slim", tokenizer, vocab_size=64, n_inner=64, bos_token_id=0, eos_token_id=0)

        def theirs() -> Figures:
            target = folder / "peft"
            shutil.rmtree(target, ignore_errors=True)

            def write() -> None:
                full.model.save_pretrained(target)
                tokenizer.save_pretrained(target)
                torch.save(full.optimizer.state_dict(), target / "optimizer.pt")

            return {"stall ms": 1e3 * timed(write), "MB": size_of(target) / 1e6}

        ours, peer = "restpoint", "save_pretrained and torch.save, not synced"
        small = "restpoint, the same adapter on a base of a quarter the size"
        cases = {ours: full, small: slim, "restpoint, without the tokenizer": Ours(folder / "bare", None)}
        rows = interleave({name: case.save for name, case in cases.items()} | {peer: theirs}, warmup=2)
        for name, case in cases.items():
            rows[name]["entering, once, ms"] = 1e3 * case.entering
            case.run.__exit__(None, None, None)
        tokenizer.save_pretrained(folder / "tokenizer")
        adapter = sum(parameter.nbytes for parameter in full.model.parameters() if parameter.requires_grad)
        payload = 3 * adapter + size_of(folder / "tokenizer")
    table("LoRA r=8 on GPT-2, with AdamW and the tokenizer", rows)
    ratio("bytes, to the adapter, its moments and the tokenizer", rows[ours]["MB"] * 1e6, payload, 1.1)
    ratio("stall, to 20 ms", rows[ours]["stall ms"], 20, 1)
    ratio("stall, to PEFT's", rows[ours]["stall ms"], rows[peer]["stall ms"], 1)


if __name__ == "__main__":
    main()
