"""Shrink a Transformers config by the names of its settings, keeping each kind of layer that the model has."""

import dataclasses
import re

from transformers import PreTrainedConfig
from transformers.backbone_utils import BackboneConfigMixin

VOCABULARY = 192
HEADS = 2

LAYERS = re.compile(r"(.*_)?(layers?|depth)|num_blocks|num_layers_per_stack|num_self_attends_per_block")
NOT_LAYERS = re.compile(
    r".*(feature|select|feat_extract|dense|shared|nextn|mtp|mask|timestamp|boundary|per_|start|first|last).*"
    r"|(max|min)_depth|hidden_size.*"
)
LAYER_NUMBERS = re.compile(r".*(indexes|indices|layer_ids|_layers|_idxs?)")
HEAD_COUNT = re.compile(r".*heads?(_per_layer)?|num_query_groups")
HEAD_WIDTH = re.compile(r".*head_?(dim|size)|d_kv|d_head|dim_head|kv_channels")
INNER_WIDTH = re.compile(r".*(intermediate|ffn|mlp_dim|feed_?forward|expert_dim).*|d_ff|dff|dim_ff|d_inner|n_inner")
WIDTH = re.compile(
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|emb_size|projection_dim|proj_size"
    r"|output_dim|out_dim|in_dim|codevector_dim|codebook_dim|_rank|lowrank).*"
    r"|d_model|n_embd|dim|lru_width|d_latents|project_dim|pooler_output_size|projection_size|output_channels"
    r"|subsampling_conv_channels|conv_channels|auxiliary_channels|mamba_d_state|.*state_size"
)
STAGE_WIDTHS = re.compile(r".*(hidden_sizes|embed_dims?|_channels)|conv_dim|tdnn_dim")
STAGE_DEPTHS = re.compile(r"depths|stage_num_blocks|stage_numb_of_layers|num_block_repeats|n_attn_blocks|block_sizes")
EXPERTS = re.compile(r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num")
EXPERTS_PER_TOKEN = re.compile(r".*experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts")
TOKEN_ID = re.compile(r".*(token_ids?|token_index|_(start|end|newline|patch|res|subpatch|loc|mask)_id)")
CAPS = {
    re.compile(r".*vocab_size.*|vocab_offset|.*_group_vocab"): VOCABULARY,
    re.compile(r"n_groups?|topk_group|num_expert_group|mamba_n_groups"): 1,
    re.compile(r"(.*_)?max_(\w+_)?position_embeddings|n_positions|n_ctx|max_seq_len|model_max_length"): 256,
    re.compile(r"codebook_size|num_embeddings|index_topk|position_embedding_size"): 64,
    re.compile(r"(mamba_)?chunk_size|num_queries|num_denoising|two_stage_num_proposals"): 8,
    re.compile(r"num_frames|frames_per_clip|num_filters"): 4,
    re.compile(r"base_channels|latent_channels|max_source_positions"): 32,
    re.compile(r"num_res_blocks"): 1,
    re.compile(r"mm_tokens_per_image"): 4,
}


@dataclasses.dataclass(frozen=True)
class Scale:
    """How far to shrink. Architectures that assume something of their sizes need one of the milder scales."""

    width: int | None
    """The new size of every hidden state, or None to keep the sizes and the heads."""
    narrow_stages: bool = True
    small_images: bool = True
    rederive: bool = True
    """Whether the config works out again what it derives from other settings, or those are shrunk too."""


SCALES = (
    Scale(32),
    Scale(32, rederive=False),
    Scale(32, narrow_stages=False, small_images=False),
    Scale(256),
    Scale(None),
    Scale(None, narrow_stages=False, small_images=False),
)


def shrink(config, scale, overrides, token_ids=None):
    """Return a small config of the same class.

    `overrides` has the last word. It has a dict for each sub-config, which replaces it whole if it has a `model_type`.
    """
    token_ids = {} if token_ids is None else token_ids
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    stored_as = {name: config.attribute_map.get(name, name) for name in defaults}
    given = {name: vars(config)[key] for name, key in stored_as.items() if key in vars(config)}
    layer_counts = {name: count for name, count in given.items() if is_layer_count(name, count)}
    kept_layers = {count: layers_of_each_kind(given, count) for count in layer_counts.values()}

    settings = {}
    for name, value in given.items():
        if isinstance(value, PreTrainedConfig):
            inner = overrides.get(name, {})
            settings[name] = dict(inner) if "model_type" in inner else shrink(value, scale, inner, token_ids)
        elif name in layer_counts:
            settings[name] = len(kept_layers[value])
        elif is_per_layer(name, value, kept_layers):
            picked = [value[index] for index in kept_layers[len(value)]]
            is_numbering = list(value) == list(range(len(value)))
            settings[name] = list(range(len(picked))) if is_numbering else shrink_value(name, picked, scale, token_ids)
        elif scale.rederive and defaults[name] is None and type(value) is int and not TOKEN_ID.fullmatch(name):
            continue
        else:
            settings[name] = shrink_value(name, value, scale, token_ids)

    settings |= fit_attention(config, settings, scale) | fit_images(given, scale)
    if layer_counts:
        settings |= renumber_layers(settings, max(layer_counts.values()), min(map(len, kept_layers.values())))
    if isinstance(config, BackboneConfigMixin):
        settings |= keep_feature_maps(config)
    for name, value in overrides.items():
        if not isinstance(given.get(name), PreTrainedConfig):
            settings[name] = value
    return type(config)(**settings)


def fit_attention(config, settings, scale):
    """Make the settings that divide up a head agree with its new width."""
    if scale.width is None:
        return {}
    head = scale.width // HEADS
    changed = {"rotary_dim": head // 2} if settings.get("rotary_dim") else {}
    rope = settings.get("rope_parameters") or {}
    if "mrope_section" in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
        changed["rope_parameters"] = {**rope, "mrope_section": [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]}
    return changed


def fit_images(given, scale):
    """Make images 4 patches wide, and narrow the first stage of a model that doubles its width at each stage."""
    changed = {}
    if scale.small_images and type(given.get("image_size")) is int:
        patch = given.get("patch_size")
        changed["image_size"] = min(given["image_size"], 4 * patch if type(patch) is int and patch > 7 else 64)
    if "depths" in given and type(given.get("embed_dim")) is int and scale.width:
        changed["embed_dim"] = scale.width // 4
    return changed


def keep_feature_maps(config):
    """Let a backbone give as many feature maps as before, since the head that takes them counts on that."""
    count = len(config.out_indices)
    if count > 1 and len(config.stage_names) - 1 == vars(config).get("num_hidden_layers"):
        return {"num_hidden_layers": count, "out_indices": list(range(1, count + 1))}
    return {"out_indices": config.out_indices} if count > 1 else {}


def is_layer_count(name, value):
    return type(value) is int and value > 0 and bool(LAYERS.fullmatch(name)) and not NOT_LAYERS.fullmatch(name)


def is_per_layer(name, value, layer_counts):
    is_other_list = re.search(r"conv_|tdnn|token|ratios|sizes|depths|^num_heads", name)
    return isinstance(value, list | tuple) and len(value) in layer_counts and not is_other_list


def layers_of_each_kind(settings, count):
    """Pick the first layer of each kind, such as dense and sparse or full and sliding attention, and at least two."""
    columns = [value for name, value in settings.items() if is_per_layer(name, value, [count])]
    columns = [column for column in columns if len(set(map(str, column))) <= 4]
    first = {}
    for index in range(count):
        for number, column in enumerate(columns):
            first.setdefault((number, str(column[index])), index)
    picked = sorted({0, *first.values()})
    return picked if len(picked) > 1 else sorted({0, count - 1})


def renumber_layers(settings, old_count, new_count):
    """Make the settings that name layers by their number point at layers that are left."""
    changed = {}
    for name, value in settings.items():
        if re.fullmatch(r"first_k_dense_replace|num_dense_layers|moe_layer_start_index", name) and value:
            changed[name] = 1
        elif re.fullmatch(r"num_kv_shared_layers", name):
            changed[name] = 0
        elif LAYER_NUMBERS.fullmatch(name) and is_list_of_ints(value) and new_count <= max(value) <= old_count:
            changed[name] = type(value)(sorted({min(index, new_count - 1) for index in value}))
    return changed


def shrink_value(name, value, scale, token_ids):
    if isinstance(value, list | tuple):
        if STAGE_DEPTHS.fullmatch(name):
            return type(value)(min(depth, 1) for depth in value)
        if STAGE_WIDTHS.fullmatch(name) and is_list_of_ints(value):
            return type(value)(narrow_stage(width) for width in value) if scale.narrow_stages else value
        return type(value)(shrink_value(name, item, scale, token_ids) for item in value)
    if type(value) is not int:
        return value
    if TOKEN_ID.fullmatch(name):
        return value if value < VOCABULARY // 2 else token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))
    for pattern, cap in {EXPERTS: 4, EXPERTS_PER_TOKEN: 2, **CAPS}.items():
        if pattern.fullmatch(name):
            return min(value, cap)
    if INNER_WIDTH.fullmatch(name):
        return min(value, 48)
    if scale.width is None:
        return value
    if HEAD_WIDTH.fullmatch(name):
        return min(value, scale.width // HEADS)
    if HEAD_COUNT.fullmatch(name):
        return min(value, HEADS)
    return min(value, scale.width) if WIDTH.fullmatch(name) else value


def narrow_stage(width):
    return width if width <= 8 else max(8, width // 128 * 8)


def is_list_of_ints(value):
    return isinstance(value, list | tuple) and bool(value) and all(type(item) is int for item in value)
