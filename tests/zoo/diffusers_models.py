"""A case for each of Diffusers' main models: whole, and with a LoRA."""

import copy
from functools import cache, partial

import diffusers
import torch
from diffusers.loaders import PeftAdapterMixin

from zoo.pretrained import Miniature, PeftAdapter, WholeModel, build_if_small, lora_on_all_linear_layers
from zoo.subject import ADAPTER_CHECKS, WHOLE_CHECKS, Case

STEP = {"timestep": torch.tensor([3, 7])}
PROMPT = {**STEP, "encoder_hidden_states": (2, 6, 16)}
MASK = {"encoder_attention_mask": torch.ones(2, 6, dtype=torch.bool)}
POOLED = {"pooled_projections": (2, 16)}
LATENTS = {"hidden_states": (2, 4, 8, 8), **PROMPT}
VIDEO = {"hidden_states": (2, 4, 2, 8, 8), **PROMPT}
TOKENS = {"hidden_states": (2, 16, 4), **PROMPT}
PICTURE = {"sample": (2, 3, 16, 16)}

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CONDITIONED = {**BLOCKS, "cross_attention_dim": 16, "attention_head_dim": 2}
DOWN = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
UP = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
DIT = {**HEADS, "num_layers": 2}
FLUX = {**DIT, "num_single_layers": 1, "joint_attention_dim": 16}
SD3 = {**DIT, "sample_size": 8, "joint_attention_dim": 16, "caption_projection_dim": 32, "out_channels": 4}

# Each model's config, and its inputs, where a tuple is the shape of a random tensor. These classes have no settings
# in common by which to shrink them, and most of their inputs have to agree with several settings.
MODELS = {
    "UNet2DModel": (
        {
            **BLOCKS,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {**PICTURE, **STEP},
    ),
    "UNet2DConditionModel": ({**CONDITIONED, **DOWN, **UP}, {"sample": (2, 4, 8, 8), **PROMPT}),
    "UNet3DConditionModel": (
        {
            **CONDITIONED,
            "block_out_channels": (32, 32),
            "attention_head_dim": 8,
            "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
            "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
        },
        {"sample": (2, 4, 2, 8, 8), **PROMPT},
    ),
    "UNetMotionModel": (
        {
            **BLOCKS,
            "cross_attention_dim": 16,
            "num_attention_heads": 2,
            "motion_num_attention_heads": 2,
            "down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"),
            "up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion"),
        },
        {"sample": (2, 4, 2, 8, 8), **STEP, "encoder_hidden_states": (4, 6, 16)},
    ),
    "ControlNetModel": (
        {**CONDITIONED, **DOWN, "conditioning_embedding_out_channels": (4, 8)},
        {"sample": (2, 4, 8, 8), **PROMPT, "controlnet_cond": (2, 3, 16, 16)},
    ),
    "T2IAdapter": ({"channels": [8, 8], "num_res_blocks": 1, "downscale_factor": 2}, {"x": (2, 3, 16, 16)}),
    "AutoencoderKL": ({"block_out_channels": (8,), "norm_num_groups": 4}, PICTURE),
    "VQModel": ({"block_out_channels": (8,), "norm_num_groups": 4}, PICTURE),
    "AutoencoderTiny": (
        {
            "encoder_block_out_channels": (8, 8),
            "decoder_block_out_channels": (8, 8),
            "num_encoder_blocks": (1, 1),
            "num_decoder_blocks": (1, 1),
        },
        PICTURE,
    ),
    "AutoencoderKLWan": ({"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}, {"sample": (2, 3, 1, 16, 16)}),
    "DiTTransformer2DModel": (
        {**DIT, "sample_size": 8},
        {"hidden_states": (2, 4, 8, 8), **STEP, "class_labels": torch.tensor([1, 2])},
    ),
    "PixArtTransformer2DModel": ({**DIT, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16}, LATENTS),
    "SD3Transformer2DModel": ({**SD3, "pooled_projection_dim": 16, "pos_embed_max_size": 8}, {**LATENTS, **POOLED}),
    "SD3ControlNetModel": (
        {**SD3, "pooled_projection_dim": 16, "pos_embed_max_size": 8},
        {**LATENTS, **POOLED, "controlnet_cond": (2, 4, 8, 8)},
    ),
    "FluxTransformer2DModel": (
        {**FLUX, "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 8)},
        {**TOKENS, **POOLED, "img_ids": (16, 3), "txt_ids": (6, 3)},
    ),
    "FluxControlNetModel": (
        {**FLUX, "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 8)},
        {**TOKENS, **POOLED, "img_ids": (16, 3), "txt_ids": (6, 3), "controlnet_cond": (2, 16, 4)},
    ),
    "Flux2Transformer2DModel": (
        {**FLUX, "axes_dims_rope": (4, 4, 4, 4)},
        {**TOKENS, "img_ids": (16, 4), "txt_ids": (6, 4), "guidance": (2,)},
    ),
    "QwenImageTransformer2DModel": (
        {**DIT, "out_channels": 1, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)},
        {**TOKENS, "img_shapes": [(1, 4, 4)] * 2},
    ),
    "AuraFlowTransformer2DModel": (
        {
            **HEADS,
            "sample_size": 8,
            "num_mmdit_layers": 1,
            "num_single_dit_layers": 1,
            "joint_attention_dim": 16,
            "caption_projection_dim": 32,
            "pos_embed_max_size": 16,
        },
        LATENTS,
    ),
    "SanaTransformer2DModel": (
        {
            **DIT,
            "out_channels": 4,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 16,
            "cross_attention_dim": 32,
            "caption_channels": 16,
            "sample_size": 8,
        },
        LATENTS,
    ),
    "Lumina2Transformer2DModel": (
        {
            "sample_size": 8,
            "in_channels": 4,
            "hidden_size": 24,
            "num_layers": 2,
            "num_refiner_layers": 1,
            "num_attention_heads": 2,
            "num_kv_heads": 1,
            "multiple_of": 8,
            "axes_dim_rope": (4, 4, 4),
            "cap_feat_dim": 16,
        },
        {**LATENTS, **MASK},
    ),
    "CogView4Transformer2DModel": (
        {**DIT, "out_channels": 4, "text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4},
        {**LATENTS, "original_size": (2, 2), "target_size": (2, 2), "crop_coords": (2, 2)},
    ),
    "CogVideoXTransformer3DModel": (
        {
            **DIT,
            "out_channels": 4,
            "time_embed_dim": 8,
            "text_embed_dim": 16,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 6,
        },
        {**PROMPT, "hidden_states": (2, 2, 4, 8, 8)},
    ),
    "WanTransformer3DModel": ({**DIT, "out_channels": 4, "text_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 32}, VIDEO),
    "LTXVideoTransformer3DModel": (
        {**DIT, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 16},
        {**TOKENS, **MASK, "num_frames": 1, "height": 4, "width": 4},
    ),
    "HunyuanVideoTransformer3DModel": (
        {
            **DIT,
            "out_channels": 4,
            "num_single_layers": 1,
            "num_refiner_layers": 1,
            "text_embed_dim": 16,
            "pooled_projection_dim": 16,
            "rope_axes_dim": (4, 4, 8),
        },
        {**VIDEO, **MASK, **POOLED, "guidance": (2,)},
    ),
    "MochiTransformer3DModel": (
        {**DIT, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 4},
        {**VIDEO, **MASK},
    ),
    "CosmosTransformer3DModel": (
        {
            **DIT,
            "out_channels": 4,
            "text_embed_dim": 16,
            "adaln_lora_dim": 4,
            "max_size": (4, 16, 16),
            "concat_padding_mask": False,
        },
        VIDEO,
    ),
}


class DiffusersLora(PeftAdapter):
    """A LoRA that is added with `add_adapter`, as Diffusers' training scripts do."""

    def build_model(self):
        model = self.miniature.load()
        model.add_adapter(copy.deepcopy(self.config))
        return model

    def save(self, model, folder):
        model.save_lora_adapter(folder)

    def load(self, folder, prefix=None):
        model = self.miniature.load()
        model.load_lora_adapter(
            folder, prefix=prefix, weight_name="pytorch_lora_weights.safetensors", adapter_name="default"
        )
        return model

    def load_checkpoint(self, folder):
        return self.load(folder, "unet" if self.miniature.model_class.__name__.startswith("UNet") else "transformer")

    def merge(self, model):
        model.fuse_lora()
        model.unload_lora()
        return model


def cases():
    for name in MODELS:
        yield Case("diffusers", name, "whole", WHOLE_CHECKS, partial(whole_model, name))
        yield Case("diffusers", name, "lora", ADAPTER_CHECKS, partial(with_lora, name))


def whole_model(name):
    return WholeModel(miniature(name))


def with_lora(name):
    model = miniature(name)
    return lora_on_all_linear_layers(
        model, DiffusersLora if issubclass(model.model_class, PeftAdapterMixin) else PeftAdapter
    )


@cache
def miniature(name):
    settings, shapes = MODELS[name]
    model = build_if_small(lambda: getattr(diffusers, name)(**settings))
    return Miniature.save(
        model, {key: torch.randn(value) if type(value) is tuple else value for key, value in shapes.items()}
    )
