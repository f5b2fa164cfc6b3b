"""The tensors that train outside a Trainer's model: a loss with weights, a reference model that moves, an average.

They are found among the attributes of the Trainer and of its callbacks. A module is saved once the optimizer holds a
part of it, or once it has been seen to change, so a frozen teacher or reference model costs no space.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
import xxhash
from accelerate.utils import gather_object

from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan
from restpoint._state.weights import BareNames
from restpoint._torch.tensors import TORCH_DTYPES, local, unsavable
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import is_instance, unwrap

COMPANIONS = "companions"
_SAMPLES = 256
_Named = dict[str, torch.Tensor]


def sample_digest(tensors: Iterable[torch.Tensor]) -> int:
    """Hash values from all over each tensor. A tensor's version counter would miss a change through `.data`."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        values = local(tensor).detach().reshape(-1)
        sample = values[:: values.numel() // _SAMPLES | 1].clone(memory_format=torch.contiguous_format)
        by_device.setdefault(values.device, []).append(sample.view(torch.uint8))
    digest = xxhash.xxh3_64()
    for samples in by_device.values():
        digest.update(torch.cat(samples).cpu().numpy().data)
    return digest.intdigest()


def attributes_of(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Yield what the Trainer and its callbacks hold, directly or in a dict or list, each under a name for messages."""
    owners = [("", trainer)]
    seen: dict[str, int] = {}
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback).__name__
        seen[kind] = seen.get(kind, 0) + 1
        owners.append((f"{kind}." if seen[kind] == 1 else f"{kind}-{seen[kind]}.", callback))
    for prefix, owner in owners:
        for name, value in vars(owner).items():
            yield prefix + name, value
            if type(value) in (dict, list, tuple) and len(value) < 1000:  # A longer one is a data set.
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{prefix}{name}.{key}", item) for key, item in items)


class Companions(Entry):
    """The entry of those tensors. They are training state, and a checkpoint without any has no such entry."""

    role = "object"
    optional = True

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> "Companions | None":
        return value if isinstance(value, cls) else None

    def __init__(self, trainer: Any, held_elsewhere: Iterable[Any]) -> None:
        """`held_elsewhere` has the other values of the state, which save their own tensors."""
        super().__init__(COMPANIONS)
        self._trainer = trainer
        self._elsewhere = [unwrap(value) for value in held_elsewhere]
        self._owners: dict[str, torch.nn.Module | torch.Tensor] = {}
        self._own_names: dict[str, list[str]] = {}
        self._moving: set[str] = set()
        self._at_start: dict[str, Hashable] = {}
        self._waiting: dict[str, _Named] = {}
        """What was read for the modules that did not exist or fit yet. Callbacks set theirs up when training begins."""
        self.restored = False
        self._find()

    @property
    def optimized(self) -> list[str]:
        """The names of the companions that the optimizer trains."""
        held = {id(parameter) for parameter in self._optimizer_parameters()}
        return [name for name in self._owners if not held.isdisjoint(map(id, self._tensors(name).values()))]

    def begin_training(self) -> None:
        """Look again, now that the callbacks have set themselves up, and note what each companion holds."""
        self._find()
        for name, saved in self._waiting.items():
            live = self._tensors(name) if name in self._owners else {}
            if {key: tensor.shape for key, tensor in live.items()} != {key: t.shape for key, t in saved.items()}:
                log.warning("The checkpoint holds the tensors of %s, and no module of this Trainer fits them.", name)
                continue
            self._load(name, saved)
        self._waiting = {}
        self._at_start = {name: self._mark(name) for name in self._owners if name not in self._moving}

    def look_for_changes(self) -> None:
        """Add the companions that have changed since training began to those that are saved. Every rank calls this."""
        if still := [name for name in self._at_start if name not in self._moving]:
            self._moving.update(gather_object([name for name in still if self._mark(name) != self._at_start[name]]))

    def parameters(self) -> _Named:
        return {f"{name}.{key}": tensor for name in self._owners for key, tensor in self._tensors(name).items()}

    def capture(self) -> EntryState:
        moving = {name: self._tensors(name) for name in self._owners if name in self._moving}
        values = {name: {key: tensor.detach() for key, tensor in found.items()} for name, found in moving.items()}
        tree, tensors = encode_tree(values, self.name)
        return EntryState(self.name, self.role, tensors, tree)

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        stored = {name: tensors for name, tensors in saved.value().items() if not plan.skips(self.name, name)}
        optimized = self.optimized
        ready = {name for name in stored if name in optimized or self._can_take(name, stored[name])}
        for name in ready:
            plan.match(f"{self.name}.{name}", stored[name], self._tensors(name))
        waiting = {name: plan.build(name, tensors) for name, tensors in stored.items() if name not in ready}

        def note() -> None:
            self._moving |= ready
            self._waiting, self.restored = waiting, True

        plan.then(self.name, note)

    def _can_take(self, name: str, stored: Mapping[str, StoredTensor]) -> bool:
        live = self._tensors(name) if name in self._owners else {}
        return {key: (tensor.shape, tensor.dtype) for key, tensor in live.items()} == {
            key: (tensor.shape, TORCH_DTYPES.get(tensor.dtype)) for key, tensor in stored.items()
        }

    def _load(self, name: str, saved: Mapping[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for key, tensor in self._tensors(name).items():
                tensor.copy_(saved[key])
        self._moving.add(name)

    def _mark(self, name: str) -> Hashable:
        tensors = self._tensors(name).values()
        return sample_digest(tensors), sum(tensor._version for tensor in tensors if not tensor.is_inference())

    def _optimizer_parameters(self) -> list[torch.Tensor]:
        if self._trainer.is_deepspeed_enabled:  # Its groups hold partitions of the model's master weights.
            return []
        return [parameter for group in self._trainer.optimizer.param_groups for parameter in group["params"]]

    def _tensors(self, name: str) -> _Named:
        """Give a companion's own tensors. They are looked up each time, since a module may replace its buffers."""
        everything = _tensors_of(self._owners[name])
        return {key: everything[key] for key in self._own_names[name] if key in everything}

    def _find(self) -> None:
        """Give each tensor to the first attribute that holds it. A loss often holds the model too."""
        held = [value for value in self._elsewhere if isinstance(value, torch.nn.Module | torch.Tensor)]
        everything = [_tensors_of(value) for value in held]  # This keeps the ids from being used again.
        taken = {id(tensor) for tensors in everything for tensor in tensors.values()}
        taken |= {id(p) for module in held if isinstance(module, torch.nn.Module) for p in module.parameters()}
        known = {id(value) for value in held}
        unnamed = ((f"parameter-{index}", p) for index, p in enumerate(self._optimizer_parameters()))
        self._owners, self._own_names = {}, {}
        for name, value in (*attributes_of(self._trainer), *unnamed):
            value = unwrap(value)
            if isinstance(value, torch.nn.Module | torch.nn.Parameter) and id(value) not in known:
                known.add(id(value))
                tensors = _tensors_of(value)
                if own := [key for key, t in tensors.items() if id(t) not in taken and not unsavable(t)]:
                    self._owners[name], self._own_names[name] = value, own
                    taken |= {id(tensors[key]) for key in own}
        self._moving |= set(self.optimized)

    def warn_if_not_restored(self, location: str) -> None:
        """After a resume, name the trained companions for which the checkpoint had no values."""
        if not self.restored and (lost := self.optimized):
            log.warning(
                "%s does not hold the weights of %s, so those are as the script made them.", location, listed(lost)
            )


def _tensors_of(owner: torch.nn.Module | torch.Tensor) -> _Named:
    if isinstance(owner, torch.Tensor):
        return {"value": owner}
    # Not state_dict(), whose hooks may gather shards or hand out copies.
    bare = BareNames(owner)
    for module in owner.modules():
        if is_instance(module, "torch", "FSDPModule"):  # A forward pass may have left it gathered.
            cast(Any, module).reshard()
    # ZeRO-3 leaves placeholders in a module. Only `extra_state` can save such a one, by way of its engine.
    tensors: _Named = {bare[name]: p for name, p in owner.named_parameters() if not hasattr(p, "ds_id")}
    for path, module in owner.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors[bare[name]] = buffer
    return tensors
