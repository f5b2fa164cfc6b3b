"""What differs between the adapters of the PEFT versions that restpoint knows."""

from restpoint._adapters.details import Settings
from restpoint._tested import minor_version


def times_applied(stored_module: str, settings: Settings) -> int:
    """Tell how often the PEFT that trained an adapter added a module's update to its weight, in each forward pass.

    Before 0.22, it adds that of a MultiheadAttention's `out_proj` twice. A config names its version from 0.18 on.
    """
    is_inside_attention = stored_module.endswith(".base_layer.out_proj")
    return 2 if is_inside_attention and minor_version(str(settings.get("peft_version"))) < (0, 22) else 1
