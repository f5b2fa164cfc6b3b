"""Smoke-tests a Transformers model, alone or under a PEFT adapter."""

import inspect
from typing import Any

import numpy as np
import torch

from restpoint._export.folder import ModelFolder
from restpoint._export.library.load import transformers_class, with_peft_adapter
from restpoint._export.library.probes import Call
from restpoint._export.library.recipe import CannotLoadError
from restpoint._export.processors import processor_files
from restpoint._export.smoke_child.findings import SmokeFindings, SmokeRequest, loading_fault, picture
from restpoint._stores import LocalStore

# Greedy decoding of a sound base model can give only line breaks for one prompt, so there are several.
_PROMPTS = ("The capital of France is", "Once upon a time there was a", "translate English to German: Good morning.")
_QUESTION = "What is in this picture?"
_NEW_TOKENS = 20
_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def try_model(request: SmokeRequest, findings: SmokeFindings) -> None:
    """Load a model with its processor, and run it on an input of the kind that it takes."""
    import transformers

    folder = ModelFolder(LocalStore(request.folder))
    base = ModelFolder(LocalStore(request.base)) if request.base else folder
    adapter = folder.config("adapter_config.json")
    device = request.chosen_device()
    model_class, custom = transformers_class(base.config() or {}, request.trust_remote_code, request.trust_option)
    if adapter and adapter.get("task_type") in _TASKS:
        model_class = getattr(transformers, _TASKS[adapter["task_type"]])
    model, info = model_class.from_pretrained(
        str(base), dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=custom
    )
    if adapter:
        info = _adapt(model, folder, info)
    name = type(model).__name__ + (" with its adapter" if adapter else "")
    fault = loading_fault(info, request.unused.get("", ()))
    findings.judge("loads", fault, f"as {name} on {device}, with no tensor missing or unexpected")
    if fault:
        return
    with findings.attempt("runs"), torch.no_grad():
        model = model.to(device).eval()
        source = next((place for place in (folder, base) if processor_files(place)), None)
        if source is None:
            _run_without_processor(model, findings)
        else:
            _run(model, _processor(source, request), findings)


def _adapt(model: Any, folder: ModelFolder, base_info: dict[str, Any]) -> dict[str, Any]:
    """Put the adapter into the model, and give the loading info of the two together."""
    wrapper, missing, unexpected = with_peft_adapter(model, str(folder))
    config = wrapper.active_peft_config
    if config.is_prompt_learning:
        raise CannotLoadError(f"we cannot run an adapter of the type {config.peft_type.value}")
    saved = tuple(getattr(config, "modules_to_save", None) or ())
    lacking = [key for key in base_info["missing_keys"] if not any(f".{name}." in f".{key}" for name in saved)]
    return {"missing_keys": [*lacking, *missing], "unexpected_keys": unexpected}


def _processor(source: ModelFolder, request: SmokeRequest) -> Any:
    import transformers

    try:
        return transformers.AutoProcessor.from_pretrained(str(source), trust_remote_code=request.trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            request.need_trust()
        raise


def _run_without_processor(model: Any, findings: SmokeFindings) -> None:
    if model.main_input_name == "input_ids":
        with findings.attempt("finite", sure=False):
            ids = torch.arange(4, device=model.device)[None]
            findings.judge("finite", _fault_in(_forward(model, {"input_ids": ids})), "on four token ids")
    raise CannotLoadError("the folder has no tokenizer or processor")


def _run(model: Any, processor: Any, findings: SmokeFindings) -> None:
    tokenizer = getattr(processor, "tokenizer", processor)
    if model.main_input_name == "input_ids" and model.can_generate():
        with findings.attempt("writes text"):
            _write(model, tokenizer, findings)
        if _has_vision_tower(model):
            with findings.attempt("reads an image"):
                _describe(model, processor, findings)
        return
    with findings.attempt("finite", sure=False):
        if model.main_input_name == "input_ids":
            sees = {"images": picture(224)} if _has_vision_tower(model) else {}
            given, inputs = "a sentence", processor(text=_PROMPTS[0], return_tensors="pt", **sees)
        elif model.main_input_name == "pixel_values":
            given, inputs = "a picture", processor(images=picture(224), return_tensors="pt")
        else:
            extractor = getattr(processor, "feature_extractor", processor)
            rate = extractor.sampling_rate
            tone = np.sin(np.arange(rate) * 2 * np.pi * 440 / rate).astype(np.float32)
            given, inputs = "a tone", extractor(tone, sampling_rate=rate, return_tensors="pt")
        outputs = _forward(model, _placed(inputs, model))
        findings.calls[""] = [Call((), dict(inputs))]
        findings.judge("finite", _fault_in(outputs), f"on {given}")
        shapes = [f"{key} {list(value.shape)}" for key, value in outputs.items() if torch.is_tensor(value)]
        findings.add_text(f"{given} gives {', '.join(shapes)}")


def _write(model: Any, tokenizer: Any, findings: SmokeFindings) -> None:
    for prompt in _PROMPTS:
        if chat := getattr(tokenizer, "chat_template", None):
            turn = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        text, fault = _generate(model, tokenizer, {"input_ids": inputs["input_ids"]})
        if fault or text.strip():
            break
    findings.judge("writes text", fault or _blank(text), "finite logits, and output that is not blank")
    findings.add_text(f"{prompt} -> {text}" if chat or model.config.is_encoder_decoder else prompt + text)


def _describe(model: Any, processor: Any, findings: SmokeFindings) -> None:
    if getattr(processor, "image_processor", None) is None:
        raise CannotLoadError("the folder has a vision tower, but no image processor")
    if getattr(processor, "chat_template", None):
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
        prompt = processor.apply_chat_template(turn, add_generation_prompt=True)
    else:
        prompt = f"{getattr(processor, 'image_token', '')} {_QUESTION}".strip()
    inputs = processor(text=prompt, images=picture(224), return_tensors="pt")
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        inputs.pop("token_type_ids", None)  # A plain tokenizer of Transformers 4 adds them, and `generate` objects.
    text, fault = _generate(model, processor.tokenizer, inputs)
    findings.calls[""] = [Call((), dict(inputs))]
    findings.judge("reads an image", fault or _blank(text), "finite logits, and output that is not blank")
    findings.add_text(f"[a red disc] {_QUESTION} -> {text}")


def _generate(model: Any, tokenizer: Any, inputs: Any) -> tuple[str, str | None]:
    inputs = _placed(inputs, model)
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    length = inputs["input_ids"].shape[1]
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length + _NEW_TOKENS
    result = model.generate(
        **inputs,
        max_new_tokens=max(1, min(_NEW_TOKENS, room - length)),
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new = result.sequences[0, -len(result.logits) :]
    before = "" if model.config.is_encoder_decoder else tokenizer.decode(inputs["input_ids"][0, -1:], True)
    whole = tokenizer.decode(result.sequences[0, -len(new) - 1 :], skip_special_tokens=True)
    # Decoding from one token earlier keeps the space, if any, that joins the output to the prompt.
    text = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new, skip_special_tokens=True)
    return text, _fault_in({"logits": torch.stack(result.logits)})


def _forward(model: Any, inputs: dict[str, Any]) -> Any:
    if model.config.is_encoder_decoder and model.can_generate():
        start = model.generation_config.decoder_start_token_id or 0
        inputs = inputs | {"decoder_input_ids": torch.tensor([[start]], device=model.device)}
    return model(**inputs, return_dict=True)


def _placed(inputs: Any, model: Any) -> dict[str, Any]:
    def place(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)

    return {name: place(value) for name, value in inputs.items()}


def _fault_in(outputs: Any) -> str | None:
    for name, value in outputs.items():
        # Some models rule a token out with a logit of minus infinity.
        if torch.is_tensor(value) and value.numel() and not torch.isfinite(value.float().amax(dim=-1)).all():
            return f"{name} hold NaN or Inf"
    return None


def _blank(text: str) -> str | None:
    return None if text.strip() else "the output is blank"


def _has_vision_tower(model: Any) -> bool:
    if getattr(model.config, "vision_config", None) is None:
        return False
    return any("vision" in name or "visual" in name for name, _ in model.named_parameters())
