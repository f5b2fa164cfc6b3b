"""Random number generators: the process's own, and those that the user holds."""

import random
from typing import Any

import numpy as np
import torch

from restpoint._format.reader import RNG_ENTRY, StoredEntry
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._torch.trees import encode_tree

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class GeneratorEntry(Entry):
    role = "generator"

    def __init__(self, name: str, generator: Any) -> None:
        super().__init__(name)
        self._generator = generator

    def capture(self) -> EntryState:
        tree, tensors = encode_tree(_state_of(self._generator), self.name)
        return EntryState(self.name, self.role, tensors, tree, details={"class": self._kind()})

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        if saved.details.get("class") != self._kind():
            return plan.mismatch(
                f"{self.name} is a {self._kind()} here, a {saved.details.get('class')} in the checkpoint"
            )
        built = plan.build(self.name, saved.value())
        return plan.then(self.name, lambda: _set_state(self._generator, built))

    def _kind(self) -> str:
        generator = self._generator
        if isinstance(generator, torch.Generator):
            return f"torch generator on {generator.device.type}"
        if isinstance(generator, random.Random):
            return "Python generator"
        return f"NumPy {type(generator).__name__} ({_state_of(generator)['bit_generator']})"


class GlobalRngEntry(Entry):
    role = "rng"

    def __init__(self) -> None:
        super().__init__(RNG_ENTRY)

    def capture(self) -> EntryState:
        states = {name: _state_of(generator) for name, generator in _globals().items()}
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
                    _set_state(generator, states[name])
            if usable and hasattr(module, "init"):  # Else the script's seed, still queued, would be set after this.
                module.init()
            for index, state in enumerate(usable):
                module.set_rng_state(state, index)

        plan.then(self.name, put)


def _globals() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def _accelerator() -> tuple[str, Any]:
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device) if device is not None else None
    return (device.type if device is not None else ""), (module if hasattr(module, "get_rng_state") else None)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return version, np.array(words, np.uint32), spare  # As a tuple, its 625 numbers take long to encode.
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, spare = state
        generator.setstate((version, tuple(map(int, words)), spare))
    else:
        generator.set_state(state)
