"""Train a classifier head on a frozen encoder, and keep it as one small file that loads onto no other encoder.

    python examples/train_head.py train heads/questions.safetensors
    restpoint show heads/questions.safetensors
    python examples/train_head.py ask heads/questions.safetensors "Where is the station?"
    python examples/train_head.py ask heads/questions.safetensors "Where is the station?" \\
        --base cross-encoder/ms-marco-MiniLM-L6-v2      # the same shapes, other weights: refused
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

import restpoint

CLASSES = ["statement", "question"]
PLACES = ["harbour", "orchard", "library", "market", "bridge", "meadow", "workshop", "museum"]
FORMS = [("The {} is open.", 0), ("We walked to the {}.", 0), ("Is the {} open?", 1), ("How far is the {}?", 1)]


class Classifier(torch.nn.Module):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.encoder = AutoModel.from_pretrained(base).requires_grad_(False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(CLASSES))

    def embed(self, texts: list[str]) -> torch.Tensor:
        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        return (self.encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def backbone_of(base: str, config: str = "config.json", key: str = "_name_or_path") -> str:
    """Read the encoder's name from the config of a base given by path or Hub id. No weights are fetched.

    For a base that wraps an encoder, name its own file and key: ("rl_agent_config.json", "encoder").
    """
    file = Path(base, config) if Path(base).is_dir() else Path(hf_hub_download(base, config))
    return json.loads(file.read_text(encoding="utf-8-sig")).get(key) or base


def train(path: str, base: str, backbone: str) -> None:
    with restpoint.claim(path):  # A second trainer fails now, and not after it has trained.
        torch.manual_seed(0)
        model = Classifier(base)
        features = model.embed([form.format(place) for place in PLACES for form, _ in FORMS])
        labels = torch.tensor([label for _ in PLACES for _, label in FORMS])
        optimizer = torch.optim.AdamW(model.head.parameters(), lr=0.02)
        for _ in range(100):
            loss = torch.nn.functional.cross_entropy(model.head(features), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        metadata = {"classes": CLASSES, "model": base, "loss": round(loss.item(), 6)}
        restpoint.save_head(path, model, modules=["head"], label="questions", backbone=backbone, metadata=metadata)
    print(f"Saved {path} for the backbone {backbone}, at a training loss of {loss.item():.4f}.")


def ask(path: str, base: str, backbone: str, text: str) -> None:
    model = Classifier(base)
    metadata = restpoint.load_head(path, model, backbone=backbone)
    print(json.loads(metadata["classes"])[model.head(model.embed([text])).argmax()])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["train", "ask"])
    parser.add_argument("path", help="the head file")
    parser.add_argument("text", nargs="?", default="Where is the station?")
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or a Hub id")
    parser.add_argument("--config", default="config.json", help="the base's file that names its encoder")
    parser.add_argument("--key", default="_name_or_path", help="the key in that file")
    args = parser.parse_args(argv)
    backbone = backbone_of(args.base, args.config, args.key)
    try:
        if args.action == "train":
            train(args.path, args.base, backbone)
        else:
            ask(args.path, args.base, backbone, args.text)
    except restpoint.CheckpointError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
