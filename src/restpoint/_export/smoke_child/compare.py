"""Compares the outputs of an export with those of its source.

Both run in float32, so they differ only in how their weights were rounded. What that rounding does to the outputs is
measured on the source, and the export may differ by a few times as much.
"""

import gc
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from restpoint._export.library.average import load_average
from restpoint._export.library.load import LoadedModel, load, with_sentence_encoder
from restpoint._export.library.probes import Call, Outputs, distance, made_up_call, magnitude, outputs_of
from restpoint._export.library.recipe import GENERATION_CONFIG, CannotLoadError, Recipe
from restpoint._export.smoke_child.findings import SAME_OUTPUTS, ModelPair, SmokeFindings, SmokeRequest
from restpoint._hf.sentence_encoders import MODULES
from restpoint._hf.skeleton import is_installed
from restpoint._log import size_text
from restpoint._save.staging import available_memory

_NUDGE = 2.0**-21
"""A relative change of the weights that stands in for float32's arithmetic, whose order a merge changes."""
_NUDGE_MARGIN, _CAST_MARGIN, _FLOOR = 8, 3, 1e-5
# A short input shows nothing of these, and yet they change what the model says.
_SETTINGS = ("rope_parameters", "rope_scaling", "max_position_embeddings", "sliding_window", "eos_token_id", "id2label")
_NOT_FOR_GENERATION = ("transformers_version", "use_cache", "_from_model_config")


class _Reference(NamedTuple):
    kind: type
    calls: list[Call]
    outputs: Outputs
    allowed: dict[str, float]
    settings: dict[str, Any]
    is_encoder: bool


def compare_all(request: SmokeRequest, findings: SmokeFindings) -> None:
    """Add one check for all of a request's comparisons. It is as bad as the worst of them."""
    torch.backends.cudnn.allow_tf32 = False
    results = []
    for comparison in request.comparisons:
        own = SmokeFindings(findings.samples)
        _compare(comparison, request, findings.calls.get(comparison.component, []), own)
        _, outcome, detail = own.checks[0]
        results.append((outcome, f"{comparison.component}: {detail}" if comparison.component else detail))
    worst = min((outcome for outcome, _ in results), key=["failed", "not checked", "passed"].index)
    findings.add(SAME_OUTPUTS, worst, "; ".join(detail for _, detail in results))


def _compare(comparison: ModelPair, request: SmokeRequest, recorded: Sequence[Call], found: SmokeFindings) -> None:
    reference = None
    with found.attempt(SAME_OUTPUTS, sure=False, context="the source was not run"):
        reference = _reference(comparison, request, recorded)
    if reference is None or comparison.export is None:
        return
    gc.collect()
    with found.attempt(SAME_OUTPUTS, context="the source runs, but not the export"):
        try:
            export = _loaded(comparison.export, request, reference.kind, is_encoder=reference.is_encoder)
        except CannotLoadError as error:
            raise ValueError(error) from error
        outputs, settings = outputs_of(export, reference.calls), _settings(export, comparison.export)
        gaps = {name: distance(outputs.get(name, torch.empty(0)), old) for name, old in reference.outputs.items()}
        over = [name for name, gap in gaps.items() if gap > reference.allowed[name]]
        name = max(over or gaps, key=gaps.__getitem__)
        detail = (
            f"the largest difference from the source is {gaps[name]:.2g}, in {name}, "
            f"and rounding to {comparison.dtype} explains up to {reference.allowed[name]:.2g}"
        )
        changed = [
            f"{key} is {settings.get(key)!r:.200}, and not {value!r:.200}"
            for key, value in reference.settings.items()
            if settings.get(key) != value
        ]
        found.add(SAME_OUTPUTS, "failed" if over or changed else "passed", "; ".join([detail, *changed]))


def _reference(comparison: ModelPair, request: SmokeRequest, recorded: Sequence[Call]) -> _Reference:
    """Run the source, and then measure how far rounding moves its outputs."""
    if comparison.source is None or comparison.export is None:
        raise CannotLoadError(comparison.obstacle)
    gc.collect()
    if (needed := (13 if comparison.source.average else 5) * comparison.parameters) > available_memory():
        raise CannotLoadError(f"loading it in float32 takes about {size_text(needed)} of memory, which is not free")
    has_modules = Path(comparison.source.folder, MODULES).is_file()
    is_encoder = has_modules and is_installed("sentence_transformers")
    source = _loaded(comparison.source, request, None, is_encoder=is_encoder)
    calls = _calls_for(source, recorded)
    outputs, settings = outputs_of(source, calls), _settings(source, comparison.source)
    if any(output.isnan().any() for output in outputs.values()):
        raise CannotLoadError("its own outputs hold NaN")
    weights = list({id(t): t for part in (source.encoder, source.model) if part for t in part.parameters()}.values())
    _nudge(weights)
    nudged = outputs_of(source, calls)
    allowed = {n: _NUDGE_MARGIN * distance(nudged[n], old) + _FLOOR * magnitude(old) for n, old in outputs.items()}
    if comparison.dtype != "float32":
        if comparison.export.folder == comparison.source.folder:  # An adapter alone, on the same base.
            weights = source.trained_weights
        else:
            if source.merge is not None:
                source.merge()
                nudged = outputs_of(source, calls)
            weights = list((source.encoder or source.model).state_dict().values()) + list(
                source.model.state_dict().values()
            )
        for weight in weights:
            if torch.is_tensor(weight) and weight.is_floating_point():
                weight.data.copy_(weight.data.to(getattr(torch, comparison.dtype)))
        for name, rounded in outputs_of(source, calls).items():
            allowed[name] += _CAST_MARGIN * distance(rounded, nudged[name])
    if not all(map(torch.isfinite, map(torch.tensor, allowed.values()))):
        raise CannotLoadError(f"its outputs are not finite once it is rounded to {comparison.dtype}")
    return _Reference(type(source.model), calls, outputs, allowed, settings, is_encoder)


def _loaded(recipe: Recipe, request: SmokeRequest, kind: type | None, *, is_encoder: bool) -> LoadedModel:
    if recipe.average:
        return load_average(recipe, lambda one: _loaded(one, request, kind, is_encoder=is_encoder))
    loaded = load(recipe, torch.float32, kind=kind, trust_remote_code=request.trust_remote_code)
    if is_encoder:
        with_sentence_encoder(loaded, recipe.folder, trust_remote_code=request.trust_remote_code)
    for part in (loaded.model, loaded.encoder, loaded.holder):
        if part is not None:
            part.to(request.chosen_device())
    return loaded


def _calls_for(source: LoadedModel, recorded: Sequence[Call]) -> list[Call]:
    """Return the inputs of the smoke test, and a made-up one if the model takes it."""
    try:
        outputs_of(source, [call := made_up_call(source)])
    except (CannotLoadError, ValueError, TypeError, RuntimeError, AttributeError, IndexError):
        if not recorded:
            raise
        return list(recorded)
    return [call, *recorded]


def _nudge(weights: Iterable[torch.Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.is_floating_point() and weight.ndim:
            factors = 1 + _NUDGE * (2 * torch.rand(weight.shape[-2:], generator=generator) - 1)
            weight.data.mul_(factors.to(weight.device))


def _settings(loaded: LoadedModel, recipe: Recipe) -> dict[str, Any]:
    """Collect the settings that must agree. Those of generation count only if the folder states them."""
    config = loaded.model.config
    if not hasattr(config, "get_text_config"):
        return {}
    parts = (config, config.get_text_config())
    found = {key: value for part in parts for key in _SETTINGS if (value := part.to_dict().get(key)) is not None}
    if (file := Path(recipe.folder, GENERATION_CONFIG)).is_file() and loaded.model.can_generate():
        stated = json.loads(file.read_bytes()).items()
        found |= {f"{key} for generation": value for key, value in stated if key not in _NOT_FOR_GENERATION}
    if loaded.encoder is not None:
        names = ("max_seq_length", "prompts", "default_prompt_name", "similarity_fn_name")
        found |= {name: getattr(loaded.encoder, name, None) for name in names}
    return found
