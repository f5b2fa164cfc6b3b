"""Cuts the optimizer state of flat partitions into that of their parameters, and joins it again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from restpoint._engines.deepspeed.internals import algorithm_of
from restpoint._engines.deepspeed.partitions import Partition
from restpoint._engines.flat_ranges import Fragment
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._state.growing import is_moment
from restpoint._state.optimizer_forms import libraries_of
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import TORCH_DTYPES, advise_huge_pages

BY_RANK = "restpoint.partitions"
"""The key of state that has no value for each element, such as quantised blocks. Each rank keeps its own as it is."""

Labels = Mapping[int, str]
"""The name of each parameter in a checkpoint, by its id."""


def state_by_name(partitions: Iterable[Partition], labels: Labels) -> dict[str, dict[Any, Any]] | None:
    """Return the state of each parameter, as views of its partition's. None if some state cannot be cut so."""
    state: dict[str, dict[Any, Any]] = {}
    for partition in partitions:
        names = [labels[id(fragment.parameter)] for fragment in partition.fragments]
        for key, value in partition.optimizer.state.get(partition.masters, {}).items():
            values: Iterable[Any]
            if not partition.is_flat or isinstance(value, int | float | str | None):
                values = [value] * len(names)
            elif type(value) is not torch.Tensor or value.shape not in ((), partition.masters.shape):
                return None
            elif value.ndim:
                values = [partition.view(fragment, value) for fragment in partition.fragments]
            else:  # A plain optimizer would count each step many times over in a tensor that its parameters share.
                values = value.repeat(len(names)).unbind()
            for name, its in zip(names, values, strict=True):
                state.setdefault(name, {})[key] = its
    return state


def layout_of_partition(partition: Partition, labels: Labels) -> list[Any]:
    """Describe which elements a partition holds, in plain values."""
    places = [[labels[id(one.parameter)], one.start, one.offset, one.length] for one in partition.fragments]
    return [partition.masters.numel(), *places]


class PartitionLoad:
    """The optimizer state of one partition, on its way from a checkpoint. Only `install` changes the optimizer."""

    def __init__(self, entry: str, partition: Partition, labels: Labels, plan: RestorePlan) -> None:
        self._entry, self._partition, self._plan = entry, partition, plan
        self._fragments = {labels[id(fragment.parameter)]: fragment for fragment in partition.fragments}
        self.layout = layout_of_partition(partition, labels)
        self._fields: dict[Any, Any] = {}
        self._shared: dict[str, dict[Any, Any]] = {}
        """Each parameter's values of the fields that the partition has only once, such as the step."""
        self._saved: dict[str, dict[Any, Any]] = {}

    def plan_as_it_is(self, saved: Mapping[Any, Any], label: str | None = None) -> None:
        """Plan to load state that was saved for this very tensor."""
        libraries = libraries_of(self._partition.optimizer)
        like = self._partition.masters.detach()
        self._fields = self._plan.build(label or self._entry, dict(saved), like=like, libraries=libraries)

    def plan_by_name(self, state: dict[str, Any]) -> None:
        """Plan to join the state of the partition's parameters. What it will not hold is taken out of `state`."""
        self._saved = {name: dict(state[name]) for name in self._fragments if state.get(name)}
        state.update(self._saved)
        if not self._partition.is_flat:
            for name, fields in self._saved.items():
                self.plan_as_it_is(fields, f"{self._entry}.{name}")
            return
        self._shared = {name: {} for name in self._saved}
        for key in dict.fromkeys(key for fields in self._saved.values() for key in fields):
            values = {name: fields[key] for name, fields in self._saved.items() if key in fields}
            if self._is_elementwise(key, values):
                self._fields[key] = self._joined(key, values)
            elif odd := [name for name, value in values.items() if not _is_single(value)]:
                self._plan.mismatch(
                    f"{self._entry}: the {key} of {listed(odd)} has not one value for each element, so it cannot go "
                    "into DeepSpeed's flat partitions"
                )
            else:
                for name, value in values.items():
                    like = self._partition.masters.detach()
                    self._shared[name][key] = self._plan.build(f"{self._entry}.{name}.{key}", value, like=like)
        if self._saved and (fresh := [name for name in self._fragments if name not in self._saved]):
            self._plan.note(
                f"{self._entry} starts {listed(fresh)} with moments of zero, but not at step 0: DeepSpeed counts "
                "steps once for all parameters of a partition."
            )

    def install(self) -> None:
        """Give the optimizer the state, once its tensors are filled."""
        optimizer, masters = self._partition.optimizer, self._partition.masters
        fields = self._fields | self._chosen()
        # In the saved order, so that later checkpoints are laid out as an unbroken run's.
        fields = {key: fields[key] for its in self._saved.values() for key in its if key in fields} | fields
        if "step" in fields:
            fields["step"] = _as_counted(fields["step"], optimizer, self._partition)
        if fields:
            optimizer.state[masters] = fields
        else:
            optimizer.state.pop(masters, None)

    def _is_elementwise(self, key: Any, values: Mapping[str, Any]) -> bool:
        shapes = [(getattr(value, "shape", None), self._fragments[name].shape) for name, value in values.items()]
        # Only its name tells the moment of a scalar parameter from a counter.
        return all(there == here for there, here in shapes) and (any(here for _, here in shapes) or is_moment(key))

    def _joined(self, key: Any, values: Mapping[str, StoredTensor]) -> torch.Tensor:
        """Return the buffer that will hold one field of all the parameters."""
        partition, masters = self._partition, self._partition.masters
        dtype = TORCH_DTYPES[next(iter(values.values())).dtype]
        own = partition.optimizer.state.get(masters, {}).get(key)
        # torch's optimizers want moments in the masters' dtype. DeepSpeed's may have been told to keep smaller ones.
        if dtype.is_floating_point and not algorithm_of(partition.optimizer) and is_moment(key):
            dtype = masters.dtype
        if type(own) is torch.Tensor and (own.shape, own.dtype) == (masters.shape, dtype):
            buffer = own  # A device may have no room for a second one.
        else:
            buffer = torch.empty_like(masters, dtype=dtype, requires_grad=False)
            advise_huge_pages(buffer)
        with self._plan.any_precision():
            for name, stored in values.items():
                self._plan.fill(f"{self._entry}.{name}.{key}", stored, partition.view(self._fragments[name], buffer))
        filled = [self._fragments[name] for name in values]
        self._plan.then(self._entry, lambda: _zero_between(buffer, filled))
        return buffer

    def _chosen(self) -> dict[Any, Any]:
        """Take the shared fields from the parameter that has had most steps, and note those that had others."""
        if not self._shared:
            return {}
        plain = {name: {key: _number(value) for key, value in its.items()} for name, its in self._shared.items()}
        first = max(plain, key=lambda name: plain[name].get("step") or 0)
        if others := [name for name in plain if repr(plain[name]) != repr(plain[first])]:
            self._plan.note(
                f"{self._entry}: {listed(others)} had another {listed(map(str, plain[first]))} than {first}. DeepSpeed "
                "keeps that once for all parameters of a partition, so they take its value."
            )
        for name in others:
            for key in plain[name]:
                del self._saved[name][key]
        return self._shared[first]


def _is_single(value: object) -> bool:
    return not value.shape if isinstance(value, StoredTensor) else isinstance(value, int | float | str | None)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _as_counted(step: Any, optimizer: torch.optim.Optimizer, partition: Partition) -> Any:
    """Put a step in the form that this optimizer counts in, if the one that saved it used the other."""
    if algorithm_of(optimizer):
        return int(step)
    if not type(optimizer).__module__.startswith("torch.optim."):
        return step
    group = optimizer.param_groups[partition.group]
    device = partition.masters.device if group.get("fused") or group.get("capturable") else "cpu"
    return torch.as_tensor(step if isinstance(step, torch.Tensor) else float(step)).to(device)


def _zero_between(buffer: torch.Tensor, filled: Iterable[Fragment]) -> None:
    """Set the padding to zero, and the elements of the parameters that have no state."""
    reached = 0
    for offset, length in sorted((one.offset, one.length) for one in filled if one.length):
        if offset > reached:
            buffer[reached:offset] = 0
        reached = offset + length
    buffer[reached:] = 0
