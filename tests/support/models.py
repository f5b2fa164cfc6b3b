"""Tiny real models, and the folders and checkpoints that other tools make of them."""

import json
import tempfile
from pathlib import Path

import torch

from support.files import read_json
from support.versions import has, pil_processor

WORDS = ["<unk>", "</s>", "<image>", *(f"w{number}" for number in range(61))]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(["<image>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", eos_token="</s>", pad_token="</s>", model_max_length=16
    )


def gpt2(seed=0, head="GPT2LMHeadModel", **settings):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes | {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1} | settings)
    return getattr(transformers, head)(config).eval()


def text_sizes():
    return {
        "vocab_size": 64,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.5,
    }


def mixtral(seed=0):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    return MixtralForCausalLM(MixtralConfig(**text_sizes(), num_local_experts=3)).eval()


def llava(seed=0):
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    torch.manual_seed(seed)
    vision = CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = LlavaConfig(vision_config=vision, text_config=LlamaConfig(**text_sizes()), image_token_index=2)
    return LlavaForConditionalGeneration(config).eval()


def llava_processor():
    from transformers import LlavaProcessor

    images = pil_processor("CLIPImageProcessor")(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    return LlavaProcessor(
        images, tokenizer(), patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )


def unet(channels=4, seed=0):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(seed)
    return UNet2DConditionModel(
        sample_size=8,
        in_channels=channels,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    ).eval()


def text_encoder(seed=0):
    from transformers import CLIPTextConfig, CLIPTextModel

    torch.manual_seed(seed)
    sizes = {key: value for key, value in text_sizes().items() if key != "num_key_value_heads"}
    return CLIPTextModel(CLIPTextConfig(**sizes, max_position_embeddings=16, bos_token_id=0, eos_token_id=1)).eval()


def clip_tokenizer(vocabulary):
    from transformers import CLIPTokenizer

    if has("transformers", "5"):
        return CLIPTokenizer(vocabulary, [], model_max_length=16)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return CLIPTokenizer(f"{folder}/vocab.json", f"{folder}/merges.txt", model_max_length=16)


def pipeline(channels=4):
    import diffusers

    denoiser = unet(channels)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, sample_size=16, **blocks)
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    kind = diffusers.StableDiffusionInpaintPipeline if channels == 9 else diffusers.StableDiffusionPipeline
    return kind(
        vae=vae,
        text_encoder=text_encoder(),
        tokenizer=clip_tokenizer({word: number for number, word in enumerate(words)}),
        unet=denoiser,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def publish(model, folder, processor=tokenizer):
    model.save_pretrained(folder)
    if processor:
        processor().save_pretrained(folder)
    return folder


def saved(state, path):
    torch.save(state.state_dict() if isinstance(state, torch.nn.Module) else state, path)
    return path


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[3, 9, 27, 5]])).logits


def loaded(folder, kind=None):
    """The model as its library loads it, which must find nothing amiss."""
    import transformers

    kind = kind or getattr(transformers, read_json(Path(folder, "config.json"))["architectures"][0])
    as_stored = {"dtype": "auto"} if issubclass(kind, transformers.PreTrainedModel) else {}  # The default from 5 on.
    model, info = kind.from_pretrained(folder, **as_stored, output_loading_info=True)
    assert not any(info.values()), info
    return model
