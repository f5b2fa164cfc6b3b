"""Parses a stored entry into its adapters: the factors of each module, and the tensors that are replaced whole."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from restpoint._adapters.details import Settings, details_of
from restpoint._adapters.names import by_component, component_settings, group_by_file, name_in_base, peft_spelling
from restpoint._adapters.updates import MERGEABLE, Update, read_values
from restpoint._errors import MismatchError
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor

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
    """One stored adapter, or the trained part of a model."""

    name: str
    kind: str
    """The algorithm in lower case (lora, lokr, ia3, prompt_tuning), or trainable or head."""
    config: Settings | None
    component: str = ""
    """In a Diffusers file, the part of the pipeline: unet, transformer, text_encoder."""
    updates: list[Update] = field(default_factory=list)
    replacements: dict[str, StoredTensor] = field(default_factory=dict)
    """Whole tensors, by their names in the base. To merge, put these in first, and then apply the updates."""
    underscored: bool = False
    """Whether the updates name their modules with underscores in place of dots."""

    @property
    def shifts_base(self) -> str | None:
        """Name the way of initialising, if it moved a part of the base into the adapter, as PiSSA does."""
        start = (self.config or {}).get("init_lora_weights")
        return start if isinstance(start, str) and start.lower().startswith(_SHIFTED_STARTS) else None

    @property
    def variant(self) -> str | None:
        """Name the setting, if any, under which the factors do not mean what they do in the plain algorithm."""
        return next((name for name in _VARIANTS if (self.config or {}).get(name)), None)

    @property
    def unmergeable(self) -> str | None:
        """Name what the adapter uses, if `Update.merged` would not give what the adapted model computes."""
        if self.shifts_base:
            return f"init_lora_weights={self.shifts_base!r}"
        others = sorted({update.algorithm for update in self.updates} - MERGEABLE)
        grouped = [
            f"PEFT's LoRA on a grouped convolution ({update.module}), which mixes inputs that the layer keeps apart"
            for update in self.updates
            if update.groups > 1
        ]
        return self.variant or next(iter(others + grouped), None)


def read_adapters(entry: StoredEntry) -> list[Adapter]:
    """Parse an entry whose layout needs a base. The main adapter comes first. Reads no values but the alphas."""
    if traits_of(entry.layout).trained_subset:
        return [Adapter(entry.name, entry.layout, None, replacements=dict(entry.tensors))]
    details, groups = details_of(entry), group_by_file(entry.tensors)
    adapters = []
    for folder in dict.fromkeys(("", *groups.adapters)):
        name, settings = folder or details.adapter or "default", details.settings_of(folder)
        tensors = {key: entry.tensors[stored] for key, stored in groups.adapters.get(folder, {}).items()}
        if entry.layout == Layout.DIFFUSERS_LORA:
            for component, part in by_component(tensors).items():
                adapters.append(_parse(name, component_settings(settings, component), part, entry.layout))
                adapters[-1].component = component
        else:
            adapters.append(_parse(name, settings, tensors, entry.layout))
        adapters[-1].replacements |= {key: entry.tensors[stored] for key, stored in groups.trained.items()}
    if details.transposed is not None:
        for update in (update for adapter in adapters for update in adapter.updates):
            update.transposed = update.module in details.transposed
    return adapters


def _parse(name: str, config: Settings | None, tensors: Mapping[str, StoredTensor], layout: str) -> Adapter:
    """Group one file's tensors by the module that they adapt, and work out each module's scale."""
    settings = config or {}
    kind = str(settings.get("peft_type") or settings.get("algo") or "").lower()
    adapter = Adapter(name, kind, config)
    if layout != Layout.LYCORIS and kind and kind not in _PARSED_TYPES:
        adapter.updates = [Update(name, kind, dict(tensors))] if tensors else []
        return adapter
    adapter.underscored = layout == Layout.LYCORIS or any(key.endswith(".lora_down.weight") for key in tensors)
    modules: dict[str, Update] = {}
    for key, tensor in tensors.items():
        if adapter.underscored:
            module, _, factor = key.partition(".")
            module = re.sub(r"^(lycoris|lora_unet|lora_transformer)_", "", module)
        elif match := _FACTOR.fullmatch(peft_spelling(name_in_base(key) if layout == Layout.PEFT else key)):
            module, factor = match.groups()
        elif key.endswith(".alpha") and layout == Layout.DIFFUSERS_LORA:
            module, factor = key.removesuffix(".alpha"), "alpha"
        else:
            # With bias="all", PEFT also writes the biases inside a module to save, under their live names.
            outranked = ".original_module." in key and name_in_base(key) in adapter.replacements
            if not outranked and ".modules_to_save." not in key:
                adapter.replacements[name_in_base(key)] = tensor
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
