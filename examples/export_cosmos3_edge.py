"""Export Cosmos3-Edge in each of its three layouts, with restpoint's general options.

    python examples/export_cosmos3_edge.py FOLDER

It makes a miniature training run and base in FOLDER, in Cosmos's file layouts, and exports them three ways.
For a real model, call the three functions with your run, your base (a path or a Hub id) and your model's config.
"""

import json
import sys
from pathlib import Path

import restpoint

TOWER_KEYS = ["vision_config", "projector_config", "image_token_id", "video_token_id", "vision_start_token_id"]
INCLUDE_VISUAL = "model.config.vlm_config.model_instance.config.include_visual"


def common(base, config):
    """Give the options of every layout: the float32 EMA weights, the default, ship as model.net.* in bfloat16."""
    return {"config": config, "processor": base, "rename": {"net_ema.": "model.net."}, "dtype": "bfloat16"}


def export_with_tower(run, destination, base, config):
    """Ship the base's frozen vision tower in a folder of its own."""
    tower = {"bundle": {"vision_encoder": base}, "bundle_keys": {"vision_encoder": TOWER_KEYS}}
    restpoint.open(run).export(destination, **common(base, config), **tower)


def export_without_tower(run, destination, base, config):
    """Ship no vision tower. Naming the bundle and leaving it out records which tower goes with the model."""
    tower = {"bundle": {"vision_encoder": base}, "without": ["vision_encoder"], "set": {INCLUDE_VISUAL: False}}
    restpoint.open(run).export(destination, **common(base, config), **tower)


def export_with_merged_tower(run, destination, base, config):
    """Ship the vision tower among the weights, as the Qwen-based models of the family do."""
    tower = {
        "bundle": {"visual": base},
        "bundle_into": {"visual": ("model.visual.", "model.net.language_model.visual.")},
    }
    restpoint.open(run).export(destination, **common(base, config), **tower)


def make_miniature(folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    def write(key, content):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_text(content if isinstance(content, str) else json.dumps(content))

    net = {"language_model.embed.weight": torch.randn(8, 4), "action_head.weight": torch.randn(2, 4)}
    parts = {
        "model": {f"net.{n}": t.bfloat16() for n, t in net.items()} | {f"net_ema.{n}": t * 0.9 for n, t in net.items()},
        "optim": {"state.step": torch.tensor(500)},
        "scheduler": {"last_epoch": 500},
        "trainer": {"iteration": 500},
    }
    for name, state in parts.items():
        dcp.save(state, checkpoint_id=folder / "run/checkpoints/iter_000000500" / name)
    write("run/checkpoints/latest_checkpoint.txt", "iter_000000500\n")
    vlm = {"model_instance": {"config": {"include_visual": True}}}
    write("run/model_config.json", {"model_type": "cosmos3_omni", "model": {"config": {"vlm_config": vlm}}})

    ids = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 0}
    write("base/config.json", {"vision_config": {"hidden_size": 4}, "projector_config": {"out_size": 4}, **ids})
    write("base/vision_encoder/config.json", {"vision_config": {"hidden_size": 4}})
    write("base/tokenizer.json", {"model": {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"}})
    write("base/preprocessor_config.json", {"patch_size": 2})
    tower = {"model.visual.patch_embed.weight": torch.randn(4, 12).bfloat16()}
    save_file(tower, folder / "base/vision_encoder/model.safetensors")
    save_file(tower | {"model.language_model.embed.weight": torch.randn(8, 4)}, folder / "base/model.safetensors")


def main(arguments):
    if len(arguments) != 1:
        sys.exit(__doc__)
    folder = Path(arguments[0])
    make_miniature(folder)
    run, base, config = folder / "run", folder / "base", folder / "run/model_config.json"
    export_with_tower(run, folder / "with-tower", base, config)
    export_without_tower(run, folder / "without-tower", base, config)
    export_with_merged_tower(run, folder / "merged-tower", base, config)


if __name__ == "__main__":
    main(sys.argv[1:])
