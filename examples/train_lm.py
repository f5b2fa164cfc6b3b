"""Train a small language model on Python's own documentation. Kill it, start it again, and it resumes exactly.

python examples/train_lm.py --out runs/lm
python examples/train_lm.py --out runs/gpt2 --model distilbert/distilgpt2 --steps 20 --every 5
torchrun --standalone --nproc-per-node 2 examples/train_lm.py --out runs/sharded --fsdp

With torchrun's --max-restarts, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, or new ranks may connect to the dead ones.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2Tokenizer

import restpoint

TEXT = " ".join(word for word in " ".join(topics.values()).split() if word.rstrip(".,").isalpha())
CONTEXT = 32
ACCUMULATE = 2


class Passages(Dataset):
    """Passages of the text, cropped at random in a loader worker: the kind of augmentation that resumes get wrong."""

    def __init__(self, tokenizer):
        self.tokens = torch.tensor(tokenizer(TEXT, verbose=False).input_ids)

    def __len__(self):
        return len(self.tokens) // CONTEXT - 1

    def __getitem__(self, index):
        start = index * CONTEXT + torch.randint(CONTEXT, ()).item()
        return self.tokens[start : start + CONTEXT]


def build(name):
    if name:
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    torch.set_num_threads(1)  # On a model this small, threads mostly wait for each other.
    tokenizer = GPT2Tokenizer().train_new_from_iterator([TEXT], vocab_size=1024, show_progress=False)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=CONTEXT, n_embd=64, n_layer=2, n_head=4, **ends)
    return AutoModelForCausalLM.from_config(config), tokenizer


def spread(model, *, fsdp):
    """Replicate the model over torchrun's ranks, or shard it."""
    if not fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(model.device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:  # Each transformer block.
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(options, device):
    torch.manual_seed(0)
    model, tokenizer = build(options.model)
    model = model.to(device).train()  # With dropout.
    passages, sampler = Passages(tokenizer), None
    if dist.is_initialized():
        model, sampler = spread(model, fsdp=options.fsdp), DistributedSampler(passages)
        torch.manual_seed(1 + dist.get_rank())  # Each rank has its own dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if options.model else 2e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=30)
    loader = DataLoader(passages, options.batch, shuffle=sampler is None, sampler=sampler, num_workers=2)

    data = restpoint.resumable(loader)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "tokenizer": tokenizer}
    keep = restpoint.Keep(last=2, lowest={"loss": 1})

    with restpoint.Run(options.out, state, every=options.every, keep=keep) as run:  # Resumes, if it can.
        batches = data.forever()
        for _ in run.steps(options.steps):
            total = 0
            for _ in range(ACCUMULATE):
                tokens = next(batches).to(device)
                loss = model(tokens, labels=tokens).loss / ACCUMULATE
                loss.backward()
                total += loss.detach()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            run.log(loss=total, lr=scheduler.get_last_lr()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="runs/lm", help="where the run lives: a folder or a URL")
    parser.add_argument("--steps", type=int, default=400, help="train up to this step")
    parser.add_argument("--every", type=int, default=50, help="save every so many steps")
    parser.add_argument("--batch", type=int, default=8, help="passages in a batch, on each rank")
    parser.add_argument("--model", help="fine-tune this model from the Hub, or a folder, instead of a tiny new one")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, shard with FSDP2 instead of using DDP")
    options = parser.parse_args()
    if options.fsdp and not dist.is_torchelastic_launched():
        parser.error("--fsdp needs torchrun")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # Without it, no two runs on a GPU are equal, resumed or not.
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
