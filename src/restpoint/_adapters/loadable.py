"""Finds what would keep PEFT from loading an adapter, or make it load another one than the file holds."""

import importlib.util
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from restpoint._adapters.detect import PEFT_CONFIG
from restpoint._adapters.names import name_in_base
from restpoint._adapters.parts import STARTS_FROM_DATA
from restpoint._format.names import WRAPPER_ATTRIBUTES
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log

# Importing PEFT takes longer than most checks, so it is asked only about the types that these do not list.
COMMON_METHODS = ("ADALORA", "IA3", "LOHA", "LOKR", "LORA", "OFT", "P_TUNING", "PREFIX_TUNING", "PROMPT_TUNING", "VERA")
TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION", "QUESTION_ANS", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS")

# For each method: the factors whose first axis counts the ranks, and the setting that gives their number.
_RANKS = {
    "LORA": (r"lora_A\.weight|lora_embedding_A", "r"),
    "ADALORA": (r"lora_A", "init_r"),
    "LOHA": (r"hada_w1_b", "r"),
    "LOKR": (r"lokr_w[12]_b", "r"),
    "VERA": (r"vera_lambda_d", "r"),
}


def why_peft_cannot_load(settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> str | None:
    """Describe a fault that shows in an adapter's settings and file alone, without its base. None if there is none."""
    method = settings.get("peft_type")
    if not isinstance(method, str) or not method:
        return f"its {PEFT_CONFIG} has no peft_type"
    try:
        return _refusal_of_settings(settings) or next(_faults_of_tensors(method, settings, tensors), None)
    except (TypeError, AttributeError, re.error) as error:
        return f"its {PEFT_CONFIG} has a setting of the wrong form ({error})"


def warn_of_unrepeatable_start(settings: Mapping[str, Any]) -> None:
    """Warn if an adapter changed its base in a way that PEFT does not repeat when it loads the adapter."""
    start = str(settings.get("init_lora_weights"))
    if start.lower().startswith(("pissa_niter", *STARTS_FROM_DATA)):
        log.warning(
            f"init_lora_weights={start!r} changed the base with random numbers or data, so this adapter is right only "
            "on a base that is changed in the same way, which PeftModel.from_pretrained does not ensure. PEFT makes a "
            "plain LoRA of it if save_pretrained is given path_initial_model_for_weight_conversion."
        )


def without_stale_ranks(settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Drop an AdaLoRA's `rank_pattern` if no factor is cut down to it, as in release 0.1.0. PEFT then loads it."""
    ranks = {tensor.shape[:1] for name, tensor in tensors.items() if name.endswith(".lora_E") and "/" not in name}
    is_whole = settings.get("peft_type") == "ADALORA" and ranks == {(settings.get("init_r"),)}
    return {**settings, "rank_pattern": None} if is_whole else dict(settings)


def _refusal_of_settings(settings: Mapping[str, Any]) -> str | None:
    if settings["peft_type"] in COMMON_METHODS and settings.get("task_type") in TASKS:
        return None
    if importlib.util.find_spec("peft") is None:
        return None
    import peft

    if settings["peft_type"] not in [known.value for known in peft.PeftType]:
        return f"PEFT {peft.__version__} has no peft_type {settings['peft_type']!r}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peft.PeftConfig.from_peft_type(**settings)
    except (ValueError, TypeError) as error:
        return f"PEFT {peft.__version__} refuses its {PEFT_CONFIG} ({error})"
    return None


def _faults_of_tensors(method: str, settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
    if wrapped := [name for name in tensors if name.startswith("module.") or WRAPPER_ATTRIBUTES & {*name.split(".")}]:
        yield f"a wrapper of the model left its name in {listed(wrapped, 2)}, so no layer would take them"
    if count := settings.get("num_virtual_tokens"):
        prompt = tensors.get("prompt_embeddings")
        if prompt is None or not prompt.shape or prompt.shape[0] % count:
            yield f"it has no prompt_embeddings for the {count} virtual tokens of its {PEFT_CONFIG}"
    if method not in _RANKS:
        return
    pattern = re.compile(rf"(.+)\.({_RANKS[method][0]})")
    ranks = {
        name_in_base(m[1]): t.shape[0] for name, t in tensors.items() if t.shape and (m := pattern.fullmatch(name))
    }
    if method == "LORA" and ranks:
        has_magnitudes = any("lora_magnitude_vector" in name for name in tensors)
        if has_magnitudes != bool(settings.get("use_dora")):
            yield f"it {'has' if has_magnitudes else 'lacks'} DoRA's magnitudes, but use_dora is {not has_magnitudes}"
    # Targeted parameters stack the ranks of their experts, and ties add targets of their own.
    if not settings.get("target_parameters") and not settings.get("ensure_weight_tying"):
        yield from _other_ranks(method, settings, ranks)
        if untargeted := _untargeted(settings.get("target_modules"), ranks):
            yield f"its target_modules leave out {listed(untargeted, 2)}, whose tensors would be dropped"


def _other_ranks(method: str, settings: Mapping[str, Any], ranks: Mapping[str, int]) -> Iterator[str]:
    default, patterns = settings.get(_RANKS[method][1]), settings.get("rank_pattern") or {}
    if method == "ADALORA":
        patterns = {re.escape(key.rpartition(".lora_E")[0]): sum(kept) for key, kept in patterns.items()}
    for module, rank in ranks.items() if default is not None else ():
        # An attention's out_proj has the rank of the attention.
        paths = (module, module.removesuffix(".out_proj"))
        wanted = [
            next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", path)), default)
            for path in paths
        ]
        if rank not in wanted:
            yield f"{module} has rank {rank}, but its {PEFT_CONFIG} gives it {wanted[0]!r}"


def _untargeted(targets: object, modules: Collection[str]) -> list[str]:
    """List the modules that a list of targets does not name. A pattern may be for names that loading changes."""
    if not isinstance(targets, list):
        return []
    endings = tuple(f".{target.rpartition('.')[2]}" for target in targets)
    return [m for m in modules if not any(f".{path}".endswith(endings) for path in (m, m.removesuffix(".out_proj")))]
