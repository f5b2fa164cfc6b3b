"""Has Diffusers translate a LoRA that another trainer wrote for its own code, as `load_lora_weights` does."""

from restpoint._adapters.parts import Adapter, read_adapters
from restpoint._export.library.load import as_stored, diffusers_class
from restpoint._export.library.recipe import CannotLoadError
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._log import log
from restpoint._torch.tensors import read_tensor


def in_diffusers_names(adapter: Adapter, pipeline_class: str) -> Adapter:
    """Return the adapter of a denoiser as this pipeline reads it, or as it was if the pipeline cannot."""
    if any(update.algorithm != "lora" or "magnitude" in update.factors for update in adapter.updates):
        return adapter  # Diffusers would drop some of their tensors.
    tensors = {key: read_tensor(tensor).float() for key, tensor in adapter.tensors.items()}
    try:
        result = diffusers_class(pipeline_class).lora_state_dict(tensors)
    except (CannotLoadError, ImportError, AttributeError, ValueError, KeyError, NotImplementedError) as error:
        log.warning(f"Diffusers cannot translate the adapter's names either ({type(error).__name__}: {error}).")
        return adapter
    if not isinstance(result, dict):  # A UNet's pipeline gives the alphas apart, and its names need no help.
        return adapter
    converted = {key: as_stored(key, tensor) for key, tensor in result.items()}
    parts = read_adapters(StoredEntry(adapter.name, "weights", converted, layout=Layout.DIFFUSERS_LORA))
    return parts[0] if len(parts) == 1 and parts[0].updates else adapter
