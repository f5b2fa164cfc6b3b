"""Refuses the engines whose state restpoint cannot save.

They hold a shard, or a placeholder, where a whole tensor seems to be. Saving that would lose weights silently.
"""

import torch

from restpoint._errors import CheckpointError
from restpoint._torch.wrappers import unwrap

# By class name, so that none of these libraries is imported.
_BY_CLASS = {
    "FullyShardedDataParallel": "FSDP1 inside another object, such as trainable; give the model itself",
    "DeepSpeedEngine": "a DeepSpeed engine inside another object; give the engine a name of its own in the state",
    "DeepSpeedOptimizer": "DeepSpeed's optimizer without its engine; add the engine to the state",
}


def refuse_unsupported_engine(name: str, value: object, app_state: object = None) -> None:
    """Raise CheckpointError if an unsupported engine manages this value. As a binder, it binds nothing."""
    if engine := _engine_of(unwrap(value)):
        raise CheckpointError(f"state[{name!r}] cannot be saved: restpoint does not support {engine}.")


def _engine_of(value: object) -> str | None:
    kinds: set[type] = {type(value)}
    if isinstance(value, torch.nn.Module):
        for parameter in value.parameters():
            if hasattr(parameter, "ds_id"):
                return "a module of DeepSpeed ZeRO-3 without its engine; put the engine in the state in its place"
            if getattr(parameter, "_fsdp_flattened", False):
                return _BY_CLASS["FullyShardedDataParallel"]
            if getattr(parameter, "tensor_model_parallel", False):
                return "Megatron's tensor parallelism; use its own checkpoints, or DTensor"
        kinds = {type(module) for module in value.modules()}
    return next(
        (_BY_CLASS[base.__name__] for kind in kinds for base in kind.__mro__ if base.__name__ in _BY_CLASS), None
    )
