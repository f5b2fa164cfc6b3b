"""Translates the names that kohya's trainer gives the modules of SDXL's UNet into those of Diffusers."""

import dataclasses
import re

from restpoint._adapters.parts import Adapter

_BLOCK = re.compile(r"(input|output)_blocks_(\d+)_(\d)_(.+)|middle_block_(\d)_(.+)")
_OUTSIDE_BLOCKS = {
    "input_blocks_0_0": "conv_in",
    "out_0": "conv_norm_out",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}
_IN_RESNET = {
    "in_layers_0": "norm1",
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_0": "norm2",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}


def with_unet_names(adapter: Adapter, layers_per_block: int) -> Adapter:
    """Rename the modules that are numbered as in Stability's UNet, which counts layers and samplers in one row."""
    updates = [
        dataclasses.replace(update, module=_diffusers_name(update.module, layers_per_block + 1))
        for update in adapter.updates
    ]
    return dataclasses.replace(adapter, updates=updates)


def _diffusers_name(module: str, per_block: int) -> str:
    if not (match := _BLOCK.fullmatch(module)):
        return _OUTSIDE_BLOCKS.get(module, module)
    side, number, _, inner, middle, in_middle = match.groups()
    if side is None:
        block, layer, inner = "mid_block", int(middle) // 2, in_middle
    else:
        index, layer = divmod(int(number) - (side == "input"), per_block)
        block = f"{'down' if side == 'input' else 'up'}_blocks_{index}"
    if inner in ("op", "conv"):
        return f"{block}_{'down' if inner == 'op' else 'up'}samplers_0_conv"
    return (
        f"{block}_resnets_{layer}_{_IN_RESNET[inner]}" if inner in _IN_RESNET else f"{block}_attentions_{layer}_{inner}"
    )
