"""A case for each architecture in Transformers' auto classes: whole, and with a LoRA."""

import inspect
from functools import cache, partial

import torch
import transformers
from transformers.models.auto import modeling_auto

from zoo.inputs import MEDIA, candidate_inputs
from zoo.overrides import EXTRA_INPUTS, OVERRIDES
from zoo.pretrained import Miniature, WholeModel, build_if_small, lora_on_all_linear_layers
from zoo.results import Check
from zoo.shrink import SCALES, shrink
from zoo.subject import ADAPTER_CHECKS, WHOLE_CHECKS, Case, first_that_works, float_tensors

# A class that several auto classes list belongs to the first family here.
AUTO_CLASSES = {
    "vision-language": ["IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "causal": ["CAUSAL_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "vision": [
        "IMAGE_CLASSIFICATION",
        "SEMANTIC_SEGMENTATION",
        "OBJECT_DETECTION",
        "DEPTH_ESTIMATION",
        "VIDEO_CLASSIFICATION",
    ],
}


def cases():
    seen = set()
    for family, tasks in AUTO_CLASSES.items():
        for task in tasks:
            for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
                name = names if isinstance(names, str) else names[0]
                if name not in seen:
                    seen.add(name)
                    whole, lora = partial(whole_model, model_type, name), partial(with_lora, model_type, name)
                    yield Case(family, name, "whole", (*WHOLE_CHECKS, Check.HUB_NAMES), whole)
                    yield Case(family, name, "lora", ADAPTER_CHECKS, lora)


def whole_model(model_type, class_name):
    return WholeModel(miniature(model_type, class_name))


def with_lora(model_type, class_name):
    return lora_on_all_linear_layers(miniature(model_type, class_name))


@cache
def miniature(model_type, class_name):
    model_class = getattr(transformers, class_name)
    default = (model_class.config_class or transformers.CONFIG_MAPPING[model_type])()
    overrides = OVERRIDES.get(class_name, OVERRIDES.get(model_type, {}))

    def at_scale(scale):
        config = shrink(default, scale, overrides)
        model = build_if_small(lambda: model_class(config))
        candidates = candidate_inputs(model, EXTRA_INPUTS.get(model_type, {}))
        inputs = first_that_works(partial(accepted, model, make_inputs) for make_inputs in candidates)
        is_text_alone = MEDIA & inspect.signature(model.forward).parameters.keys() and not MEDIA & inputs.keys()
        return Miniature.save(model, inputs, ("A multimodal model is given text alone",) if is_text_alone else ())

    return first_that_works(partial(at_scale, scale) for scale in SCALES)


@torch.no_grad()
def accepted(model, make_inputs):
    inputs = make_inputs()
    if hasattr(model.config.get_text_config(), "use_cache"):
        inputs["use_cache"] = False
    outputs = float_tensors(model.train()(**inputs))
    if not outputs or any(output.isnan().any() for output in outputs):
        raise FloatingPointError("The model gives no finite output.")
    return inputs
