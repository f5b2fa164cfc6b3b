"""Works out from a LyCORIS network the arguments with which `create_lycoris` builds it again."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Any

from lycoris.functional import factorization

from restpoint._adapters.details import Settings

_ALGORITHMS = {
    "ButterflyOFTModule": "boft",
    "DiagOFTModule": "diag-oft",
    "DyLoraModule": "dylora",
    "FullModule": "full",
    "GLoRAModule": "glora",
    "IA3Module": "ia3",
    "LoConModule": "locon",
    "LohaModule": "loha",
    "LokrModule": "lokr",
    "TLoraModule": "tlora",
}


class NetworkSettings:
    """The settings that are in effect in a network, which keeps few of those that it was given."""

    def __init__(self, network: Any, paths: Iterable[str]) -> None:
        self._network, self._modules = network, list(network.loras)
        self._targets = sorted({path.rpartition(".")[2] for path in paths})

    def current(self) -> Settings:
        """Return the settings. A script may change the multiplier as it goes."""
        return self._fixed | {"multiplier": float(self._network.multiplier)}

    @cached_property
    def _fixed(self) -> Settings:
        network, modules = self._network, self._modules

        def anywhere(name: str) -> bool:
            return any(bool(getattr(module, name, False)) for module in modules)

        classes = [kind.__name__ for module in modules for kind in type(module).__mro__]
        algorithms = Counter(_ALGORITHMS[name] for name in classes if name in _ALGORITHMS)
        settings: Settings = {
            "algo": algorithms.most_common(1)[0][0] if algorithms else "norm",
            "target_modules": self._targets,
            "train_norm": "NormModule" in classes,
            "use_tucker": bool(getattr(network, "use_tucker", False)) or anywhere("tucker"),
            "use_scalar": any("scalar" in module._parameters for module in modules),
            "bypass_mode": anywhere("bypass_mode"),
            "rs_lora": anywhere("rs_lora"),
            # LyCORIS's classes take the first name, and `create_lycoris` the second.
            "weight_decompose": anywhere("wd"),
            "dora_wd": anywhere("wd"),
            "wd_on_output": all(getattr(module, "wd_on_out", True) for module in modules),
        }
        if getattr(network, "lora_dim", 0):  # One that was built from weights has no settings of its own.
            settings |= {"linear_dim": network.lora_dim, "linear_alpha": network.alpha}
            settings |= {"conv_dim": network.conv_lora_dim, "conv_alpha": network.conv_alpha}
            settings |= {name: getattr(network, name) for name in ("dropout", "rank_dropout", "module_dropout")}
            if not network.conv_lora_dim and type(network).__name__ == "LycorisNetwork":
                settings["preset"] = "full-lin"  # `create_lycoris` takes a conv_dim of 0 for "the same as linear_dim".
        for module in modules:
            if hasattr(module, "block_count"):
                settings.setdefault("block_size", module.block_size)
            if hasattr(module, "oft_blocks"):
                settings.setdefault("rescaled", bool(module.rescaled))
                settings.setdefault("constraint", module.constraint / module.dim)
        if kronecker := [module for module in modules if hasattr(module, "use_w1")]:
            settings |= _factorization_of(kronecker) | {"full_matrix": anywhere("full_matrix")}
            settings["decompose_both"] = not all(module.use_w1 for module in kronecker)
        return settings


def _factorization_of(modules: list[Any]) -> Settings:
    """Find a `factor` and an `unbalanced_factorization` that give these LoKr modules their shapes."""
    firsts = [tuple(m.lokr_w1.shape) if m.use_w1 else (m.lokr_w1_a.shape[0], m.lokr_w1_b.shape[1]) for m in modules]
    cases = {(*module.shape[:2], *first) for module, first in zip(modules, firsts, strict=True)}
    sizes = {size for outputs, _, rows, columns in cases for size in (rows, columns, outputs // rows)}
    for unbalanced, factor in product((False, True), (-1, *sorted(sizes))):
        if all(
            (factorization(outputs, factor)[unbalanced], factorization(inputs, factor)[0]) == (rows, columns)
            for outputs, inputs, rows, columns in cases
        ):
            return {"factor": factor, "unbalanced_factorization": unbalanced}
    return {"factor": max(map(max, firsts)), "unbalanced_factorization": False}  # A preset gave them different ones.
