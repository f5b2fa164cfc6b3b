"""Guess a batch that a Transformers model accepts, from its `forward` and its config."""

import inspect
from functools import partial

import torch

BATCH, LENGTH = 2, 8
MEDIA = {"pixel_values", "pixel_values_videos", "input_features", "input_values"}


def candidate_inputs(model, extra):
    """Yield functions that each make a batch, the fullest first. Text alone is a multimodal model's last resort."""
    accepted = inspect.signature(model.forward).parameters
    text = {"input_ids": token_ids(), "attention_mask": torch.ones(BATCH, LENGTH, dtype=torch.long)}
    text = {name: value for name, value in text.items() if name in accepted and "input_ids" in accepted}
    decoder = {"decoder_input_ids": token_ids()} if "decoder_input_ids" in accepted else {}
    extra = {name: make() for name, make in extra.items()}

    def batch(*parts):
        return {name: value for part in (*parts, extra) for name, value in part.items() if name in accepted}

    for media in (*images(model.config, accepted), *sounds(model.config, accepted)):
        if text and getattr(model.config, "image_token_id", None) is not None and "pixel_values" in media:
            yield partial(lambda media: batch(text_around_image(model, batch(media)), media, decoder), media)
        elif text and getattr(model.config, "audio_token_id", None) is not None:
            yield partial(lambda media: batch(text_around_sound(model, batch(media)), media, decoder), media)
        else:
            yield partial(batch, media, text, decoder)
            if text and decoder:
                yield partial(batch, media, decoder)
    if text or extra:
        yield partial(batch, text, decoder)


def token_ids(length=LENGTH):
    return torch.randint(12, 20, (BATCH, length))


def setting(config, *names, default=None):
    """Find the first of these settings in a config or, before that, in that of its vision or audio part."""
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config")]
    for holder in (*parts, config, getattr(config, "backbone_config", None)):
        for name in names:
            if (value := getattr(holder, name, None)) is not None:
                return value
    return default


def pair(size):
    return tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)


def images(config, accepted):
    name = next((name for name in ("pixel_values", "pixel_values_videos") if name in accepted), None)
    if name is None:
        return
    channels = setting(config, "num_channels", default=3)
    height, width = pair(setting(config, "image_size", default=64))
    patch = pair(setting(config, "patch_size", default=16))[0]
    if "image_grid_thw" in accepted:
        grid = torch.tensor([[1, 4, 4]] * BATCH)
        frames = setting(config, "temporal_patch_size", default=1)
        for shape in ((3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield {name: torch.randn(BATCH * 16, *shape), "image_grid_thw": grid}
        return
    sizes = {"image_sizes": torch.tensor([[height, width]] * BATCH)}
    if frames := setting(config, "num_frames", "frames_per_clip"):
        yield {name: torch.randn(BATCH, frames, channels, height, width)}
    yield {name: torch.randn(BATCH, channels, height, width)}
    if "image_sizes" in accepted:
        yield {name: torch.randn(BATCH, channels, height, width), **sizes}
    if "input_ids" in accepted:
        yield {name: torch.randn(BATCH, 1, channels, height, width)}
    else:
        yield {name: torch.randn(BATCH, channels, 224, 224)}


def sounds(config, accepted):
    bins = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    if "input_values" in accepted:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
        yield {"input_values": torch.randn(BATCH, setting(config, "max_length", default=64), bins or 80)}
    if "input_features" in accepted:
        bins, frames = bins or 80, 64
        mask = torch.ones(BATCH, frames, dtype=torch.long)
        for shape in ((frames, bins), (bins, frames)):
            features = torch.randn(BATCH, *shape)
            yield {"input_features": features, "input_features_mask": mask, "feature_attention_mask": mask}


def text_around_image(model, media):
    return text_with_placeholders(model, model.config.image_token_id, "get_image_features", media)


def text_around_sound(model, media):
    return text_with_placeholders(model, model.config.audio_token_id, "get_audio_features", media)


@torch.no_grad()
def text_with_placeholders(model, placeholder, method, media):
    """Make a prompt with as many placeholder tokens as the encoder gives embeddings."""
    features = getattr(model if hasattr(model, method) else model.base_model, method)(**media)
    features = getattr(features, "pooler_output", features)
    values = sum(part.numel() for part in features)
    count = values // model.get_input_embeddings().embedding_dim // BATCH
    ids = torch.cat([token_ids(2), torch.full((BATCH, count), placeholder), token_ids(4)], dim=1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == placeholder).long()}
