"""Everything that restpoint knows of DeepSpeed's attributes. Most are private, and no other module uses any."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from restpoint._engines.deepspeed.partitions import Partition
from restpoint._engines.flat_ranges import Fragment
from restpoint._errors import CheckpointError
from restpoint._tested import TESTED, warn_if_untested
from restpoint._torch.stand_ins import Spread
from restpoint._torch.wrappers import is_instance, unwrap

_ZERO_1_2 = "DeepSpeedZeroOptimizer"
_ZERO_1_BF16 = "BF16_Optimizer"
_ZERO_3 = "DeepSpeedZeroOptimizer_Stage3"
_FUSED = "FP16_Optimizer"
_UNFUSED = "FP16_UnfusedOptimizer"
_WITHOUT_OPTIMIZER = ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")
# The attributes that hold each group's parameters, their joined working copies, and this rank's masters.
_GROUPS = {
    _ZERO_1_2: ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    _ZERO_1_BF16: ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    _FUSED: ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
# What only a restore calls. It is looked for at the start, so that no run writes checkpoints that it cannot load.
_METHODS = {
    _ZERO_1_2: ("update_lp_params", "_lazy_init_hp_params_optimizer_state", "_hp_optimizer_states_linked"),
    _ZERO_1_BF16: ("update_lp_params", "_lazy_init_hp_params_optimizer_state", "_hp_optimizer_states_linked"),
    _ZERO_3: ("checkpoint_event_prologue", "checkpoint_event_epilogue", "fp16_partitioned_groups_flat"),
}
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_NEGLIGIBLE_POWER = 1e-9
"""One minus a smaller number is one, in float32."""
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _relying_on_attributes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            raise _changed(str(error)) from error

    return guarded


def _installed() -> str:
    return str(sys.modules["deepspeed"].__version__)


def _changed(what: str) -> CheckpointError:
    return CheckpointError(
        f"DeepSpeed {_installed()} has lost or changed something that restpoint builds on: {what}. restpoint is "
        f"tested with DeepSpeed {TESTED['deepspeed']}: install that, or a newer restpoint."
    )


def is_engine(value: object) -> bool:
    """Tell whether a value is what `deepspeed.initialize` returns first."""
    return is_instance(value, "deepspeed", "DeepSpeedEngine")


def has_masters_elsewhere(module: torch.nn.Module) -> bool:
    """Tell whether ZeRO-1 or ZeRO-2 trains master copies of a module's parameters."""
    return "deepspeed" in sys.modules and any(hasattr(parameter, "_hp_mapping") for parameter in module.parameters())


def algorithm_of(optimizer: Any) -> str | None:
    """Name torch's optimizer that one of DeepSpeed's compiled Adams is equal to. Those count steps in an int."""
    is_adam = any(is_instance(optimizer, "deepspeed", name) for name in ("DeepSpeedCPUAdam", "FusedAdam"))
    if not is_adam or not all(group.get("bias_correction", True) for group in optimizer.param_groups):
        return None
    return "AdamW" if optimizer.adam_w_mode else "Adam"


class EngineInternals:
    """The tensors and counters of one engine. Making it raises CheckpointError for what restpoint cannot save."""

    @_relying_on_attributes
    def __init__(self, name: str, engine: Any) -> None:
        self._name, self._engine, self._wrapper = name, engine, engine.optimizer
        self._kind = type(self._wrapper).__name__
        self.module: torch.nn.Module = engine.module
        if feature := next(self._unsupported(), None):
            raise CheckpointError(
                f"state[{name!r}] cannot be saved: restpoint does not support DeepSpeed's {feature}. "
                "Use DeepSpeed's own save_checkpoint with that."
            )
        for attribute in _METHODS.get(self._kind, ()):
            getattr(self._wrapper, attribute)
        self.require_resident()
        self.has_masters = self._kind in (*_GROUPS, _ZERO_3, _UNFUSED)
        """Whether the optimizer steps tensors of its own. If not, it is a plain one that steps the parameters."""
        self.is_partitioned = self._kind in (_ZERO_1_2, _ZERO_1_BF16, _ZERO_3)
        self.optimizer: torch.optim.Optimizer | None = None
        """The torch optimizer inside DeepSpeed's."""
        if self._kind not in _WITHOUT_OPTIMIZER:
            self.optimizer = self._wrapper.optimizer if self.has_masters else self._wrapper
        self.partitions = list(self._partitions())
        self.counters()
        warn_if_untested("deepspeed", _installed(), "`restpoint drill` shows whether your job resumes exactly with it.")

    @property
    def scheduler(self) -> Any:
        """The scheduler that the engine steps, or None."""
        return self._engine.lr_scheduler

    @property
    def steps(self) -> int:
        return int(self._engine.global_steps)

    def is_its_optimizer(self, value: object) -> bool:
        """Tell whether a value is the engine's optimizer, as the script made it or inside any wrapper."""
        if self.optimizer is None:
            return False
        return any(unwrap(value) is one for one in (self._wrapper, self.optimizer, self._engine.basic_optimizer))

    def require_resident(self) -> None:
        """Raise CheckpointError if `offload_states` has taken tensors away."""
        if getattr(self._wrapper, "offloaded_states", None):
            raise CheckpointError(f"state[{self._name!r}] has offloaded its states. Call reload_states() first.")

    @_relying_on_attributes
    def frozen_shards(self) -> list[tuple[Fragment, torch.Tensor, Spread | None]]:
        """List the parameters that ZeRO-3 has partitioned and does not train, each with this rank's buffer."""
        trained = {id(fragment.parameter) for partition in self.partitions for fragment in partition.fragments}
        frozen: list[Any] = [p for p in self.module.parameters() if hasattr(p, "ds_id") and id(p) not in trained]
        return [(_zero3_fragment(p, 0), p.ds_tensor, self._spread(p.ds_process_group)) for p in frozen]

    @_relying_on_attributes
    def working_copy(self, number: int) -> torch.Tensor | None:
        """Return the values that a forward pass uses, laid out as a partition's masters. None if that is not flat."""
        partition = self.partitions[number]
        if self._kind == _ZERO_3:
            working: torch.Tensor = self._wrapper.fp16_partitioned_groups_flat[number]
        elif self._kind in _GROUPS:
            size, spread = partition.masters.numel(), partition.spread
            first = size * dist.get_rank(spread.group) if spread else 0
            working = getattr(self._wrapper, _GROUPS[self._kind][1])[number][first : first + size]
        else:
            return None
        return working.detach()

    @_relying_on_attributes
    def working_fragment(self, fragment: Fragment) -> torch.Tensor:
        """Return a fragment's working copy by way of its parameter, and so without our offsets into any buffer."""
        parameter: Any = fragment.parameter
        values: torch.Tensor = getattr(parameter, "ds_tensor", parameter).detach().reshape(-1)
        first = 0 if hasattr(parameter, "ds_tensor") else fragment.start
        return values[first : first + fragment.length]

    @_relying_on_attributes
    @torch.no_grad()
    def refresh_working_copy(self) -> None:
        """Derive the weights that a forward pass uses from the masters, as a step does. This is a collective."""
        wrapper = self._wrapper
        if self._kind in (_ZERO_1_2, _ZERO_1_BF16):
            return wrapper.update_lp_params()  # type: ignore[no-any-return]
        # ZeRO-3 keeps some parameters gathered, and would go on using those.
        if self._kind == _ZERO_3:
            wrapper.checkpoint_event_prologue()
        elif self._kind == "DeepSpeedZeRoOffload":
            wrapper.partition_all_parameters()
        for number, partition in enumerate(self.partitions):
            working = self.working_copy(number)
            (partition.fragments[0].parameter if working is None else working).copy_(partition.masters)
        if self._kind == _ZERO_3:
            wrapper.checkpoint_event_epilogue()
        return None

    @_relying_on_attributes
    def link_optimizer_state(self) -> None:
        """Let `safe_get_full_optimizer_state` and its kin find new state tensors."""
        if self._kind in (_ZERO_1_2, _ZERO_1_BF16):
            self._wrapper._hp_optimizer_states_linked = False
            if any(self._wrapper.optimizer.state.values()):
                self._wrapper._lazy_init_hp_params_optimizer_state()

    @_relying_on_attributes
    def replay_bias_correction(self) -> None:
        """Give DeepSpeedCPUAdam's kernel the powers of the betas that it would have after the restored steps.

        It multiplies those up step by step. After a jump it calls `pow`, which rounds differently.
        """
        optimizer: Any = self.optimizer
        if not is_instance(optimizer, "deepspeed", "DeepSpeedCPUAdam"):
            return
        steps = max((int(fields.get("step", 0)) for fields in optimizer.state.values()), default=0)
        betas = optimizer.param_groups[-1]["betas"]
        if max(betas) ** steps > _NEGLIGIBLE_POWER:
            scratch = [torch.zeros(1, device="cpu") for _ in range(4)]
            for step in range(1, steps + 1):
                optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, True, *scratch)

    @_relying_on_attributes
    def is_accumulating(self) -> bool:
        """Tell whether the engine holds gradients that no optimizer step has used yet."""
        engine = self._engine
        if engine._is_gradient_accumulation_boundary is not None:  # The script decides, as Accelerate does.
            return not engine._is_gradient_accumulation_boundary
        counts = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        return bool(counts and engine.micro_steps % engine.gradient_accumulation_steps())

    @_relying_on_attributes
    def counters(self) -> dict[str, Any]:
        """Return the engine's counts of steps and its loss scale, as JSON."""
        engine = self._engine
        counters = {name: int(getattr(engine, name)) for name in (*_COUNTERS, "micro_steps")}
        found: dict[str, Any] = counters | {"accumulation_steps": engine.gradient_accumulation_steps()}
        if (scaler := self._loss_scaler()) is not None:
            found["loss_scaler"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
        if (scaler := self._grad_scaler()) is not None:
            found["grad_scaler"] = scaler.state_dict()
        return found

    @_relying_on_attributes
    def load_counters(self, saved: Mapping[str, Any]) -> None:
        """Set those of the counters that a checkpoint has."""
        engine = self._engine
        for name in saved.keys() & set(_COUNTERS):
            setattr(engine, name, saved[name])
        accumulation = engine.gradient_accumulation_steps()
        is_same = saved.get("accumulation_steps") == accumulation
        engine.micro_steps = saved["micro_steps"] if is_same else engine.global_steps * accumulation
        if (scaler := self._loss_scaler()) is not None and "cur_iter" in saved.get("loss_scaler", {}):
            for name in saved["loss_scaler"].keys() & set(_LOSS_SCALE):
                setattr(scaler, name, saved["loss_scaler"][name])
        if (scaler := self._grad_scaler()) is not None and saved.get("grad_scaler"):
            scaler.load_state_dict(saved["grad_scaler"])

    def _loss_scaler(self) -> Any:
        """Return the object that holds a dynamic loss scale. A static one is the config's, and is not state."""
        if self._kind in (_FUSED, _UNFUSED):
            return config if (config := self._wrapper.loss_scale_config).dynamic_loss_scale else None
        is_dynamic = self._kind in (_ZERO_1_2, _ZERO_3) and self._wrapper.dynamic_loss_scale
        return self._wrapper.loss_scaler if is_dynamic else None

    def _grad_scaler(self) -> Any:
        """Return the GradScaler of a config with `torch_autocast` in float16, or None."""
        own = getattr(self._engine, "torch_autocast_z0_gradscaler", None)
        return own or getattr(self._wrapper, "torch_autocast_gradscaler", None)

    def _unsupported(self) -> Iterator[str]:
        engine, wrapper = self._engine, self._wrapper
        if engine.pipeline_parallelism:
            yield "pipeline parallelism"
        if engine.has_moe_layers:
            yield "mixture of experts"
        # Sequence parallelism presents its ranks as model-parallel ones, though all hold the same weights.
        if engine.autotp_size() > 1 or engine.mp_world_size > engine.sequence_parallel_size:
            yield "tensor parallelism"
        offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
        if any(offload is not None and offload.device == "nvme" for offload in offloads):
            yield "offload to NVMe"
        if engine.zero_quantized_nontrainable_weights():
            yield "zero_quantized_nontrainable_weights"
        is_known = self._kind in (*_GROUPS, _ZERO_3, _UNFUSED, *_WITHOUT_OPTIMIZER)
        if not is_known and (wrapper is not engine.basic_optimizer or engine.zero_optimization()):
            yield self._kind
        groups = engine.basic_optimizer.param_groups if engine.basic_optimizer else ()
        if engine.zero_optimization() and any(group.get("use_muon") for group in groups):
            yield "Muon under ZeRO"

    def _spread(self, group: Any) -> Spread | None:
        return Spread(group, self._engine.device) if dist.get_world_size(group) > 1 else None

    def _partitions(self) -> Iterator[Partition]:
        wrapper = self._wrapper
        if self._kind == _ZERO_3:
            pairs = zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
            for number, (parameters, masters) in enumerate(pairs):
                fragments, offset = [], 0
                for parameter in parameters:
                    fragments.append(_zero3_fragment(parameter, offset))
                    offset += parameter.ds_tensor.ds_numel
                if offset != masters.numel():
                    raise _changed("a partition's size is not the sum of its parameters' shares")
                # With a partial offload, a second optimizer steps the partitions that stay on the device.
                optimizer = wrapper._sub_group_optimizer(number) if wrapper.offload_optimizer else wrapper.optimizer
                spread = self._spread(parameters[0].ds_process_group)
                yield Partition(masters, fragments, wrapper.sub_group_to_group_id[number], optimizer, spread)
        elif self._kind == _UNFUSED:
            for number, (parameters, copies) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
                for parameter, masters in zip(parameters, copies, strict=True):
                    whole = Fragment(parameter, tuple(parameter.shape), 0, 0, parameter.numel())
                    yield Partition(masters, [whole], number, wrapper.optimizer, None, is_flat=False)
        elif self._kind in _GROUPS:
            groups = zip(*(getattr(wrapper, attribute) for attribute in _GROUPS[self._kind]), strict=True)
            for number, (parameters, joined, masters) in enumerate(groups):
                spread = None if self._kind == _FUSED else self._spread(wrapper.real_dp_process_group[number])
                first = masters.numel() * dist.get_rank(spread.group) if spread else 0
                fragments = [_joined_fragment(parameter, joined, first, masters.numel()) for parameter in parameters]
                yield Partition(masters, fragments, number, wrapper.optimizer, spread)


def _zero3_fragment(parameter: Any, offset: int) -> Fragment:
    """Find this rank's share of a parameter that ZeRO-3 has cut into equal parts, with padding at the end."""
    share, count = parameter.ds_tensor.ds_numel, parameter.ds_numel
    start = min(count, share * dist.get_rank(parameter.ds_process_group))
    return Fragment(parameter, tuple(parameter.ds_shape), start, offset, min(share, count - start))


def _joined_fragment(parameter: torch.Tensor, joined: torch.Tensor, first: int, size: int) -> Fragment:
    """Find what a range of a group's joined parameters has of one of them.

    The parameter is a view of `joined`, and its address tells where it lies. DeepSpeed's own record of that,
    `_hp_mapping`, is wrong with round_robin_gradients.
    """
    place, count = (parameter.data_ptr() - joined.data_ptr()) // joined.element_size(), parameter.numel()
    if not (0 <= place <= joined.numel() - count and parameter.is_contiguous() and parameter.dtype == joined.dtype):
        raise CheckpointError(
            f"A parameter of shape {list(parameter.shape)} is no longer in the buffer that DeepSpeed trains. Do not "
            "move, cast or replace parameters after deepspeed.initialize. If the script does not, use DeepSpeed "
            f"{TESTED['deepspeed']}, with which restpoint is tested."
        )
    start, stop = max(place, first), min(place + count, first + size)
    if start >= stop:
        return Fragment(parameter, tuple(parameter.shape), 0, 0, 0)
    return Fragment(parameter, tuple(parameter.shape), start - place, start - first, stop - start)
