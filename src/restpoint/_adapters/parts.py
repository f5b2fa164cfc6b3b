"""Turns a stored entry into its adapters: for each, the factors by module, and the tensors that it replaces whole.

How adapters lie in one entry, ours or another tool's:

    tensors
      NAME                      the main adapter, as its file names it
      OTHER/NAME                a further adapter, whose files lie in the sub-folder OTHER
      restpoint.trained/NAME    a trained tensor of the base that the adapter's file has no place for
      restpoint.live/NAME       for resuming only: a live tensor from which the file's were computed
    details
      config      the main adapter's settings; absent if they are missing
      adapter     its name, if it has one
      adapters    the settings of each further adapter, by name
      transposed  the adapted modules that store inputs by outputs; PEFT's one setting cannot tell in a mixed model
      base        see base.py
      joined      the base's tensors that are saved now, but not in all earlier checkpoints of the run
      unchanged   which tensors that are stored whole the run has not changed; absent if nobody watched
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from restpoint._adapters.updates import MERGEABLE, Update, read_values
from restpoint._errors import MismatchError
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor

LAYOUTS = frozenset({"peft", "diffusers-lora", "lycoris", "trainable", "head"})
TRAINED = "restpoint.trained/"
LIVE = "restpoint.live/"
PEFT_PREFIX = "base_model.model."

_T = TypeVar("_T")
_COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|text_encoder(?:_\d)?|controlnet|connectors)\.(.+)")
_ALIASES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_down.weight": "down",
    "lora_up.weight": "up",
    "lora_mid.weight": "mid",
    "dora_scale": "magnitude",
    "w_norm": "diff",
    "b_norm": "bias",
    "diff_b": "bias",
}
_FACTOR = re.compile(
    rf"(.+?)\.({'|'.join(map(re.escape, _ALIASES))}|lora_[ABE]|(?:hada|lokr)_[wt][12](?:_[ab])?"
    r"|ia3_l|oft_R\.weight|boft_[Rs]|vera_lambda_[bd])"
)
_OLD_ATTENTION = re.compile(r"\.processor\.(to_\w+?)_lora\.(down|up)\.weight$")
_BY_FACTOR = (
    ("up", "lora"),
    ("down", "lora"),
    ("hada_", "loha"),
    ("lokr_", "lokr"),
    ("diff", "full"),
    ("on_input", "ia3"),
    ("oft_blocks", "oft"),
    ("a1.", "glora"),
    ("lambda_layer", "tlora"),
)
_PARSED_TYPES = frozenset({"lora", "loha", "lokr", "adalora", "ia3", "oft", "boft", "vera"})
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_SHIFTED_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass
class Adapter:
    name: str
    kind: str
    """The algorithm in lower case (lora, lokr, ia3, prompt_tuning), or trainable or head."""
    config: dict[str, Any] | None
    component: str = ""
    """In a Diffusers file, the part of the pipeline: unet, transformer, text_encoder."""
    updates: list[Update] = field(default_factory=list)
    replacements: dict[str, StoredTensor] = field(default_factory=dict)
    """Whole tensors, by their names in the base. To merge, put these in first, and then apply the updates."""
    underscored: bool = False
    """Whether the updates name their modules with underscores in place of dots."""

    @property
    def shifts_base(self) -> str | None:
        """The way of initialising, if it moved a part of the base into the adapter."""
        start = (self.config or {}).get("init_lora_weights")
        return start if isinstance(start, str) and start.lower().startswith(_SHIFTED_STARTS) else None

    @property
    def unmergeable(self) -> str | None:
        """The name of the variant, if `Update.merged` would not give what the adapted model computes."""
        if self.shifts_base:
            return f"init_lora_weights={self.shifts_base!r}"
        variants = [name for name in _VARIANTS if (self.config or {}).get(name)]
        return next(iter(variants + sorted({update.algorithm for update in self.updates} - MERGEABLE)), None)


def split_key(key: str) -> tuple[str, str]:
    """The adapter that a tensor belongs to ("" is the main one) and its name in that adapter's file."""
    owner, slash, name = key.partition("/")
    return (owner, name) if slash else ("", key)


def plain_name(name: str) -> str:
    """A name from a PEFT file, as the base has it without an adapter."""
    name = name.removeprefix(PEFT_PREFIX) if name.startswith(PEFT_PREFIX) else name.removeprefix("base_model.")
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module"))


def read_adapters(entry: StoredEntry) -> list[Adapter]:
    """The adapters of an entry whose layout is in LAYOUTS, the main one first. Reads no values but the alphas."""
    if entry.layout in ("trainable", "head"):
        return [Adapter(entry.name, entry.layout, None, replacements=dict(entry.tensors))]
    main = str(entry.details.get("adapter", "default"))
    files: dict[str, dict[str, StoredTensor]] = {"": {}}
    trained: dict[str, StoredTensor] = {}
    for key, tensor in entry.tensors.items():
        if key.startswith(TRAINED):
            trained[key.removeprefix(TRAINED)] = tensor
        elif not key.startswith(LIVE):
            owner, name = split_key(key)
            files.setdefault(owner, {})[name] = tensor
    adapters = []
    for owner, tensors in files.items():
        config = entry.details.get("adapters", {}).get(owner) if owner else entry.details.get("config")
        config = config if isinstance(config, dict) else None
        if entry.layout == "diffusers-lora":
            for component, own in by_component(tensors).items():
                adapters.append(_parse(owner or main, component_config(config, component), own, entry.layout))
                adapters[-1].component = component
        else:
            adapters.append(_parse(owner or main, config, tensors, entry.layout))
        adapters[-1].replacements |= trained
    if isinstance(transposed := entry.details.get("transposed"), list):
        for update in (update for adapter in adapters for update in adapter.updates):
            update.transposed = update.module in transposed
    return adapters


def by_component(tensors: Mapping[str, _T]) -> dict[str, dict[str, _T]]:
    """A pipeline's file has the name of a part before every key; a model's own file has none."""
    matches = [match for key in tensors if (match := _COMPONENT.fullmatch(key))]
    if not tensors or len(matches) < len(tensors):
        return {"": dict(tensors)}
    parts: dict[str, dict[str, _T]] = {}
    for match in matches:
        parts.setdefault(match[1], {})[match[2]] = tensors[match[0]]
    return parts


def component_config(config: dict[str, Any] | None, component: str) -> dict[str, Any] | None:
    """Diffusers puts the part's name before each setting, too."""
    if config is None or not any("." in key for key in config):
        return config
    prefix = f"{component}."
    return {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)} or None


def _parse(name: str, config: dict[str, Any] | None, tensors: Mapping[str, StoredTensor], layout: str) -> Adapter:
    settings = config or {}
    kind = str(settings.get("peft_type") or settings.get("algo") or "").lower()
    adapter = Adapter(name, kind, config)
    if layout != "lycoris" and kind and kind not in _PARSED_TYPES:
        adapter.updates = [Update(name, kind, dict(tensors))] if tensors else []
        return adapter
    adapter.underscored = layout == "lycoris" or any(key.endswith(".lora_down.weight") for key in tensors)
    modules: dict[str, Update] = {}
    for key, tensor in tensors.items():
        if adapter.underscored:
            module, _, factor = key.partition(".")
            module = re.sub(r"^(lycoris|lora_unet|lora_transformer)_", "", module)
        elif match := _FACTOR.fullmatch(peft_spelling(plain_name(key) if layout == "peft" else key)):
            module, factor = match.groups()
        elif key.endswith(".alpha") and layout == "diffusers-lora":
            module, factor = key.removesuffix(".alpha"), "alpha"
        else:
            # With bias="all", PEFT also writes the biases inside a module to save, under their live names.
            outranked = ".original_module." in key and plain_name(key) in adapter.replacements
            if not outranked and ".modules_to_save." not in key:
                adapter.replacements[plain_name(key)] = tensor
            continue
        update = modules.setdefault(module, Update(module, ""))
        update.factors[_ALIASES.get(factor, factor)] = tensor
        update.transposed |= factor.startswith("lora_embedding")
    stored = {module: update.factors.pop("alpha") for module, update in modules.items() if "alpha" in update.factors}
    alphas = dict(zip(stored, read_values(list(stored.values())), strict=True))
    for update in modules.values():
        known = (algorithm for start, algorithm in _BY_FACTOR if any(f.startswith(start) for f in update.factors))
        update.algorithm = next(known, kind or "unknown")
        try:
            alpha = float(alphas[update.module].item()) if update.module in alphas else None
            (_scale_lycoris if adapter.underscored else _scale_peft)(update, alpha, settings)
        except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, re.error) as error:
            raise MismatchError(f"The settings of the adapter give no scale for {update.module}: {error}.") from error
    adapter.updates = list(modules.values())
    adapter.kind = kind or next((update.algorithm for update in adapter.updates), "unknown")
    return adapter


def peft_spelling(key: str) -> str:
    """Diffusers has had three names of its own for a LoRA's factors, the first in its attention processors."""
    key = _OLD_ATTENTION.sub(lambda m: f".{m[1]}{'.0' * (m[1] == 'to_out')}.lora.{m[2]}.weight", key)
    key = re.sub(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$", lambda m: f".lora_{'AB'[m[1] == 'up']}.weight", key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def _rank(update: Update) -> int | None:
    names = (name for name in ("down", "hada_w1_b", "lokr_w1_b", "lokr_w2_b") if name in update.factors)
    return next((update.factors[name].shape[0] for name in names), None)


def _scale_peft(update: Update, alpha: float | None, settings: Mapping[str, Any]) -> None:
    def setting(patterns: str, default: Any) -> Any:
        chosen = (settings.get(patterns) or {}).items()
        return next((value for key, value in chosen if re.match(rf"(.*\.)?({key})$", update.module)), default)

    rank = _rank(update) or setting("rank_pattern", settings.get("r"))
    if update.algorithm not in MERGEABLE or not rank:
        return
    if alpha is None:
        alpha = setting("alpha_pattern", settings.get("lora_alpha", settings.get("alpha", rank)))
    update.scale = float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    flat = all(len(tensor.shape) <= 2 for tensor in update.factors.values())
    update.transposed |= flat and bool(settings.get("fan_in_fan_out"))


def _scale_lycoris(update: Update, alpha: float | None, settings: Mapping[str, Any]) -> None:
    rank = _rank(update)
    if alpha is not None and rank:
        update.scale = alpha / rank
    elif alpha is not None and update.algorithm == "lokr" and settings.get("rs_lora"):
        update.scale = alpha ** (1 / 3)  # Without low-rank factors, the stored alpha is rank ** 1.5.
    update.multiplier = float(settings.get("multiplier", 1.0))
    update.epsilon = 2.0**-23
