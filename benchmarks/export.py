"""`restpoint export` beside the script that it replaces, as whole processes: time on GPT-2, and memory at 5 GB.

The models have random weights. BENCH_EXPORT_GB sets the size of the large one; it needs three times that on the disk.
"""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks import harness

LARGE_GB = float(os.environ.get("BENCH_EXPORT_GB", "5"))
PEER = "from_pretrained + load_state_dict + save_pretrained"
LARGE_CASES = ("restpoint export", PEER, "restpoint export --merge")

SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
source, out, base = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base)
model.load_state_dict(torch.load(source))
model.save_pretrained(out)
AutoTokenizer.from_pretrained(base).save_pretrained(out)
"""
MERGE_SCRIPT = """
import sys, peft
from transformers import AutoModelForCausalLM, AutoTokenizer
source, out, base = sys.argv[1:]
model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), source)
model.merge_and_unload().save_pretrained(out)
AutoTokenizer.from_pretrained(base).save_pretrained(out)
"""


def make(folder: Path, width: int, layers: int) -> float:
    """A base, a torch.save checkpoint and a LoRA of one GPT-2. Returns the megabytes of its largest tensor."""
    import peft
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=width, n_layer=layers, n_head=width // 64))
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(max(parameter.numel() for parameter in model.parameters())) / 50
    for parameter in model.parameters():
        parameter.data.view(-1).copy_(noise[: parameter.numel()])
    model.save_pretrained(folder / "base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50_257)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "base")
    torch.save(model.state_dict(), folder / "last.pt")
    lora = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "lora")
    os.sync()
    return noise.nbytes / 1e6


def measure(folder: Path, *command: object) -> harness.Figures:
    figures = harness.whole_process([sys.executable, *command])
    shutil.rmtree(folder / "out")
    return figures


def cases(folder: Path) -> dict[str, partial[harness.Figures]]:
    full, lora = ([folder / name, folder / "out"] for name in ("last.pt", "lora"))
    base = folder / "base"
    ours = partial(measure, folder, "-m", "restpoint", "export", "--base", base)
    return {
        "restpoint export": partial(ours, *full),
        "restpoint export --dtype bfloat16": partial(ours, *full, "--dtype", "bfloat16"),
        PEER: partial(measure, folder, "-c", SCRIPT, *full, base),
        "restpoint export --merge": partial(ours, *lora, "--merge"),
        "PEFT merge_and_unload + save_pretrained": partial(measure, folder, "-c", MERGE_SCRIPT, *lora, base),
    }


def main() -> None:
    with harness.scratch() as folder:
        make(folder, 768, 12)
        rows = harness.interleave(cases(folder), rounds=min(3, harness.ROUNDS), warmup=0)
    harness.table("Export of GPT-2 (498 MB, warm cache). Only restpoint hashes and fsyncs", rows)
    plain, _, script, merged, peft = rows.values()
    harness.ratio("export time, to the script's", plain["seconds"], script["seconds"], 0.5)
    harness.ratio("merge time, to PEFT's", merged["seconds"], peft["seconds"], 1)

    with harness.scratch() as folder:
        largest = make(folder, 2048, max(1, round((LARGE_GB * 1000 - 420) / 201)))
        size = (folder / "last.pt").stat().st_size / 1e9
        rows = harness.interleave(
            {name: case for name, case in cases(folder).items() if name in LARGE_CASES}, rounds=1, warmup=0
        )
    harness.table(f"Export of a model of {size:.1f} GB, whose largest tensor has {largest:.0f} MB; one round", rows)
    plain, _, merged = rows.values()
    harness.ratio("peak memory, to 600 MB", plain["peak MB"], 600, 1)
    harness.ratio("peak memory of a merge, to 600 MB and 3 largest tensors", merged["peak MB"], 600 + 3 * largest, 1)


if __name__ == "__main__":
    main()
