"""The entries of random number generators: the process's global ones, and those that the user holds."""

import random
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from restpoint._device import accelerator_kind
from restpoint._format.reader import RNG_ENTRY, StoredEntry
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._torch.rng import GENERATORS, get_rng_state, set_rng_state
from restpoint._torch.trees import encode_tree


class GeneratorEntry(Entry):
    """A generator of Python, NumPy or torch that is a value of `state`."""

    role = "generator"

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> Self | None:
        return cls(name, value) if isinstance(value, GENERATORS) else None

    def __init__(self, name: str, generator: Any) -> None:
        super().__init__(name)
        self._generator = generator

    def capture(self) -> EntryState:
        tree, tensors = encode_tree(get_rng_state(self._generator, compact=True), self.name)
        return EntryState(self.name, self.role, tensors, tree, details={"class": self._kind()})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        if saved.details.get("class") != self._kind():
            return plan.mismatch(
                f"{self.name} is a {self._kind()} here, a {saved.details.get('class')} in the checkpoint"
            )
        built = plan.build(self.name, saved.value())
        return plan.then(self.name, lambda: set_rng_state(self._generator, built))

    def _kind(self) -> str:
        generator = self._generator
        if isinstance(generator, torch.Generator):
            return f"torch generator on {generator.device.type}"
        if isinstance(generator, random.Random):
            return "Python generator"
        return f"NumPy {type(generator).__name__} ({get_rng_state(generator, compact=True)['bit_generator']})"


class GlobalRngEntry(Entry):
    """The global generators of Python, NumPy and torch, and those of the accelerator's devices."""

    role = "rng"

    def __init__(self) -> None:
        super().__init__(RNG_ENTRY)

    def capture(self) -> EntryState:
        states = {name: get_rng_state(generator, compact=True) for name, generator in _globals().items()}
        kind, module = _accelerator()
        # Asking a device that the script never used would start it up.
        if module is not None and getattr(module, "is_initialized", lambda: True)():
            states["devices"] = {kind: [module.get_rng_state(index) for index in range(module.device_count())]}
        tree, tensors = encode_tree(states, self.name)
        return EntryState(self.name, self.role, tensors, tree)

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        states = plan.build(self.name, saved.value())
        kind, module = _accelerator()
        usable = []
        for saved_kind, device_states in states.get("devices", {}).items():
            count = module.device_count() if saved_kind == kind else 0
            usable += device_states[:count]
            if count < len(device_states):
                plan.note(
                    f"The checkpoint has the RNGs of {len(device_states)} {saved_kind} devices; {count} are here."
                )

        def put() -> None:
            for name, generator in _globals().items():
                if name in states:
                    set_rng_state(generator, states[name])
            if usable and hasattr(module, "init"):  # Else the script's seed, still queued, would be set after this.
                module.init()
            for index, state in enumerate(usable):
                module.set_rng_state(state, index)

        plan.then(self.name, put)


def _globals() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def _accelerator() -> tuple[str, Any]:
    device = accelerator_kind()
    module = torch.get_device_module(device) if device is not None else None
    return (device.type if device is not None else ""), (module if hasattr(module, "get_rng_state") else None)
