"""The files of one of DeepSpeed's saves, which it calls a tag, and the variants of them that restpoint refuses."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from restpoint._errors import UnsupportedError
from restpoint._foreign.folder import Folder
from restpoint._foreign.values import count_in
from restpoint._stores import join

LATEST = "latest"
MODEL_FILE = "mp_rank_00_model_states.pt"
"""The one model file of stages 0 to 2. Stage 3 has one for each rank."""
ANY_FILE = r"(.+_)?mp_rank_\d+_(model|optim)_states\.pt|layer_\d+.*-model_states\.pt"

_RANK_MODEL_FILE = r"zero_pp_rank_\d+_mp_rank_00_model_states\.pt"
_OPTIMIZER_FILE = r"(bf16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt"
_EXPERTS, _PIPELINE, _TENSORS = "mixture of experts (MoE)", "pipeline parallelism", "tensor or sequence parallelism"
_VARIANT_FILES = {
    r"(layer_\d+_)?expert_\d+_mp_rank_.*\.pt|expp_rank_.*\.pt": _EXPERTS,
    r"layer_\d+.*-model_states\.pt": _PIPELINE,
    r"(.+_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt": _TENSORS,
}
_VARIANT_FOLDERS = {"offloaded_tensors": "NVMe offload", "zero": "universal format"}


def is_tag(folder: Folder, at: str = "") -> bool:
    """Tell whether DeepSpeed saved into a folder, from its file names."""
    return bool(folder.matching(ANY_FILE, at))


class TagFiles:
    """Knows which files a tag must have, and opens each when it is first needed."""

    def __init__(self, folder: Folder, at: str) -> None:
        self.folder = folder
        self.at = at
        self.is_stage_3 = bool(folder.matching(_RANK_MODEL_FILE, at))
        self.model_key = join(at, "zero_pp_rank_0_" * self.is_stage_3 + MODEL_FILE)
        self.present_shards = folder.matching(_OPTIMIZER_FILE, at)

    @cached_property
    def model_state(self) -> dict[Any, Any]:
        """What rank 0's model file holds. Raises UnsupportedError for a variant that restpoint does not read."""
        for pattern, variant in _VARIANT_FILES.items():
            if self.folder.matching(pattern, self.at):
                raise self.unsupported(variant)
        for name, variant in _VARIANT_FOLDERS.items():
            if name in self.folder.list(self.at).folders:
                raise self.unsupported(variant)
        if self.is_stage_3 and self.folder.has(join(self.at, MODEL_FILE)):
            raise self.folder.damaged(self.model_key, f"lies beside a {MODEL_FILE}, which is of another save")
        state = self.dict_in(self.model_key)
        if in_state := _variant_in(state):
            raise self.unsupported(in_state)
        if not state.get("param_shapes") and (self.is_stage_3 or self.present_shards):
            if self.is_stage_3 or state.get("optimizer") is None:
                raise self.unsupported("layout from before version 0.6, or ZeRO without an optimizer")
            raise self.folder.damaged(self.present_shards[0], f"is of another save than {self.model_key}")
        return state

    @property
    def is_zero(self) -> bool:
        """Whether the masters and the optimizer's state are in shards, and not in the model file."""
        return bool(self.model_state.get("param_shapes"))

    @cached_property
    def ranks(self) -> int:
        """The number of ranks among which the state is partitioned."""
        count = self.model_state.get("dp_world_size")
        if self.present_shards:
            count = self.partition_count(self.present_shards[0])
        return count_in(count) or 1

    def partition_count(self, key: str) -> Any:
        """Read the number of ranks that an optimizer file gives. Stages 1 and 2 give it for each group."""
        count = self.shard_state(key).get("partition_count")
        if isinstance(count, list) and any(other != count[0] for other in count):
            raise self.unsupported(_EXPERTS)
        return count[0] if isinstance(count, list) and count else count

    @cached_property
    def shard_keys(self) -> list[str]:
        """The optimizer files in the order of the ranks. Raises DamagedError if one is missing."""
        if not self.is_zero:
            return []
        prefixes = {"bf16_" * key.rpartition("/")[2].startswith("bf16_") for key in self.present_shards}
        if len(prefixes) > 1:
            raise self.folder.damaged(self.present_shards[0], "lies beside shards of a save in another precision")
        return self._of_each_rank("".join(prefixes), "mp_rank_00_optim_states.pt")

    @cached_property
    def model_keys(self) -> list[str]:
        """The model files in the order of the ranks. Raises DamagedError if one is missing."""
        return self._of_each_rank("", MODEL_FILE) if self.is_stage_3 else [self.model_key]

    def _of_each_rank(self, prefix: str, ending: str) -> list[str]:
        return self.folder.of_each_rank(self.ranks, lambda rank: join(self.at, f"{prefix}zero_pp_rank_{rank}_{ending}"))

    def dict_in(self, key: str) -> dict[Any, Any]:
        """Read the pickle of one of the files."""
        state = self.folder.torch_file(key).value
        if not isinstance(state, dict):
            raise self.folder.damaged(key, "holds no dict, so DeepSpeed did not write it")
        return state

    def shard_state(self, key: str) -> dict[Any, Any]:
        """Read the state of ZeRO's optimizer from one rank's file."""
        state = self.dict_in(key).get("optimizer_state_dict")
        if not isinstance(state, dict):
            raise self.folder.damaged(key, "has no optimizer_state_dict")
        if state.get("ds_zero_partition_groups"):
            raise self.unsupported(_EXPERTS)
        return state

    def unsupported(self, variant: str) -> UnsupportedError:
        """Make the error for a variant of the format."""
        return UnsupportedError(
            f"{self.folder.child(self.at).store.location} was saved with DeepSpeed's {variant}, which restpoint does "
            "not read. Load it with DeepSpeed, and save a whole model."
        )

    @contextmanager
    def known_layout(self) -> Iterator[None]:
        """Refuse files in which a key is missing or of another type than the reading code expects."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            version = re.sub(r"[^\w.+]", "?", str(self.model_state.get("ds_version"))[:40])
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            raise self.unsupported(f"layout of version {version} ({cause})") from None


def _variant_in(state: dict[Any, Any]) -> str | None:
    """Name the variant that a model file shows, if restpoint does not read it."""
    degrees = state.get("checkpoint_parallel_dimensions")
    if state.get("num_experts") or state.get("ds_autoep_layers") or state.get("autoep_layers"):
        return _EXPERTS
    if state.get("module", {}) is None or (isinstance(degrees, dict) and (count_in(degrees.get("pp_degree")) or 1) > 1):
        return _PIPELINE
    if (count_in(state.get("mp_world_size")) or 1) > 1:
        return _TENSORS
    return None if has_flat_module(state) else "nested state dict for Megatron"


def has_flat_module(state: dict[Any, Any]) -> bool:
    """Tell whether a model file has an ordinary state dict."""
    module = state.get("module")
    return isinstance(module, dict) and all(
        isinstance(name, str) and (not isinstance(value, dict) or name.endswith("_extra_state"))
        for name, value in module.items()
    )
