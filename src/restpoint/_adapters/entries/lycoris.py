"""The entry for a LyCORIS network, which stands beside its base and patches the forward methods of its layers."""

import gc
import math
from typing import Any

import torch
from torch import nn

from restpoint._adapters.details import AdapterDetails, details_of
from restpoint._adapters.entries.lycoris_settings import NetworkSettings
from restpoint._adapters.entries.partial import PartialEntry
from restpoint._adapters.entries.split import Split, in_training, statistics
from restpoint._adapters.names import LIVE, TRAINED
from restpoint._adapters.settings import differing_settings
from restpoint._adapters.updates import read_values
from restpoint._errors import CheckpointError
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log
from restpoint._state.plan import RestorePlan
from restpoint._torch.wrappers import bare_name, unwrap

_COMPARED = ("algo", "linear_dim", "linear_alpha", "multiplier")
_SHAPING = (
    "conv_alpha",
    "conv_dim",
    "decompose_both",
    "factor",
    "full_matrix",
    "rs_lora",
    "target_modules",
    "unbalanced_factorization",
    "use_tucker",
    "weight_decompose",
)
"""Settings that may not take effect, as where `create_lycoris` ignores them. They count only if the tensors differ."""


class LycorisEntry(PartialEntry):
    """Saves a network in the file that LyCORIS loads, and its live tensors too where the file's are computed."""

    layout = Layout.LYCORIS

    def __init__(self, name: str, network: Any) -> None:
        self._loras = {lora.lora_name: lora for lora in network.loras}
        if not self._loras:
            raise CheckpointError(
                f"state[{name!r}] has no tensors to save: the LyCORIS network matched no module. Check its preset."
            )
        base, self._paths = _find_base(self._loras)
        super().__init__(name, network, base)
        # LyCORIS does not freeze the base. If nobody did, requires_grad says nothing of what is being trained.
        self._frozen = not all(p.requires_grad for lora in network.loras for p in lora.org_module[0].parameters())
        self._settings = NetworkSettings(network, self._paths.values())

    def parameters(self) -> dict[str, torch.Tensor]:
        base = {TRAINED + name: tensor for name, tensor in self.split().base.items()}
        return base | {f"{stem}.{name}": t for stem, lora in self._loras.items() for name, t in _live(lora).items()}

    def split(self) -> Split:
        adapter_tensors = {}
        for stem, lora in self._loras.items():
            live, written = _live(lora), _written(lora)
            plain = _is_plain(lora, live, written)
            for name, tensor in live.items():
                if (plain and name != "scalar") or written.get(name) is tensor:
                    adapter_tensors[f"{stem}.{name}"] = tensor
                elif not plain:
                    adapter_tensors[f"{LIVE}{stem}.{name}"] = tensor
        tensors, extra = self.state_of(self.base)
        # Some trainers make the network a submodule of the base.
        inside = tuple(f"{bare_name(self.base, path)}." for path, m in self.base.named_modules() if m is self.module)
        base = {name: tensor for name, tensor in tensors.items() if not name.startswith(inside)}
        wanted = statistics(base) | (in_training(base) if self._frozen else set())
        return Split(base, wanted, {name: TRAINED + name for name in base}, adapter_tensors, extra=extra)

    def computed(self, split: Split) -> dict[str, torch.Tensor]:
        indirect = {
            name.removeprefix(LIVE).partition(".")[0] for name in split.adapter_tensors if name.startswith(LIVE)
        }
        return {
            key: tensor.detach()
            for stem, lora in self._loras.items()
            if stem in indirect
            for name, tensor in _written(lora).items()
            if (key := f"{stem}.{name}") not in split.adapter_tensors
        }

    def describe(self) -> AdapterDetails:
        return AdapterDetails(config=self._settings.current())

    def label(self, name: str) -> str:
        return name.removeprefix(TRAINED)

    def pair(self, saved: StoredEntry, split: Split, plan: RestorePlan) -> dict[str, StoredTensor]:
        tensors = dict(saved.tensors)
        for stem, lora in self._loras.items():
            self._pair_module(stem, lora, tensors, split, plan)
        config, settings = dict(details_of(saved).config or {}), self._settings.current()
        if config.get("algo") == "lora":
            config["algo"] = "locon"
        fits = all(
            name in tensors and tensors[name].shape == tensor.shape for name, tensor in split.adapter_tensors.items()
        )
        fits = fits and all(name in split.adapter_tensors or name.startswith(TRAINED) for name in tensors)
        wrong = self._other_alphas(tensors, rank_stabilised=bool(config.get("rs_lora") or settings["rs_lora"]))
        names = _COMPARED + (() if fits and not wrong else _SHAPING)
        compared = {name: settings[name] for name in names if name in settings}
        for problem in differing_settings(config, compared, fits):
            plan.mismatch(f"{self.name}: {problem}")
        if wrong:
            plan.mismatch(f"{self.name}: alpha differs from the checkpoint's in {listed(wrong, 3)}")
        for problem in differing_settings(config, {"bypass_mode": settings["bypass_mode"]}, fits):
            plan.note(f"{self.name}: {problem}. Some of LyCORIS's algorithms give other outputs in that mode.")
        return tensors

    def _pair_module(
        self, stem: str, lora: Any, tensors: dict[str, StoredTensor], split: Split, plan: RestorePlan
    ) -> None:
        """Pair the live tensors if they were saved, and else the file's. Those include the scalar, so it becomes 1."""
        live, written = _live(lora), _written(lora)
        exact = any(f"{LIVE}{stem}.{name}" in tensors for name in live)
        if not exact and not live.keys() - {"scalar"} <= written.keys():
            return
        for name, tensor in live.items():
            key = f"{stem}.{name}"
            for old in (key, LIVE + key):
                split.adapter_tensors.pop(old, None)
            if exact and LIVE + key in tensors:
                split.adapter_tensors[LIVE + key] = tensor
            elif name != "scalar":
                split.adapter_tensors[key] = tensor
            else:
                plan.then(self.name, lambda scalar=tensor: scalar.detach().fill_(1))  # type: ignore[misc]
        for name in written:
            if exact and f"{stem}.{name}" not in split.adapter_tensors:
                plan.pass_over(filter(None, [tensors.pop(f"{stem}.{name}", None)]))

    def _other_alphas(self, tensors: dict[str, StoredTensor], *, rank_stabilised: bool) -> list[str]:
        """Name the modules whose alpha differs. Each fixes its scale when it is built, so loading would not help.

        A LoKr without low-rank factors has a scale of 1 whatever its alpha, unless it is rank-stabilised.
        """
        stems = [
            stem
            for stem, lora in self._loras.items()
            if f"{stem}.alpha" in tensors
            and tensors[f"{stem}.alpha"].count == 1
            and hasattr(lora, "alpha")
            and (rank_stabilised or not (getattr(lora, "use_w1", False) and getattr(lora, "use_w2", False)))
        ]
        saved = read_values([tensors[f"{stem}.alpha"] for stem in stems])
        return [
            stem
            for stem, alpha in zip(stems, saved, strict=True)
            if not math.isclose(alpha.item(), float(self._loras[stem].alpha), rel_tol=2**-7)
        ]


def _live(lora: nn.Module) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = dict((*lora.named_parameters(), *lora.named_buffers()))
    return {name: tensor for name, tensor in tensors.items() if name != "dtype_tensor"}


def _written(lora: nn.Module) -> dict[str, torch.Tensor]:
    """Return what LyCORIS saves: factors times the module's scalar, joined blocks, or a difference from the base."""
    with torch.no_grad():
        return lora.state_dict(keep_vars=True)


def _is_plain(lora: nn.Module, live: dict[str, torch.Tensor], written: dict[str, torch.Tensor]) -> bool:
    """Tell whether the file's tensors are the live ones, bit for bit."""
    if "scalar" in lora._parameters or live.keys() - {"scalar"} != written.keys():
        return False
    return "scalar" not in live or float(live["scalar"]) == 1


def _find_base(loras: dict[str, Any]) -> tuple[nn.Module, dict[str, str]]:
    """Find the model that the network was made for, and the path in it of each adapted layer.

    The network keeps no reference to that model, and no module knows its parent. So this looks once through
    the process's modules, for the one in which the adapted layers have the paths that their adapters are named after.
    """
    layers = {stem: lora.peft_wrapper or lora.org_module[0] for stem, lora in loras.items()}
    parents: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in (item for item in gc.get_objects() if issubclass(type(item), nn.Module)):
        for name, child in vars(module).get("_modules", {}).items():
            parents.setdefault(id(child), []).append((module, name))
    stem, layer = next(iter(layers.items()))
    best: tuple[nn.Module, dict[str, str]] | None = None
    climbing, seen = [(layer, "")], set()
    while climbing:
        child, below = climbing.pop(0)
        for parent, name in parents.get(id(child), ()):
            path = f"{name}.{below}" if below else name
            if id(parent) in seen:
                continue
            seen.add(id(parent))
            climbing.append((parent, path))
            if stem.endswith("_" + bare_name(parent, path).replace(".", "_")):
                paths = {id(module): bare_name(parent, where) for where, module in parent.named_modules()}
                if all(id(layer) in paths for layer in layers.values()):
                    best = unwrap(parent), {stem: paths[id(layer)] for stem, layer in layers.items()}
    if best is None:
        log.warning("No one model holds the LyCORIS network's layers, so only those layers are bound as its base.")
        named = {stem: stem.removeprefix("lycoris_") or stem for stem in layers}
        return nn.ModuleDict({named[stem]: layer for stem, layer in layers.items()}), named
    return best
