"""What the name of an entry or a tensor says about it, whether it is stored or live."""

import re

_EMA = re.compile(r"(^|[_./-])ema($|[_./\d-])", re.IGNORECASE)

WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"})
"""The parts of a tensor's name that only a wrapper adds: torch.compile, activation checkpointing, FSDP1 and Fabric.

DDP's `module` is not among them, since a real child can have that name.
"""


def is_ema_name(name: str) -> bool:
    """Tell whether a name marks an exponential moving average of weights, as `ema` and `unet_ema` do."""
    return bool(_EMA.search(name))
