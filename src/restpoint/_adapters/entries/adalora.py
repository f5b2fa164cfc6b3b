"""What AdaLoRA keeps outside the state dict, and the cut-down factors that its file holds.

Training prunes a rank by setting its singular value to zero, and lists the kept ranks in the config's `rank_pattern`.
PEFT loads a file whose config has such a pattern only if its factors lack the pruned ranks.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from restpoint._torch.tensors import is_sharded
from restpoint._torch.wrappers import bare_name

RANK_AXES = {"lora_A": 0, "lora_E": 0, "lora_B": 1}
"""For each factor, the axis that counts its ranks."""

KeptRanks = dict[str, list[bool]]
"""For the path of each adapted module, which of its ranks are kept."""


def kept_ranks(pattern: Mapping[str, Any] | None, base: torch.nn.Module) -> KeptRanks:
    """Read a `rank_pattern`, whose keys may have wrappers and the adapter's name in them."""
    return {
        bare_name(base, key.rpartition(".lora_E")[0]): [bool(kept) for kept in mask]
        for key, mask in (pattern or {}).items()
    }


def file_pattern(kept: KeptRanks) -> dict[str, list[bool]] | None:
    """Spell the kept ranks as the `rank_pattern` of adapter_config.json."""
    return {f"{path}.lora_E": mask for path, mask in kept.items()} or None


def can_be_cut(kept: KeptRanks, singular_values: Mapping[str, torch.Tensor]) -> bool:
    """Tell whether the pruned ranks have no effect. Between two rounds of pruning, training revives them."""
    uncut = {path: values for path, values in singular_values.items() if len(values) == len(kept[path])}
    if not uncut:
        return True
    if any(map(is_sharded, uncut.values())):
        return False
    device = next(iter(uncut.values())).device
    values = torch.cat([tensor.detach().flatten().to(device) for tensor in uncut.values()]).tolist()
    return not any(value for value, keep in zip(values, (k for p in uncut for k in kept[p]), strict=True) if not keep)


def cut(factor: torch.Tensor, axis: int, mask: list[bool]) -> torch.Tensor:
    """Return a copy of a factor without its pruned ranks."""
    return factor.detach().index_select(axis, _positions(mask, factor))


@torch.no_grad()
def fill_from_cut(factor: torch.Tensor, axis: int, mask: list[bool], values: torch.Tensor) -> None:
    """Put a cut factor into the kept ranks of a whole one, and clear the others."""
    factor.zero_().index_copy_(axis, _positions(mask, factor), values.to(factor))


def _positions(mask: list[bool], factor: torch.Tensor) -> torch.Tensor:
    return torch.tensor([rank for rank, keep in enumerate(mask) if keep], dtype=torch.long, device=factor.device)


class Allocation:
    """The state of AdaLoRA's rank allocator: the ranks that it keeps, and the importance scores that decide them."""

    description = "AdaLoRA's importance scores"

    def __init__(self, tuner: Any) -> None:
        self._model, self._allocator = tuner.model, tuner.rankallocator

    def get(self) -> dict[str, Any]:
        """Return the state, by names that hold neither wrappers nor the adapter's name."""
        allocator = self._allocator
        scores = {
            name: [allocator.exp_avg_ipt[key], allocator.exp_avg_unc[key]]
            for name, key, _ in (self._factors() if allocator.exp_avg_ipt else ())
            if key in allocator.exp_avg_ipt
        }
        return {"kept": kept_ranks(allocator.peft_config.rank_pattern, self._model), "scores": scores}

    def put(self, state: Mapping[str, Any]) -> None:
        """Take the state that `get` gave."""
        allocator, pattern = self._allocator, {}
        allocator.reset_ipt()
        for name, key, factor in self._factors():
            if scores := state["scores"].get(name):
                allocator.exp_avg_ipt[key], allocator.exp_avg_unc[key] = (score.to(factor.device) for score in scores)
                allocator.ipt[key] = torch.zeros_like(factor)  # Without it, the allocator would clear the other two.
            if name.endswith(".lora_E") and (mask := state["kept"].get(name.removesuffix(".lora_E"))) is not None:
                pattern[key] = list(mask)
        allocator.peft_config.rank_pattern = pattern or None

    def from_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return as much of the state as a saved adapter's settings hold."""
        return {"kept": kept_ranks(settings.get("rank_pattern"), self._model), "scores": {}}

    def _factors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yield each factor with our name for it and the allocator's."""
        for key, parameter in self._model.named_parameters():
            name, _, adapter = key.rpartition(".")
            if adapter == self._allocator.adapter_name and name.rpartition(".")[2] in RANK_AXES:
                yield bare_name(self._model, name), key, parameter
