"""Smoke-tests a Diffusers pipeline or model."""

import inspect
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from restpoint._export.folder import ModelFolder
from restpoint._export.library.load import diffusers_class
from restpoint._export.library.probes import Call
from restpoint._export.library.recipe import CannotLoadError
from restpoint._export.package import main_dtype
from restpoint._export.smoke_child.findings import SmokeFindings, SmokeRequest, loading_fault, picture
from restpoint._foreign.formats.pipeline import components
from restpoint._format.dtypes import Array
from restpoint._stores import LocalStore

_PROMPT = "a red apple on a wooden table"
_LARGEST = 256
_STEPS = 4


def image_fault(image: Array) -> str | None:
    """Say what is wrong with an image of (height, width, channels), on a scale of 0 to 1 or of 0 to 255."""
    pixels = np.asarray(image, np.float64).reshape(-1, image.shape[-1])
    if not np.isfinite(pixels).all():
        return "the image holds NaN or Inf"
    if (np.ptp(pixels, axis=0) < 0.5 / 255).all():
        return f"the image is one colour: {', '.join(f'{value:.3g}' for value in pixels[0])}"
    return None


def try_component(request: SmokeRequest, findings: SmokeFindings) -> None:
    """Load a lone Diffusers model."""
    name = json.loads(Path(request.folder, "config.json").read_bytes())["_class_name"]
    _, info = diffusers_class(name).from_pretrained(request.folder, output_loading_info=True)
    findings.judge("loads", loading_fault(info), f"as {name}, with no tensor missing or unexpected")
    reason = f"a {name} runs only inside a pipeline: export it with one as {request.base_option}"
    findings.add("runs", "not checked", reason)


def try_pipeline(request: SmokeRequest, findings: SmokeFindings, lora: Path | None = None) -> None:
    """Load a pipeline and each of its models, and generate one image. For a `lora`, the pipeline is the base."""
    import diffusers
    import torch

    folder = ModelFolder(LocalStore(request.base if lora and request.base else request.folder))
    index = folder.config("model_index.json") or {}
    if not isinstance(index.get("_class_name"), str):
        request.need_trust()
    elif not hasattr(diffusers_class(index["_class_name"]), "load_lora_weights") and lora:
        raise CannotLoadError(f"a {index['_class_name']} has no load_lora_weights")
    device = request.chosen_device()
    parts = {name: folder.child(name) for name in components(folder)}
    models = {name: part for name, part in parts.items() if part.has_weights}
    specs = {f"{name}.{key}": (t.dtype, t.shape) for name, part in models.items() for key, t in part.tensors.items()}
    # Diffusers would load float32, and so hide activations that overflow the type that was shipped.
    dtype = getattr(torch, found.name) if (found := main_dtype(specs)) else torch.float32
    warnings.filterwarnings("ignore", ".*torch_dtype")  # The one name for it that every release takes.
    loaded, faults, unchecked = {}, [], []
    for name, part in models.items():
        if (model_class := _class_of(index[name][0], index[name][1], part, request)) is None:
            unchecked.append(name)
            continue
        loaded[name], info = model_class.from_pretrained(str(part), torch_dtype=dtype, output_loading_info=True)
        if not lora and (fault := loading_fault(info, request.unused.get(name, ()))):
            faults.append(f"{name} has {fault}")
    if faults:
        findings.add("loads", "failed", "; ".join(faults))
        return
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        str(folder), torch_dtype=dtype, trust_remote_code=request.trust_remote_code, **loaded
    ).to(device)
    if lora:
        pipeline.load_lora_weights(str(lora.parent), weight_name=lora.name)
        if not (adapted := pipeline.get_list_adapters()):
            raise ValueError("load_lora_weights finds nothing to adapt")
    name = type(pipeline).__name__ + (f" with the LoRA in {', '.join(adapted)}" if lora else "")
    for part_name, model in loaded.items():
        if isinstance(model, diffusers.ModelMixin):
            model.register_forward_pre_hook(partial(_record, findings, part_name), with_kwargs=True)
    if unchecked:
        findings.add("loads", "not checked", f"as {name}, but {', '.join(unchecked)} cannot report missing tensors")
    else:
        findings.add("loads", "passed", f"as {name} on {device}, with no tensor missing or unexpected")
    with findings.attempt("paints"):
        _paint(pipeline, findings)


def _record(findings: SmokeFindings, component: str, model: Any, args: Any, kwargs: Any) -> None:
    findings.calls.setdefault(component, [Call(args, dict(kwargs))])


def _class_of(library: str, name: str, part: ModelFolder, request: SmokeRequest) -> Any:
    """Find the class of a component. Returns None if it comes from the folder's own code."""
    import diffusers

    if f"{library}.py" in part.files:
        request.need_trust()
        return None
    if library == "transformers":
        import transformers

        module = transformers
    else:
        module = diffusers if library == "diffusers" else getattr(diffusers.pipelines, library, None)
    if not hasattr(module, name):
        raise CannotLoadError(f"there is no {name} in the installed {library}")
    return getattr(module, name)


def _paint(pipeline: Any, findings: SmokeFindings) -> None:
    import torch
    from PIL import Image

    takes = inspect.signature(pipeline.__call__).parameters
    size = _size(pipeline)
    middle = slice(size // 4, size - size // 4)
    mask = np.zeros((size, size), np.uint8)
    mask[middle, middle] = 255
    offered = {
        "prompt": _PROMPT,
        "image": picture(size),
        "mask_image": Image.fromarray(mask),
        "height": size,
        "width": size,
        "num_inference_steps": _STEPS,
        "generator": torch.Generator().manual_seed(0),
        "output_type": "np",
    }
    needed = [name for name, p in takes.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    foreign = [name for name in needed if name not in offered]
    foreign += [name for name in takes if name in ("num_frames", "control_image", "controlnet_conditioning_scale")]
    foreign += [name for name in takes if name.startswith(("audio", "video", "adapter_conditioning"))]
    if foreign or "output_type" not in takes:
        raise CannotLoadError(f"a {type(pipeline).__name__} is not a plain image pipeline")
    if getattr(pipeline, "safety_checker", None) is not None:
        pipeline.safety_checker = None  # It often takes a few steps' noise for harm, and then gives a black image.
    pipeline.set_progress_bar_config(disable=True)
    images = getattr(pipeline(**{name: value for name, value in offered.items() if name in takes}), "images", None)
    if images is None or np.ndim(images) != 4:
        raise CannotLoadError(f"a {type(pipeline).__name__} gives no image")
    image = np.asarray(images[0], np.float32)
    height, width = image.shape[:2]
    painted = image[middle, middle] if "mask_image" in takes and height == size else image
    task = "inpainting" if "mask_image" in takes else "text to image" if "prompt" in takes else "unconditional"
    findings.judge("paints", image_fault(image) or image_fault(painted), f"{task}, {_STEPS} steps")
    findings.sample = f"an image of {width} x {height}" + (f" for {_PROMPT!r}" if "prompt" in takes else "")
    findings.sample_path = str(findings.samples / "sample.png")
    pixels = (np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8)
    Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]).save(findings.sample_path)


def _size(pipeline: Any) -> int:
    """Choose the side of the sample image: the size that the model was made for, up to a small limit."""
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    latent = getattr(getattr(denoiser, "config", None), "sample_size", None)
    native = latent * getattr(pipeline, "vae_scale_factor", 1) if isinstance(latent, int) else _LARGEST
    return max(16, min(native, _LARGEST))
