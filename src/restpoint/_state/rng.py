"""The entries of random number generators: the process's global ones, and those that the user holds."""

import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from restpoint._device import Device, accelerators, current_accelerator, devices_of
from restpoint._format.reader import RNG_ENTRY, StoredEntry
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._torch.rng import GENERATORS, get_rng_state, set_rng_state
from restpoint._torch.trees import encode_tree

_OWN_DEVICE = "own device"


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
    """The global generators of Python, NumPy and torch, and those of the accelerator's devices.

    A rank may train on a device of another index after a resume, so the stream of its own device follows it there.
    """

    role = "rng"

    def __init__(self, state: Mapping[str, Any]) -> None:
        """The modules in `state` show which device is this rank's own."""
        super().__init__(RNG_ENTRY)
        self._state = state

    def capture(self) -> EntryState:
        states = {name: get_rng_state(generator, compact=True) for name, generator in _globals().items()}
        if devices := [device for device in accelerators(only_if_started=True) if device.has_rng]:
            states["devices"] = {devices[0].place.type: [device.get_rng_state() for device in devices]}
            states[_OWN_DEVICE] = self._own_index()
        tree, tensors = encode_tree(states, self.name)
        return EntryState(self.name, self.role, tensors, tree)

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        states = plan.build(self.name, saved.value())
        pairs: list[tuple[Device, torch.Tensor]] = []
        for kind, streams in states.get("devices", {}).items():
            devices = [device for device in accelerators() if device.place.type == kind and device.has_rng]
            there = states.get(_OWN_DEVICE) if devices else None
            # The two own devices change places, so that no two devices get one stream.
            moved = {} if there is None else {there: (here := self._own_index()), here: there}
            sources = ((device, moved.get(index, index)) for index, device in enumerate(devices))
            pairs += [(device, streams[source]) for device, source in sources if source < len(streams)]
            is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
            if len(devices) < len(streams) and not (is_rank and moved):
                plan.note(f"The checkpoint has the RNGs of {len(streams)} {kind} devices; {len(devices)} are here.")

        def put() -> None:
            for name, generator in _globals().items():
                if name in states:
                    set_rng_state(generator, states[name])
            for device, stream in pairs:
                device.set_rng_state(stream)

        plan.then(self.name, put)

    def _own_index(self) -> int:
        """Give the index of the one device that has the modules' parameters, or else that of the selected one."""
        modules = (value for value in self._state.values() if isinstance(value, torch.nn.Module))
        firsts = [parameter for module in modules for parameter in islice(module.parameters(), 1)]
        used = set(devices_of(parameter for parameter in firsts if not parameter.is_meta)) - {None}
        own = used.pop() if len(used) == 1 else current_accelerator()
        assert own is not None
        return own.place.index or 0


def _globals() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}
