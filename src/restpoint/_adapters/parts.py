"""Parses a stored entry into its adapters: the factors of each module, and the tensors that are replaced whole."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from restpoint._adapters.details import Settings, details_of
from restpoint._adapters.names import by_component, component_settings, group_by_file, name_in_base, peft_spelling
from restpoint._adapters.updates import MERGEABLE, Update, read_values
from restpoint._adapters.versions import times_applied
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
_PARSED_TYPES = frozenset({"lora", "loha", "lokr", "adalora", "ia3", "oft", "boft", "vera", "trainable_tokens"})
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# Of the settings that switch a feature on, these leave the factors' meaning alone, or `Update` accounts for them.
_PLAIN_SWITCHES = re.compile(r"use_(dora|rslora|effective_conv2d)|(runtime|eva|corda|astra|loftq|lora_ga)_config")
_KOHYA = re.compile(r"(?:lycoris|lora_unet|lora_transformer|lora_te(\d?))_")
_NESTING = re.compile(r"(\.base_layer)*$")
TOKEN_ROWS = ".trainable_tokens_delta"
"""Ends the name of a replacement that holds only some rows of a module's weight: PEFT's trainable tokens."""
STARTS_FROM_DATA = ("corda", "lora_ga", "astra")
_SHIFTED_STARTS = ("pissa", "olora", "loftq", *STARTS_FROM_DATA)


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
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """What it was parsed from, by the names in its file, less the component."""

    @property
    def shifts_base(self) -> str | None:
        """Name the way of initialising, if it moved a part of the base into the adapter, as PiSSA does."""
        start = (self.config or {}).get("init_lora_weights")
        return start if isinstance(start, str) and start.lower().startswith(_SHIFTED_STARTS) else None

    @property
    def variant(self) -> str | None:
        """Name the setting, if any, under which the factors do not mean what they do in the plain algorithm."""
        used = [name for name, value in (self.config or {}).items() if value]
        # A newer PEFT has more variants, and so far it has named each one's setting in one of these two ways.
        switches = [name for name in used if name.startswith("use_") or name.endswith("_config")]
        newer = [name for name in switches if "peft_type" in used and not _PLAIN_SWITCHES.fullmatch(name)]
        return next((name for name in used if name in _VARIANTS or name in newer), None)

    @property
    def unmergeable(self) -> str | None:
        """Name what the adapter uses, if `Update.merged` would not give what the adapted model computes."""
        if self.shifts_base:
            return f"init_lora_weights={self.shifts_base!r}"
        others = sorted({update.algorithm for update in self.updates} - MERGEABLE)
        grouped = [f"PEFT's LoRA on a grouped convolution ({u.module})" for u in self.updates if u.groups > 1]
        return self.variant or next(iter(others + grouped), None)

    @property
    def never_merges(self) -> str | None:
        """Give the reason why no merge can be right, if the settings and shapes show one."""
        settings = self.config or {}
        if "num_virtual_tokens" in settings:
            return "it adds to the model's input, and changes no weight"
        if settings.get("layer_replication"):
            return "it adds layers to the model"
        if (self.shifts_base or "").lower().startswith(STARTS_FROM_DATA):
            return (
                "it was made by changing the base with the help of data, which cannot be repeated here. PEFT turns it "
                "into a plain LoRA if save_pretrained is given path_initial_model_for_weight_conversion"
            )
        if any(update.groups > 1 for update in self.updates):
            return "it mixes inputs that the layer keeps apart"
        return None

    @property
    def is_peft(self) -> bool:
        """Whether its tensors and settings are PEFT's, so that PEFT can load it."""
        return bool((self.config or {}).get("peft_type")) and not self.underscored

    def targeted_parameters(self, update: Update) -> list[str]:
        """List the names, within an update's module, that PEFT's `target_parameters` can mean."""
        return _targeted(update.module, self.config or {})

    def on_parameter(self, update: Update, name: str, experts: int) -> Update:
        """Return an update as it applies to one of its `targeted_parameters`, which stacks this many matrices."""
        bound = replace(update, experts=experts)
        _scale_peft(bound, None, self.config or {}, f"{module_path(update.module)}.{name}")
        return bound

    def token_indices(self, module: str) -> list[int]:
        """List the rows of a module's weight that its trainable tokens replace."""
        settings = self.config or {}
        chosen = settings.get("trainable_token_indices") or settings.get("token_indices") or []
        if isinstance(chosen, dict):
            fitting = [name for name in chosen if module.endswith(name)]
            return list(chosen[max(fitting, key=len)]) if fitting else []
        return list(chosen)


def module_path(module: str) -> str:
    """Return the path of an update's module. PEFT nests the adapters of one module's parameters in `base_layer`."""
    return _NESTING.sub("", module)


def read_adapters(entry: StoredEntry) -> list[Adapter]:
    """Parse an entry whose layout needs a base. The main adapter comes first. Reads no values but the alphas."""
    if traits_of(entry.layout).trained_subset:
        return [Adapter(entry.name, entry.layout, None, replacements=dict(entry.tensors))]
    details, groups = details_of(entry), group_by_file(entry.tensors)
    adapters = []
    for folder in dict.fromkeys(("", *groups.adapters)):
        name, settings = folder or details.adapter or "default", details.settings_of(folder)
        tensors = {key: entry.tensors[stored] for key, stored in groups.adapters.get(folder, {}).items()}
        trained = {key: entry.tensors[stored] for key, stored in groups.trained.items()}
        parts = _components(tensors, entry.layout)
        for component, part in parts.items():
            own = settings if entry.layout != Layout.DIFFUSERS_LORA else component_settings(settings, component)
            adapters.append(_parse(name, own, part, entry.layout))
            adapters[-1].component = component
            adapters[-1].replacements |= trained if len(parts) == 1 else by_component(trained).get(component, {})
    if details.transposed is not None:
        for update in (update for adapter in adapters for update in adapter.updates):
            update.transposed = update.module in details.transposed
    return adapters


def _components(tensors: Mapping[str, StoredTensor], layout: str) -> dict[str, dict[str, StoredTensor]]:
    """Split one file's tensors by the part of a pipeline that they adapt, with the text encoders last.

    kohya's files call any denoiser a UNet, so theirs has no name here.
    """
    parts: dict[str, dict[str, StoredTensor]] = {}
    if layout == Layout.PEFT or not tensors:
        return {"": dict(tensors)}
    if all(_KOHYA.match(key) for key in tensors):
        for key, tensor in tensors.items():
            number = match[1] if (match := _KOHYA.match(key)) else None
            component = "" if number is None else "text_encoder" if number in ("", "1") else f"text_encoder_{number}"
            parts.setdefault(component, {})[key] = tensor
    else:
        parts = by_component(tensors) if layout == Layout.DIFFUSERS_LORA else {"": dict(tensors)}
    return dict(sorted(parts.items(), key=lambda item: (not is_denoiser(item[0]), item[0])))


def is_denoiser(component: str) -> bool:
    """Tell whether an adapter's component is a pipeline's main model. One without a name is taken to be."""
    return not component or component.startswith(("unet", "transformer"))


def _parse(name: str, config: Settings | None, tensors: Mapping[str, StoredTensor], layout: str) -> Adapter:
    """Group one file's tensors by the module that they adapt, and work out each module's scale."""
    settings = config or {}
    kind = str(settings.get("peft_type") or settings.get("algo") or "").lower()
    adapter = Adapter(name, kind, config, tensors=dict(tensors))
    if layout != Layout.LYCORIS and kind and kind not in _PARSED_TYPES:
        adapter.updates = [Update(name, kind, dict(tensors))] if tensors else []
        return adapter
    adapter.underscored = layout == Layout.LYCORIS or any(
        key.partition(".")[2] == "lora_down.weight" for key in tensors
    )
    modules: dict[str, Update] = {}
    wrappers: dict[str, str] = {}
    repeats: dict[str, int] = {}
    for key, tensor in tensors.items():
        if adapter.underscored:
            module, _, factor = key.partition(".")
            module = module[prefix.end() :] if (prefix := _KOHYA.match(module)) else module
        elif match := _FACTOR.fullmatch(peft_spelling(key)):
            module, factor = match.groups()
            if layout == Layout.PEFT:
                # A layer inside another, such as MultiheadAttention's out_proj, has the outer one's rank and alpha.
                outermost = name_in_base(module.partition(".base_layer")[0])
                times = times_applied(module, settings)
                module = name_in_base(module) + module.removeprefix(module_path(module))
                wrappers[module], repeats[module] = outermost, times
        elif key.endswith(".alpha") and layout == Layout.DIFFUSERS_LORA:
            module, factor = key.removesuffix(".alpha"), "alpha"
        else:
            # With bias="all", PEFT also writes the biases inside a module to save, under their live names.
            outranked = ".original_module." in key and name_in_base(key) in adapter.replacements
            if not outranked and ".modules_to_save." not in key:
                adapter.replacements[name_in_base(key).replace(".token_adapter.", ".")] = tensor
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
            if adapter.underscored:
                _scale_lycoris(update, alpha, settings)
            else:
                key = _count_experts(update, settings) or wrappers.get(update.module, update.module)
                _scale_peft(update, alpha, settings, key)
                update.scale *= repeats.get(update.module, 1)
        except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, re.error) as error:
            raise MismatchError(f"The settings of the adapter give no scale for {update.module}: {error}.") from error
    adapter.updates = list(modules.values())
    adapter.kind = kind or next((update.algorithm for update in adapter.updates), "unknown")
    return adapter


def _rank(update: Update) -> int | None:
    names = (name for name in ("down", "hada_w1_b", "lokr_w1_b", "lokr_w2_b") if name in update.factors)
    return next((update.factors[name].shape[0] for name in names), None)


def _by_pattern(settings: Mapping[str, Any], patterns: str, path: str, default: Any) -> Any:
    chosen = (settings.get(patterns) or {}).items()
    return next((value for key, value in chosen if re.match(rf"(.*\.)?({key})$", path)), default)


def _targeted(module: str, settings: Mapping[str, Any]) -> list[str]:
    names = {target: target.rpartition(".")[2] for target in settings.get("target_parameters") or ()}
    path = module_path(module)
    return list(dict.fromkeys(name for target, name in names.items() if f".{path}.{name}".endswith(f".{target}")))


def _count_experts(update: Update, settings: Mapping[str, Any]) -> str | None:
    """Work out from the rank how many experts an update holds, and return the path of the parameter that it assumed.

    Only the base shows which parameter of the module it adapts, so a merge counts again, with `on_parameter`.
    """
    # A target without a module, such as "down_proj", would match every ordinary layer as well.
    for name in _targeted(update.module, settings) if module_path(update.module).endswith("experts") else ():
        path = f"{module_path(update.module)}.{name}"
        rank, stacked = _by_pattern(settings, "rank_pattern", path, settings.get("r")), _rank(update)
        if rank and stacked and not stacked % rank:
            update.experts = stacked // rank
            return path
    return None


def _scale_peft(update: Update, alpha: float | None, settings: Mapping[str, Any], path: str) -> None:
    rank = (_rank(update) or 0) // update.experts or _by_pattern(settings, "rank_pattern", path, settings.get("r"))
    if update.algorithm not in MERGEABLE or not rank:
        return
    if alpha is None:
        alpha = _by_pattern(settings, "alpha_pattern", path, settings.get("lora_alpha", settings.get("alpha", rank)))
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
