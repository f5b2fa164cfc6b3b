"""Makes fixed inputs for a model of any kind, and runs it on them."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from restpoint._export.library.load import LoadedModel
from restpoint._export.library.recipe import CannotLoadError

_SENTENCES = ["A man is playing a guitar.", "w3 w9 w27", "Paris is the capital of France, and lies on the Seine."]
_LENGTH = 48

Outputs = dict[str, torch.Tensor]


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def made_up_call(loaded: LoadedModel) -> Call:
    """Make up an input from a model's config. Raises CannotLoadError for a kind of model that it cannot serve."""
    model, generator = loaded.model, torch.Generator().manual_seed(0)
    config, kind = model.config, getattr(model, "main_input_name", None)
    if kind == "input_ids":
        ids = _token_ids(loaded, generator)
        # CLIP and its like need a picture too. A model that generates would need a placeholder for it in the text.
        vision = None if model.can_generate() else getattr(config, "vision_config", None)
        return Call((), {"input_ids": ids, "attention_mask": torch.ones_like(ids), **_pictures(vision, generator)})
    if kind == "pixel_values" and (pictures := _pictures(config, generator)):
        return Call((), pictures)
    if kind == "input_values":
        return Call((), {kind: torch.randn(1, 4000, generator=generator)})
    if kind == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return Call(
            (), {kind: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
        )
    if type(model).__name__ in ("AutoencoderKL", "UNet2DModel", "UNet2DConditionModel"):
        side = 2 ** (len(config.block_out_channels) + 1)
        inputs = {"sample": torch.randn(1, config.in_channels, side, side, generator=generator)}
        takes = inspect.signature(model.forward).parameters
        inputs |= {"timestep": torch.tensor([10])} if "timestep" in takes else {}
        if "encoder_hidden_states" in takes:
            inputs["encoder_hidden_states"] = torch.randn(1, 8, config.cross_attention_dim, generator=generator)
        return Call((), inputs)
    raise CannotLoadError(f"restpoint has no input for a {type(model).__name__}")


def outputs_of(loaded: LoadedModel, calls: Sequence[Call]) -> Outputs:
    """Run a model on each input, and return all its floating-point outputs by name, in float32 on the CPU."""
    model = loaded.model
    found: Outputs = {}
    # Only a prompt's adapter lives outside the model's own layers.
    is_prompted = loaded.wrapper is not None and loaded.wrapper.active_peft_config.is_prompt_learning
    with torch.no_grad(), torch.random.fork_rng([]):
        for number, call in enumerate(calls):
            torch.default_generator.manual_seed(0)
            args, kwargs = _placed([call.args, _with_decoder(model, call.kwargs)], model.device, model.dtype)
            result = (loaded.wrapper if is_prompted else model)(*args, **kwargs)
            found |= {name + (f" of input {number + 1}" if number else ""): t for name, t in _floats(result, "output")}
        if loaded.encoder is not None:
            embeddings = loaded.encoder.encode(_SENTENCES, convert_to_tensor=True, device=str(model.device))
            found = {"sentence embeddings": embeddings} | found
    if not found:
        raise CannotLoadError(f"a {type(model).__name__} gives no floating-point output")
    return {name: tensor.float().cpu() for name, tensor in found.items()}


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the largest difference between two outputs. Equal infinities, as of a token that is ruled out, agree."""
    if a.shape != b.shape:
        return float("inf")
    return float(torch.where(a == b, 0, a - b).abs().nan_to_num(float("inf"), float("inf")).max())


def magnitude(output: torch.Tensor) -> float:
    """Return the size of an output's largest value, apart from those that only mask a place."""
    sizes = output.abs()
    return float(torch.where(sizes < 1e8, sizes, 0).max())


def _pictures(config: Any, generator: torch.Generator) -> dict[str, torch.Tensor]:
    if not isinstance(size := getattr(config, "image_size", None), int):
        return {}
    return {"pixel_values": torch.randn(2, getattr(config, "num_channels", 3), size, size, generator=generator)}


def _token_ids(loaded: LoadedModel, generator: torch.Generator) -> torch.Tensor:
    """Draw token ids. They include the last ones, which are those that were added, and any that were trained."""
    config = loaded.model.config.get_text_config()
    size = config.vocab_size
    with contextlib.suppress(NotImplementedError, AttributeError):  # Not every model says which its embeddings are.
        size = min(size, len(loaded.model.get_input_embeddings().weight))
    room = (getattr(config, "max_position_embeddings", None) or 0) - 2  # RoBERTa's positions start at 2.
    rows = 1 if getattr(config, "pad_token_id", None) is None else 3  # A classifier takes a batch only with padding.
    ids = torch.randint(size, (rows, room if 0 < room < _LENGTH else _LENGTH), generator=generator)
    layers = (vars(module).get("token_indices") for module in loaded.model.modules())
    trained = [index for layer in layers if isinstance(layer, dict) for rows in layer.values() for index in rows]
    share = ids.shape[1] // 4
    chosen = [*trained[:share], *range(size)[: -share - 1 : -1]]
    ids[0, : len(chosen)] = torch.tensor(chosen, dtype=ids.dtype)
    end = getattr(config, "eos_token_id", None)
    if loaded.model.config.is_encoder_decoder and isinstance(end, int) and end < size:
        ids[ids == end] = (end + 1) % size  # BART's and T5's classifiers need one end in each row.
        ids[:, -1] = end
    return ids


def _with_decoder(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    takes = inspect.signature(model.forward).parameters
    if not getattr(model.config, "is_encoder_decoder", False) or "decoder_input_ids" not in takes:
        return dict(inputs)
    rows = len(next(iter(inputs.values())))
    return {"decoder_input_ids": inputs.get("input_ids", torch.arange(8).repeat(rows, 1)), **inputs}


def _placed(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if torch.is_tensor(value):
        return value.to(device, dtype if value.is_floating_point() else value.dtype)
    if isinstance(value, Mapping):
        return {key: _placed(item, device, dtype) for key, item in value.items()}
    return type(value)(_placed(item, device, dtype) for item in value) if type(value) in (list, tuple) else value


def _floats(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a result's tensors. Lists within it, such as the states of each layer, add nothing to them."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = [(name if number == 0 else f"{name} {number + 1}", item) for number, item in enumerate(value)]
    else:
        items = [(name, value)]
    for key, item in items:
        if torch.is_tensor(item) and item.is_floating_point() and item.numel():
            yield key, item
