"""Train while another process evaluates, resume at a lower rate after a kill, and ship the mean of the best three.

python examples/best_average.py --out runs/best

The script starts itself twice more: as the trainer, and as the evaluator. Those two share nothing but the run's
folder, so they could as well be on two machines with a bucket between them.
"""

import argparse
import os
import signal
import subprocess
import sys

import torch
from train_lm import CONTEXT, TEXT, build
from transformers import AutoModelForCausalLM, AutoTokenizer

import restpoint

HELD_OUT = 32
"""The number of passages that only the evaluator sees."""


def model_and_passages():
    torch.manual_seed(0)
    model, tokenizer = build(None)
    tokens = torch.tensor(tokenizer(TEXT, verbose=False).input_ids)
    passages = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    return model, tokenizer, passages[torch.randperm(len(passages))]


def train(options):
    model, tokenizer, passages = model_and_passages()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=options.lr)
    state = {"model": model, "optimizer": optimizer, "tokenizer": tokenizer}
    keep = restpoint.Keep(lowest={"val_loss": 3})  # Only the evaluator computes this metric.
    config = {"lr": options.lr}

    with restpoint.Run(options.run, state, every=options.every, keep=keep, config=config, apply_edits=True) as run:
        for step in run.steps(options.steps):
            if step == options.kill_at:  # Stands in for a machine that fails.
                run.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            batch = passages[torch.randint(HELD_OUT, len(passages), (8,))]
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss, lr=optimizer.param_groups[0]["lr"])


@torch.no_grad()
def evaluate(options):
    model, _, passages = model_and_passages()
    for checkpoint in restpoint.follow(options.run, timeout="10m"):  # None is pruned before its turn.
        checkpoint.restore({"model": model})
        loss = model.eval()(passages[:HELD_OUT], labels=passages[:HELD_OUT]).loss
        checkpoint.log(val_loss=loss)
        print(f"Step {checkpoint.step} has a validation loss of {loss:.3f}.", flush=True)


def ship(options):
    best = restpoint.open(options.run, step="lowest:val_loss")
    best.pin("best")
    restpoint.prune(options.run, restpoint.Keep(lowest={"val_loss": 3}))  # The last scores came after the run's end.
    folder = best.export(f"{options.out}/model", average=3, overwrite=True)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    prompt = tokenizer("The return value", return_tensors="pt")
    tokens = model.generate(**prompt, max_length=CONTEXT, do_sample=True, top_k=5, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


def direct(options):
    command = [sys.executable, *sys.argv]
    evaluator = subprocess.Popen([*command, "--role", "evaluate"])
    try:
        kill_at = options.steps // 2 + options.every // 2
        subprocess.run([*command, "--role", "train", "--kill-at", str(kill_at)])
        print("The trainer was killed. It starts again with a lower rate.", flush=True)
        subprocess.run([*command, "--role", "train", "--lr", str(options.lr / 4)], check=True)
        if evaluator.wait():
            sys.exit("The evaluator failed.")
    finally:
        evaluator.kill()
    ship(options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="runs/best", help="where the run and the export go: a folder")
    parser.add_argument("--steps", type=int, default=400, help="train up to this step")
    parser.add_argument("--every", type=int, default=40, help="save every so many steps")
    parser.add_argument("--lr", type=float, default=2e-3, help="the learning rate at the first start")
    parser.add_argument("--role", choices=["train", "evaluate"], help="be only the trainer, or only the evaluator")
    parser.add_argument("--kill-at", type=int, help="as the trainer, die in this step")
    options = parser.parse_args()
    options.run = f"{options.out}/run"
    {"train": train, "evaluate": evaluate, None: direct}[options.role](options)


if __name__ == "__main__":
    main()
