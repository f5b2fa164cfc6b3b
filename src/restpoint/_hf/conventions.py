"""The libraries' answers for common architectures, which save their import. A test compares each with its library."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Conventions(NamedTuple):
    """How an architecture's tensors are stored and loaded."""

    prefix: str = ""
    """The base model's prefix, with its dot, if all names but the tied head's have it. The loader adds it."""
    ties: Mapping[str, str] = {}
    """Each name that the config can tie, and the name that it is tied to."""
    ignored: str | None = None
    """A pattern for stored names that the loader passes over."""
    renamed: bool = False
    """Whether `save_pretrained` may write other names or shapes than the live model has."""
    keeps_float32: frozenset[str] = frozenset()
    """The dtypes in which some of its tensors stay float32."""


def _decoder(prefix: str, embedding: str, **more: Any) -> Conventions:
    return Conventions(f"{prefix}.", {"lm_head.weight": f"{prefix}.{embedding}.weight"}, **more)


def _tied_to(source: str, *aliases: str) -> dict[str, str]:
    return {f"{alias}.weight": f"{source}.weight" for alias in aliases}


def _masked_lm(prefix: str, head: str) -> Conventions:
    ties = _tied_to(f"{prefix}.embeddings.word_embeddings", f"{head}.decoder")
    return Conventions(ties=ties | {f"{head}.decoder.bias": f"{head}.bias"})


_LLAMAS = [
    "Llama",
    "Mistral",
    "Qwen2",
    "Qwen3",
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Phi",
    "Phi3",
    "SmolLM3",
    "Olmo2",
    "Granite",
]
_ENCODERS = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "DebertaV2", "ModernBert", "MPNet"]
_HEADS = ["Model", "ForSequenceClassification", "ForTokenClassification"]
_IN_FLOAT16 = frozenset({"float16"})
_T5 = Conventions(
    ties=_tied_to("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"), keeps_float32=_IN_FLOAT16
)

TRANSFORMERS_CONVENTIONS: dict[str, Conventions] = {
    **{f"{name}ForCausalLM": _decoder("model", "embed_tokens") for name in _LLAMAS},
    **{f"{name}ForCausalLM": _decoder("model", "embed_tokens", renamed=True) for name in ("Mixtral", "Qwen3Moe")},
    **{f"{name}{head}": Conventions() for name in [*_ENCODERS, "GPT2", "Llama", "Qwen2", "Qwen3"] for head in _HEADS},
    "GPT2LMHeadModel": _decoder("transformer", "wte", ignored=r"\.(attn|crossattention)\.bias$"),
    "OPTForCausalLM": _decoder("model", "decoder.embed_tokens"),
    "BloomForCausalLM": _decoder("transformer", "word_embeddings"),
    "FalconForCausalLM": _decoder("transformer", "word_embeddings"),
    "BertForMaskedLM": _masked_lm("bert", "cls.predictions"),
    "RobertaForMaskedLM": _masked_lm("roberta", "lm_head"),
    "XLMRobertaForMaskedLM": _masked_lm("roberta", "lm_head"),
    "T5ForConditionalGeneration": _T5,
    "MT5ForConditionalGeneration": _T5,
    "T5EncoderModel": Conventions(ties=_tied_to("shared", "encoder.embed_tokens"), keeps_float32=_IN_FLOAT16),
    "BartForConditionalGeneration": Conventions(
        ties=_tied_to("model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head")
    ),
    "WhisperForConditionalGeneration": Conventions(ties=_tied_to("model.decoder.embed_tokens", "proj_out")),
    **{f"CLIP{name}": Conventions(renamed=True) for name in ("Model", "TextModel", "TextModelWithProjection")},
}
DIFFUSERS_CONVENTIONS = dict.fromkeys(
    ["UNet2DConditionModel", "UNet2DModel", "AutoencoderKL", "ControlNetModel", "SD3Transformer2DModel"], Conventions()
)


def conventions_of(config: Mapping[str, Any]) -> Conventions | None:
    """Look up the architecture of a config. A model with code of its own may differ from its namesake."""
    if "_class_name" in config:
        return DIFFUSERS_CONVENTIONS.get(str(config["_class_name"]))
    names = config.get("architectures")
    is_stock = isinstance(names, list) and names and "auto_map" not in config
    return TRANSFORMERS_CONVENTIONS.get(str(config["architectures"][0])) if is_stock else None


def recorded_conventions(details: Mapping[str, Any]) -> Conventions | None:
    """Read the ties and the renaming that a live model declared when it was saved, from its entry's details."""
    record = details.get("conventions")
    return Conventions(ties=record["ties"], renamed=record["renamed"]) if record else None
