"""One of DeepSpeed's saves as the entries that a plain model, its optimizer and its scheduler would have."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from restpoint._errors import CheckpointError, DamagedError, UnsupportedError
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.containers import TorchSaveShards
from restpoint._foreign.contents import entry_of_any, state_entry, unwrapped
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.deepspeed.files import ANY_FILE, TagFiles
from restpoint._foreign.formats.deepspeed.unsharded import NamedMasters, named_masters
from restpoint._foreign.formats.deepspeed.zero import ZeroShards
from restpoint._foreign.masters import beside_consolidated, is_placeholder, sharded_weights
from restpoint._foreign.pickle.rebuild import Placeholder, Unreadable
from restpoint._foreign.values import count_in, number_in
from restpoint._format.tensors import StoredTensor
from restpoint._log import log

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_ENGINE_KEYS = (
    *_COUNTERS,
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "ds_config"),
    *("frozen_param_shapes", "frozen_param_fragments", "dp_world_size", "mp_world_size", "ds_version"),
    *("sparse_tensor_module_names", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
)
"""What the engine writes into a model file. The rest is the script's `client_state`."""


class Tag(TorchSaveShards):
    """The save in the sub-folder `at`, or in the folder itself. Making one reads nothing."""

    def __init__(self, folder: Folder, at: str = "") -> None:
        super().__init__(folder)
        self.files = TagFiles(folder, at)

    @cached_property
    def file_keys(self) -> Sequence[str]:
        with suppress(UnsupportedError):  # Its files are then named as not checked.
            with suppress(DamagedError):  # `check_structure` reports it.
                return [*self.files.model_keys, *self.files.shard_keys]
            return self.folder.matching(ANY_FILE, self.files.at)
        return []

    def check_structure(self) -> None:
        with suppress(UnsupportedError):  # It is no damage, and asking for its entries raises it.
            self.check_finished()
            with self.files.known_layout():
                if self.files.is_zero:
                    self._zero.check()

    def check_finished(self) -> None:
        """Raise DamagedError if the file of any rank is missing."""
        _ = self.files.model_keys, self.files.shard_keys

    def accounted_for(self) -> Iterable[Any]:
        files = self.files
        state = files.model_state
        yield from (state.get(key) for key in ("module", "frozen_param_fragments"))
        yield from (files.dict_in(key) for key in files.model_keys[1:])
        shards = [files.shard_state(key) for key in files.shard_keys]
        for shard in shards:
            yield from (shard.get(key) for key in ("fp32_flat_groups", "single_partition_of_fp32_groups"))
        with suppress(UnsupportedError), files.known_layout():  # What is refused counts as not read.
            if self._unsharded or (shards and self._optimizer_state):
                yield state.get("optimizer"), shards

    @property
    def step(self) -> int | None:
        return count_in(self.files.model_state.get("global_steps"))

    @property
    def has_only_working_copy(self) -> bool:
        """Whether all shards of stage 1 or 2 are gone, which leaves the model file's 16-bit weights."""
        return self.files.is_zero and not (self.files.is_stage_3 or self.files.present_shards)

    @property
    def details(self) -> dict[str, Any]:
        """What the save says of its engine, for `show`."""
        state = self.files.model_state
        settings = state["ds_config"].get("zero_optimization") if isinstance(state.get("ds_config"), dict) else None
        stage = count_in(settings.get("stage")) if isinstance(settings, dict) else None
        known = {"zero_stage": stage or 0, "ranks": self.files.ranks, "deepspeed": state.get("ds_version")}
        return {name: value for name, value in known.items() if isinstance(value, int | str)} | self._counters

    @property
    def _counters(self) -> dict[str, int]:
        return {name: count for name in _COUNTERS if (count := count_in(self.files.model_state.get(name))) is not None}

    def entries(self, name: str, consolidated: ForeignEntry | None = None) -> list[ForeignEntry]:
        """Give the weights under `name`, and the training state.

        A `consolidated` model stays the default, and can be read even if the shards cannot.
        """
        try:
            with self.files.known_layout():
                return [*self._weights(name, consolidated), *self._training_state(), *self._client_state()]
        except (DamagedError, UnsupportedError) as error:
            if consolidated is None or is_placeholder(consolidated):
                raise
            # A resume must meet the error, and not take the optimizer for one that was never saved.
            return [consolidated, ForeignEntry("optimizer", "optimizer", value=partial(_raise, error))]

    @cached_property
    def _zero(self) -> ZeroShards:
        return ZeroShards(self.files)

    @cached_property
    def _unsharded(self) -> NamedMasters | None:
        """The masters of stage 0, if it has any and they can be named."""
        saved = self.files.model_state.get("optimizer")
        if self.files.is_zero or not isinstance(saved, dict) or not saved.keys() & {"fp32_groups", "fp32_groups_flat"}:
            return None
        module, buffers = self.files.model_state["module"], set(self.files.model_state.get("buffer_names") or ())
        tensors = ((name, t) for name, t in module.items() if isinstance(t, StoredTensor) and name not in buffers)
        names: dict[StoredTensor, str] = {}
        for name, tensor in tensors:
            if tensor.count and tensor.dtype.kind == "float":
                names.setdefault(tensor, name)
        if (found := named_masters(saved, {name: tensor for tensor, name in names.items()})) is None:
            self._warn_of_working_copy("does not name its masters, and their values do not tell which is which")
        return found

    def _warn_of_working_copy(self, cause: str) -> None:
        where = self.folder.store.locate(self.files.model_key)
        log.warning("%s %s. The weights are the working copy, which is rounded if it has 16 bits.", where, cause)

    def _weights(self, name: str, consolidated: ForeignEntry | None) -> Iterator[ForeignEntry]:
        masters, frozen = self._unsharded.masters if self._unsharded else {}, {}
        if self.has_only_working_copy and consolidated is None:
            self._warn_of_working_copy("has lost the optimizer's shards, which hold the masters")
        elif self.files.is_zero:
            self.check_finished()
            masters, frozen = self._zero.masters(), self._zero.frozen()
        if consolidated is not None and not masters:
            yield consolidated
            return
        entry = sharded_weights(self.folder, "", name, self._state_dict(masters | frozen), self)
        working = {t.dtype for t in self.files.model_state["module"].values() if isinstance(t, StoredTensor)}
        if masters and any(dtype.kind == "float" and dtype.size == 2 for dtype in working):
            entry.details["mixed_precision"] = True
        yield from beside_consolidated(consolidated, entry, set(masters.values()))

    def _state_dict(self, whole: Mapping[str, StoredTensor]) -> dict[str, Any]:
        """Put the `whole` parameters in the place of their working copies, under each of their tied names."""
        saved, is_stage_3 = self.files.model_state, self.files.is_stage_3
        module, buffers = saved["module"], set(saved.get("buffer_names") or ())
        aliases = dict(saved.get("shared_params") or {})
        # DeepSpeed's list of ties misses a module that has two names. Their tensors lie in one place in the file.
        holders = defaultdict(list)
        for name in whole.keys() & module.keys():
            holders[_place_of(module[name])].append(name)
        state: dict[str, Any] = {}
        for name, value in module.items():
            if not isinstance(value, StoredTensor) or name in buffers:
                state[name] = value
                continue
            is_hollow = is_stage_3 and not value.count
            twins = holders.get(_place_of(value), ()) if value.count or is_hollow else ()
            source = aliases.get(name, name) if value.count or is_hollow else name
            source = twins[0] if source not in whole and len(twins) == 1 else source
            if source in whole:
                if not is_stage_3 and whole[source].shape != value.shape:
                    raise self.folder.damaged(self.files.model_key, f"gives {name} two different shapes")
                state[name] = whole[source]
            elif source in module:  # Otherwise it is tied to a frozen parameter that was left out.
                state[name] = Unreadable("DeepSpeed did not save its values") if is_hollow else value
        return state | {name: tensor for name, tensor in whole.items() if name not in module}

    def _training_state(self) -> Iterator[ForeignEntry]:
        saved = self.files.model_state
        wrapper = self._zero.first if self.files.present_shards else saved.get("optimizer")
        if isinstance(wrapper, dict) and (not self.files.is_zero or self._zero.has_optimizer_state):
            scale = scaler.fields if isinstance(scaler := wrapper.get("loss_scaler"), Placeholder) else wrapper
            numbers = {key: number for key in _LOSS_SCALE if (number := number_in(scale.get(key))) is not None}
            entry = state_entry("optimizer", "optimizer", lambda: self._optimizer_state, [self])
            entry.details["deepspeed"] = self._counters | ({"loss_scaler": numbers} if numbers else {})
            if "param_groups" not in wrapper:
                entry.details["trained_only"] = True
            yield entry
            if wrapper.get("dynamic_loss_scale") and scale.get("scale_window"):
                yield state_entry("scaler", "scaler", partial(dict, _as_grad_scaler(scale)), [self])
        if saved.get("lr_scheduler") is not None:
            yield state_entry("scheduler", "scheduler", partial(saved.get, "lr_scheduler"), [self])

    @cached_property
    def _optimizer_state(self) -> Any:
        """The optimizer's state by the names of the weights. Stage 0 in float32 has only torch's indices."""
        saved = self.files.model_state
        with self.files.known_layout():
            if self.files.is_zero:
                inner = self._zero.optimizer_state()
            elif self._unsharded:
                inner = self._unsharded.optimizer_state
            elif "fp32_groups_flat" in saved["optimizer"]:
                raise self.files.unsupported("fused 16-bit optimizer, on parameters that cannot be told apart")
            else:
                return saved["optimizer"].get("optimizer_state_dict", saved["optimizer"])
            bare = _bare_names(saved["module"])
            state: dict[str, Any] = {}
            for group in inner["param_groups"]:
                step = {"step": group["step"]} if "step" in group else {}  # Older fused optimizers count only there.
                state |= {bare(name): step | inner["state"][name] for name in group["params"] if name in inner["state"]}
            groups = [group | {"params": [*map(bare, group["params"])]} for group in inner["param_groups"]]
        return {"state": state, "param_groups": groups}

    def _client_state(self) -> Iterator[ForeignEntry]:
        for key, value in self.files.model_state.items():
            if key not in _ENGINE_KEYS and value is not None:
                for entry in entry_of_any(str(key)[:200], value):
                    entry.containers = [self]
                    yield entry


def _bare_names(module: Collection[str]) -> Callable[[str], str]:
    """Give the function that takes the wrappers out of a name, as they are taken out of the weights' names."""
    bare = {name: new for new, name in unwrapped({name: name for name in module})[0].items()}
    return lambda name: bare.get(name, name)


def _place_of(value: object) -> object:
    """Identify a tensor in its file, even if it is empty."""
    return value.chunks[0] if isinstance(value, StoredTensor) else None


def _as_grad_scaler(scale: Mapping[str, Any]) -> dict[str, float]:
    """Put DeepSpeed's dynamic loss scale in the form of `torch.amp.GradScaler.state_dict()`."""
    factor, window = float(scale["scale_factor"]), int(scale["scale_window"])
    return {
        "scale": float(scale["cur_scale"]),
        "growth_factor": factor,
        "backoff_factor": 1 / factor if factor else 0.0,
        "growth_interval": window,
        "_growth_tracker": (int(scale["cur_iter"]) - int(scale["last_overflow_iter"]) - 1) % window,
    }


def _raise(error: CheckpointError) -> None:
    raise error
