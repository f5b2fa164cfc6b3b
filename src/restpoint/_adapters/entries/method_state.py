"""Saves and restores what some of PEFT's methods change in training, but keep outside the state dict."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import torch

from restpoint._adapters.details import Settings
from restpoint._adapters.entries.adalora import Allocation
from restpoint._adapters.names import PEFT_PREFIX
from restpoint._log import listed
from restpoint._state.plan import RestorePlan
from restpoint._torch.wrappers import bare_name, is_instance

METHOD_STATE = "restpoint.method_state"
"""Its name among an entry's extra state."""


class _AdapterPiece(Protocol):
    """One piece of such state, for one adapter."""

    description: str

    def get(self) -> Any: ...

    def put(self, state: Any) -> None: ...


class _Subspaces:
    description = "AdaMSS's importance scores and its choice of subspaces"
    _SCORES = ("exp_avg_ipt_A", "exp_avg_ipt_B", "exp_avg_unc_A", "exp_avg_unc_B")

    def __init__(self, layer: Any, adapter: str) -> None:
        self._layer, self._adapter = layer, adapter

    def get(self) -> dict[str, Any]:
        scores = {name: list(getattr(self._layer, name)[self._adapter]) for name in self._SCORES}
        return scores | {"active": [factor.requires_grad for factor in self._factors()]}

    def put(self, state: Any) -> None:
        factors = self._factors()
        for name in self._SCORES:
            scores = [score if score is None else score.to(factors[0].device) for score in state[name]]
            getattr(self._layer, name)[self._adapter] = scores
        for factor, active in zip(factors, state["active"], strict=True):
            factor.requires_grad_(active)

    def _factors(self) -> list[torch.Tensor]:
        return [*self._layer.adamss_A[self._adapter], *self._layer.adamss_B[self._adapter]]


class _Projection:
    description = "whether VeLoRA has fixed its projection"

    def __init__(self, layer: Any, adapter: str) -> None:
        self._flags, self._adapter = layer.lora_velora_initialized, adapter

    def get(self) -> bool:
        return bool(self._flags[self._adapter])

    def put(self, state: Any) -> None:
        self._flags[self._adapter] = state


class _Generator:
    description = "PVeRA's random generators"

    def __init__(self, layer: Any, adapter: str) -> None:
        self._generator: torch.Generator = layer.pvera_generator[adapter]

    def get(self) -> torch.Tensor:
        return self._generator.get_state()

    def put(self, state: Any) -> None:
        self._generator.set_state(state)


class _Noise:
    description = "the noise that MonteCLoRA has drawn ahead"

    def __init__(self, layer: Any, adapter: str) -> None:
        self._sampler = layer.lora_monteclora_sampler[adapter].sampler

    def get(self) -> list[dict[str, torch.Tensor]]:
        return list(self._sampler.buffer[self._sampler.index :])

    def put(self, state: Any) -> None:
        self._sampler.index = self._sampler.buffer_size - len(state)
        self._sampler.buffer[self._sampler.index :] = state


_BY_ATTRIBUTE: dict[str, Callable[[Any, str], _AdapterPiece]] = {
    "exp_avg_ipt_A": _Subspaces,
    "lora_velora_initialized": _Projection,
    "pvera_generator": _Generator,
    "lora_monteclora_sampler": _Noise,
}
"""A layer has such state for each adapter that one of these attributes lists."""


class MethodState:
    """The state of all PEFT methods inside one model, by adapter and by the path of the module that holds it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._pieces: dict[str, dict[str, _AdapterPiece]] = {}
        for path, module in model.named_modules():
            for adapter, piece in _pieces_in(module):
                self._pieces.setdefault(adapter, {})[bare_name(model, path).removeprefix(PEFT_PREFIX)] = piece

    def get(self) -> dict[str, dict[str, Any]]:
        """Return the state, with its live tensors. It is empty for most methods."""
        return {
            adapter: {path: piece.get() for path, piece in pieces.items()} for adapter, pieces in self._pieces.items()
        }

    def plan_restore(
        self, entry: str, saved: Mapping[str, Any], settings: Mapping[str, Settings | None], plan: RestorePlan
    ) -> None:
        """Plan to put the saved state back, and warn of what an older or another tool's checkpoint lacks."""
        if len(saved) == len(self._pieces) == 1:  # A lone adapter may have been renamed.
            saved = dict(zip(self._pieces, saved.values(), strict=True))
        lacking: set[str] = set()
        for adapter, pieces in self._pieces.items():
            for path, piece in pieces.items():
                if plan.skips(entry, path):
                    continue
                if path in saved.get(adapter, ()):
                    plan.then(entry, partial(piece.put, plan.build(f"{entry}.{path}", saved[adapter][path])))
                    continue
                lacking.add(piece.description)
                if isinstance(piece, Allocation):
                    plan.then(entry, partial(piece.put, piece.from_settings(settings.get(adapter) or {})))
        if lacking:
            plan.note(
                f"{entry}: {plan.location} does not hold {listed(sorted(lacking))}, since PEFT or an older restpoint "
                "wrote it. That much starts afresh, so further training may differ from an unbroken run."
            )


def _pieces_in(module: Any) -> Iterator[tuple[str, _AdapterPiece]]:
    if not type(module).__module__.startswith("peft."):
        return
    # PEFT's wrappers pass unknown attributes on to the module inside, so `getattr` would find each one twice.
    own = vars(module) | module._modules
    if "rankallocator" in own and is_instance(module, "peft", "AdaLoraModel"):
        yield module.trainable_adapter_name, Allocation(module)
    for attribute, kind in _BY_ATTRIBUTE.items():
        for adapter, value in own.get(attribute, {}).items():
            if value is not None:
                yield adapter, kind(module, adapter)
