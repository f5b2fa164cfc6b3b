"""What the architectures need that cannot be made small, or given a batch, from the names of their settings alone.

Most have a default config that does not build as it is, or sizes that must agree. The keys are model types or classes.
"""

from functools import partial

import torch

from zoo.inputs import BATCH, LENGTH, token_ids
from zoo.shrink import VOCABULARY

HEAD = {"head_dim": 16}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SECTIONS = {**ROPE, "mrope_section": [2, 2, 4]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
ROUTER = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
LATENT_HEADS = {"per_layer_config": {}, "head_dim": 32}
COMPASS = {"rope_parameters": {"full_attention": SECTIONS}}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}}
# In place of a backbone from timm, which restpoint's development set does not install.
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
FOUR_FEATURE_MAPS = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
AXIAL = {"axial_pos_shape": (2, 4), "axial_pos_embds_dim": (16, 16), "attention_head_size": 16, "hash_seed": 0}

OVERRIDES = {
    "align": {
        "vision_config": {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320},
        "projection_dim": 8,
    },
    "apertus1p5": {
        "image_token_offset": 64,
        "audio_token_offset": 128,
        "image_token_id": 62,
        "audio_token_id": 63,
        "audio_config": {"decoder_attention_num_groups": 4},
    },
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "BeitForSemanticSegmentation": FOUR_FEATURE_MAPS,
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "bit": {"num_groups": 2},
    "Blip2ForConditionalGeneration": {"image_token_index": VOCABULARY - 1},
    "chameleon": IMAGE_TOKENS,
    "chmv2": {"backbone_config": {"return_class_token": True}},
    "codegen": {"n_head": 4},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}},
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "Data2VecVisionForSemanticSegmentation": FOUR_FEATURE_MAPS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_ocr2": {"text_config": {**ROUTER, "mlp_layer_types": ["dense", "sparse"]}},
    "deepseek_v2": ROUTER,
    "depth_pro": {"patch_size": 56, "intermediate_hook_ids": [1, 0], "scaled_images_feature_dims": [16, 16, 16]},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2),
    },
    "dots1": {**ROUTER, "n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"text_config": LATENT_HEADS, "audio_config": {"adapter_input_size": 32}},
    "Dots3NoteForCausalLM": LATENT_HEADS,
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 0.1, "hidden_dim": 1280, "image_size": 64},
    "emu3": IMAGE_TOKENS,
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": SECTIONS}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 64},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "2/4",
        "spatial_target_layers": [0, 0, 1, 1],
        "qformer_config": {"num_attention_heads": 2},
        "vision_config": {"hidden_size": 64},
    },
    "granitemoehybrid": {**MAMBA, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "hunyuan_vl": {"text_config": {**HEAD, "rope_parameters": {**ROPE, "mrope_section": [2, 2, 2, 2]}}},
    "instructblip": {"image_token_index": VOCABULARY - 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": None},
    "kyutai_speech_to_text": {"codec_config": {"upsample_groups": 32}, "num_codebooks": 2},
    "led": {"attention_window": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lw_detr": {"projector_scale_factors": [1.0], "backbone_config": {"image_size": 128}},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": HEAD,
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_spark": {"audio_config": {"num_hidden_layers": 4}},
    "musicgen": {"num_codebooks": 2},
    "musicgen_melody": {"num_codebooks": 2},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl": {"text_config": {"rope_parameters": SECTIONS}},
    "perceiver": {"num_self_attends_per_block": 1},
    "pix2struct": {"vision_config": {"patch_embed_hidden_size": 768}},
    "pp_formulanet": {
        "vision_config": {"post_conv_in_channels": 32, "post_conv_mid_channels": 32, "post_conv_out_channels": 32}
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": 100, "text_config": {"rope_parameters": SECTIONS}},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 100},
    "qwen4_exp": {"text_config": INDEXER},
    "Qwen4ExpForCausalLM": INDEXER,
    "ReformerForMaskedLM": AXIAL,
    "ReformerModelWithLMHead": {**AXIAL, "is_decoder": True},
    "sapiens2": {
        "head_config": {
            "upsample_out_channels": [8],
            "upsample_kernel_sizes": [4],
            "conv_out_channels": [8],
            "conv_kernel_sizes": [1],
        }
    },
    "shieldgemma2": {"yes_token_index": 20, "no_token_index": 21},
    "step3p7": {"text_config": {"sliding_window": 4}},
    "textnet": {"image_size": [64, 64], "stem_out_channels": 8},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zoedepth": {"bottleneck_features": 32},
    **{
        name: {"decoder_in_channels": [32, 32, 32]}
        for name in ("d_fine", "deimv2", "pp_doclayout_v2", "pp_doclayout_v4", "rt_detr", "rt_detr_v2")
    },
    "pp_doclayout_v3": {"decoder_in_channels": [32, 32, 32], "x4_feat_dim": 8},
    **{
        name: {"backbone_config": RESNET}
        for name in ("conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer")
    },
}

EXTRA_INPUTS = {
    "dia": {"decoder_input_ids": partial(torch.randint, 12, 20, (BATCH, LENGTH, 9))},
    "granite_speech5_ctc": {"input_features": partial(torch.randn, BATCH, 32, 320)},
    "instructblip": {"qformer_input_ids": token_ids},
    "kosmos-2": {
        "input_ids": partial(token_ids, 70),
        "attention_mask": partial(torch.ones, BATCH, 70),
        "image_embeds_position_mask": lambda: (torch.arange(70) < 64).expand(BATCH, -1),
    },
    "idefics": {"image_attention_mask": partial(torch.ones, BATCH, LENGTH, 1)},
    "kyutai_speech_to_text": {"input_ids": partial(torch.randint, 12, 20, (BATCH, LENGTH, 3))},
    "molmo2": {"mm_token_type_ids": partial(torch.zeros, BATCH, LENGTH, dtype=torch.long)},
    "pix2struct": {"flattened_patches": partial(torch.rand, BATCH, LENGTH, 770)},
    "siglip2": {
        "pixel_values": partial(torch.randn, BATCH, 4, 768),
        "pixel_attention_mask": partial(torch.ones, BATCH, 4),
        "spatial_shapes": partial(torch.full, (BATCH, 2), 2),
    },
    "udop": {"bbox": partial(torch.rand, BATCH, LENGTH, 4)},
}
