"""All that restpoint knows of FSDP1's private attributes. They are the same in torch 2.6 and 2.13."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from restpoint._engines.flat_ranges import FlatRange, Fragment
from restpoint._errors import CheckpointError
from restpoint._format.tensors import Region, Shape
from restpoint._torch.shards import GlobalTensor
from restpoint._torch.stand_ins import Spread
from restpoint._torch.wrappers import is_instance

_FLAT = "_flat_param"


def is_wrapper(value: object) -> bool:
    return is_instance(value, "torch", "FullyShardedDataParallel")


def is_flattened(parameter: torch.Tensor) -> bool:
    """Tell whether a parameter is one of FSDP1's flat ones, or a view of one."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def unwrapped(module: nn.Module) -> nn.Module:
    return module._fsdp_wrapped_module if is_wrapper(module) else module  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class ParameterShard:
    """This rank's share of one of the model's own parameters."""

    unit: "FlatUnit"
    places: list[tuple[nn.Module, str]]
    """The modules that had the parameter, each with its name there. A tied one has several."""
    shape: Shape
    axes: tuple[int, ...]
    """Its axes in the order of its memory, which is how FSDP1 flattens it."""
    fragment: Fragment
    """Its elements in the flat shard. `parameter` is what an optimizer steps: a view of those, or the whole shard."""

    def weights(self) -> GlobalTensor:
        """Describe the parameter's values."""
        held = self.fragment.parameter
        # An optimizer may have given a view new memory, from which FSDP1 copies back only at the next forward pass.
        is_current = held is not self.unit.flat and held.numel() == self.fragment.length and self.unit.has_views
        described = self.within(held) if is_current else self._range(self.fragment, self.unit.shard())
        described.owner, described.requires_grad = held, held.requires_grad
        return described

    def within(self, tensor: torch.Tensor) -> GlobalTensor:
        """Describe this piece of a tensor that is laid out as the one that the optimizer steps."""
        fragment = self.fragment if self.fragment.parameter is self.unit.flat else self.fragment._replace(offset=0)
        described = self._range(fragment, tensor.detach().as_strided((tensor.numel(),), (1,)))
        described.owner = tensor
        return described

    @property
    def stepped_shape(self) -> Shape:
        """The shape that `fragment.parameter` has in an optimizer step. A forward pass may have left it gathered."""
        if self.fragment.parameter is self.unit.flat:
            return tuple(self.unit.flat.shape)
        return self.shape if self.unit.spread is None else (self.fragment.length,)

    def new_state(self, dtype: torch.dtype) -> torch.Tensor:
        """Return zeros that are laid out as the tensor that the optimizer steps."""
        if self.unit.spread is None:
            return torch.zeros_like(self.fragment.parameter, dtype=dtype, requires_grad=False)
        return torch.zeros(self.stepped_shape, dtype=dtype, device=self.unit.flat.device)

    def _range(self, fragment: Fragment, buffer: torch.Tensor) -> FlatRange:
        return _ShardRange(self, fragment, buffer)


class _ShardRange(FlatRange):
    """A range of a tensor's elements in the order of its memory, which need not be row-major."""

    def __init__(self, piece: ParameterShard, fragment: Fragment, buffer: torch.Tensor) -> None:
        super().__init__(fragment, buffer, piece.unit.spread, False)
        self._ranks, self._flat_shape = piece.unit.ranks, self.shape
        self._replicas_in_sync = self._ranks is None
        self._order = [piece.axes.index(axis) for axis in range(len(piece.axes))]
        if self._order != sorted(self._order):
            self.shape = torch.Size(piece.shape)
            self.values = [values.permute(self._order) for values in self.values]
            self._regions = [Region(*(tuple(side[at] for at in self._order) for side in box)) for box in self._regions]

    def gather(self) -> torch.Tensor:
        return super().gather().view(self._flat_shape).permute(self._order)


class FlatUnit:
    """The flat parameter of one FSDP1 wrapper."""

    def __init__(self, entry: str, wrapper: Any) -> None:
        self._entry, self._wrapper, self._handle = entry, wrapper, wrapper._handle
        self.flat = flat = self._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise CheckpointError(
                f"state[{entry!r}] cannot be saved: restpoint does not support FSDP1 over tensor parallelism. "
                "Use FSDP2 (fully_shard) there."
            )
        is_sharded, group = self._handle.uses_sharded_strategy, self._handle.process_group
        self.spread = Spread(group, wrapper.compute_device) if is_sharded else None
        replicas = getattr(wrapper, "_inter_node_pg", None)
        is_everywhere = group.size() * (replicas.size() if replicas else 1) == dist.get_world_size()
        holders = sorted(dist.get_process_group_ranks(group)) if is_sharded else [dist.get_rank()]
        self.ranks = None if is_everywhere else tuple(holders)
        self.pieces = [self._piece(index) for index in range(flat._num_params)]

    @property
    def has_views(self) -> bool:
        """Whether the model's own parameters show the shard, and not what a forward pass has gathered."""
        return not self._handle._skipped_use_sharded_views

    def shard(self) -> torch.Tensor:
        return self.flat.detach()  # type: ignore[no-any-return]

    def require_idle(self) -> None:
        if self._handle._training_state.name == "SUMMON_FULL_PARAMS" or self.flat.shape != self.flat._sharded_size:
            raise CheckpointError(
                f"state[{self._entry!r}] is gathered, as in FSDP1's summon_full_params or in the middle of a pass. "
                "Save and restore between steps."
            )

    def drop_gathered(self) -> None:
        """Free what a forward pass without a backward pass has left gathered, which the next would use again."""
        from torch.distributed.fsdp._runtime_utils import _reshard

        has_run = hasattr(self.flat, "_local_shard")
        if has_run and self.spread is not None and not self._handle.needs_unshard():
            _reshard(self._wrapper, self._handle, True)

    def update_offloaded(self) -> None:
        """Fill the pinned copy that CPU offload makes of the shard, if FSDP1 has yet to switch to it."""
        kept = getattr(self.flat, "_local_shard", self.flat)
        if kept.data_ptr() != self.flat.data_ptr():
            kept.copy_(self.shard())

    def _piece(self, index: int) -> ParameterShard:
        flat = self.flat
        name, module, _ = flat._param_infos[index]
        ties = (tie for tie in flat._shared_param_infos if tie.prim_module is module and tie.prim_param_name == name)
        places = [(module, name), *((tie.module, tie.param_name) for tie in ties)]
        shape, strides = tuple(flat._shapes[index]), flat._strides[index]
        axes = list(range(len(shape)))
        if not flat._contiguities[index]:
            axes.sort(key=lambda axis: -strides[axis])
        held = flat if flat._params is None else flat._params[index]
        inside, offset, length, start, _ = flat._shard_param_infos[index]
        place = (start, offset, length) if inside else (0, 0, 0)
        return ParameterShard(
            self, places, shape, tuple(axes), Fragment(held, tuple(shape[axis] for axis in axes), *place)
        )


def units_in(entry: str, root: nn.Module) -> list[FlatUnit]:
    """Find the flat parameters of all wrappers in a module."""
    try:
        return [FlatUnit(entry, part) for part in root.modules() if is_wrapper(part) and part._handle is not None]
    except AttributeError as error:
        raise CheckpointError(
            f"state[{entry!r}] cannot be saved: FSDP1 in torch {torch.__version__} is not built as restpoint knows it "
            f"({error}). Upgrade restpoint, or use FSDP2 (fully_shard)."
        ) from error


def casts_buffers(root: nn.Module) -> bool:
    """Tell whether FSDP1 gives the buffers another dtype at the first forward pass."""
    precisions: list[Any] = [part.mixed_precision for part in root.modules() if is_wrapper(part)]
    return any(precision.buffer_dtype is not None for precision in precisions)


@contextmanager
def without_fsdp(root: nn.Module, parameters: dict[nn.Module, dict[str, nn.Parameter]]) -> Iterator[None]:
    """Take the wrappers out of a module for a while, and give its submodules these in place of the flat parameters."""
    before: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for module in list(root.modules()):
            if is_wrapper(module):
                continue
            attributes, own = vars(module), parameters.get(module, {})
            changes: dict[str, Any] = {}
            if own or _FLAT in module._parameters:
                changes["_parameters"] = {n: p for n, p in module._parameters.items() if n != _FLAT} | own
            if any(is_wrapper(child) for child in module._modules.values()):
                children = module._modules.items()
                changes["_modules"] = {name: None if child is None else unwrapped(child) for name, child in children}
            # Between passes, FSDP1 may leave plain attributes where the parameters were.
            before.append((attributes, {key: attributes.pop(key) for key in (*changes, *own) if key in attributes}))
            attributes.update(changes)
        yield
    finally:
        for attributes, originals in before:
            attributes.update(originals)
