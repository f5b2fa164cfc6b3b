"""A module's weights, saved as its own library loads them."""

import copy
import inspect
import json
import os
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from restpoint._format.reader import StoredEntry
from restpoint._log import listed
from restpoint._state.entry import Entry, EntryState, WeightFile
from restpoint._state.plan import RestorePlan
from restpoint._torch.tensors import TiedTensorIndex, identity, unsavable
from restpoint._torch.trees import encode_tree
from restpoint._torch.wrappers import bare_name, is_instance, refuse_other_engines, unwrap

_FILES = {
    "module": "model.safetensors",
    "transformers": "model.safetensors",
    "diffusers": "diffusion_pytorch_model.safetensors",
}


def layout_of(module: object) -> str:
    if is_instance(module, "transformers", "PreTrainedModel"):
        return "transformers"
    return "diffusers" if is_instance(module, "diffusers", "ModelMixin") else "module"


def origin_of(module: Any) -> dict[str, str | None] | None:
    """The name and revision that a model was loaded from, where its library records them."""
    config = getattr(module, "config", None) if layout_of(module) != "module" else None
    name = getattr(config, "_name_or_path", None)
    return {"name": os.fspath(name), "revision": getattr(config, "_commit_hash", None)} if name else None


class ModuleEntry(Entry):
    role = "weights"

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        super().__init__(name)
        refuse_other_engines(name, module)
        self.module: Any = module
        self._averager = None
        # An average of a Transformers or Diffusers model is saved as that model, with its count beside it.
        if isinstance(module, torch.optim.swa_utils.AveragedModel) and layout_of(unwrap(module.module)) != "module":
            self._averager, self.module = module, unwrap(module.module)
        self.layout = layout_of(self.module)
        self._keeps_variables = "keep_vars" in _parameters_of(self.module.state_dict)
        tables = (part for part in module.modules() if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag))
        self.mutated_in_forward = {id(table.weight) for table in tables if table.max_norm is not None}
        self._bare: dict[str, str] = {}
        self._configs: tuple[Hashable, list[Any], dict[str, bytes]] | None = None

    def parameters(self) -> dict[str, torch.Tensor]:
        tensors, _ = self._split(self._state_dict())
        return {bare_name(self.module, name): p for name, p in self.module.named_parameters()} | tensors

    def capture(self) -> EntryState:
        tensors, extra = self._split(self._state_dict())
        for name, tensor in tensors.items():
            if cause := unsavable(tensor):
                raise TypeError(f"state[{self.name!r}] cannot be saved at {name}: {cause}.")
        ties = self._ties(tensors)
        names = {name: name for name in tensors if name not in ties}
        prefix = f"{self.folder}/" if self.folder else ""
        capture = EntryState(self.name, self.role, tensors, ties=ties, layout=self.layout, folder=self.folder)
        capture.weight_files = [WeightFile(prefix + _FILES[self.layout], names)]
        capture.files = {prefix + name: data for name, data in self._config_files(tensors.values()).items()}
        capture.buffers = self._buffers(tensors)
        capture.details = {"class": type(self.module).__name__}
        if origin := origin_of(self.module):
            capture.details["base"] = origin
        if extra:
            capture.tree, inner = encode_tree(extra, self.name, prefix="/")
            capture.tensors = tensors | inner
            capture.buffers |= set(inner)
        return capture

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        if saved.layout not in _FILES:
            part = saved.layout in ("trainable", "head")
            advice = "wrap it: restpoint.trainable(model)" if part else "add the adapter to it first"
            return plan.mismatch(f"{self.name} is a whole model here, but {saved.layout} weights were saved; {advice}")
        state_dict = self._state_dict()
        tensors, extra = self._split(state_dict)
        stored, saved_extra = dict(saved.tensors), saved.value() or {}
        for name in tensors.keys() & stored.keys():
            if tensors[name].shape != stored[name].shape and self._resizes(name):
                extra[name], saved_extra[name] = tensors.pop(name), stored.pop(name)
        plan.match(self.name, stored, tensors)
        names = {name for name in (*extra, *saved_extra) if not plan.skips(self.name, name)}
        if odd := sorted(name for name in names if (name in extra) != (name in saved_extra)):
            # Starting weights need no count of averaged steps, and a plain model can take an average's weights.
            if odd != ["n_averaged"] or not (plan.cast or self._averager is None):
                return plan.mismatch(f"{self.name}: only one side has the extra state {listed(odd)}")
            names.remove("n_averaged")
        built = {name: plan.build(f"{self.name}.{name}", saved_extra[name], extra[name]) for name in names}

        def load() -> None:
            # The tensors are already filled, and copying one onto itself is free. This runs the module's own hooks.
            state_dict.update({key: built[self._bare[key]] for key in state_dict if self._bare[key] in built})
            self.module.load_state_dict(state_dict)

        return plan.then(self.name, load)

    def _resizes(self, name: str) -> bool:
        """Whether this buffer's module loads it in its own way, as quantisation's observers do to give it a shape."""
        *path, leaf = name.split(".")
        owner = self.module
        for part in path:
            owner = unwrap(getattr(owner, part, None))
        own_way = not getattr(getattr(owner, "_load_from_state_dict", None), "__module__", "torch.nn.").startswith(
            "torch.nn."
        )
        return own_way and leaf in owner._buffers

    def _state_dict(self) -> Any:
        return self.module.state_dict(keep_vars=True) if self._keeps_variables else self.module.state_dict()

    def _split(self, state_dict: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """By bare name: the tensors, and the extra state, whose shape and type may change as training goes on."""
        tensors, extra = {}, {}
        for key, value in state_dict.items():
            name = self._bare.get(key) or self._bare.setdefault(key, bare_name(self.module, key))
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                tensors[name] = value
            else:
                extra[name] = value
        if self._averager is not None:
            extra["n_averaged"] = self._averager.n_averaged
        return tensors, extra

    def _buffers(self, tensors: dict[str, torch.Tensor]) -> set[str]:
        if self._keeps_variables:
            return {name for name, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
        return {bare_name(self.module, name) for name, _ in self.module.named_buffers()} & set(tensors)

    def _ties(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        """Only those that the loading library ties again: it would leave any other name at random values."""
        if self.layout == "diffusers":
            return {}
        if self.layout == "transformers":
            declared = getattr(self.module, "all_tied_weights_keys", None) or {}
            return {
                name: source
                for name, source in declared.items()
                if name in tensors
                and source in tensors
                and source not in declared
                and identity(tensors[name]) == identity(tensors[source])
            }
        firsts = TiedTensorIndex()
        return {name: first for name, tensor in tensors.items() if (first := firsts.first_name(tensor, name)) != name}

    def _config_files(self, tensors: Iterable[torch.Tensor]) -> dict[str, bytes]:
        if self.layout == "module":
            return {}
        if self.layout == "diffusers":
            return {"config.json": self.module.to_json_string().encode()}
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
        configs = [self.module.config, getattr(self.module, "generation_config", None)]
        # Rendering takes milliseconds, which is much of a stall; comparing does not.
        current = [config and vars(config) for config in configs]
        if self._configs is None or self._configs[:2] != (dtype, current):
            self._configs = dtype, copy.deepcopy(current), _render(self.module, dtype, *copy.deepcopy(configs))
        return self._configs[2]


def _render(model: Any, dtype: torch.dtype | None, config: Any, generation: Any) -> dict[str, bytes]:
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    config.architectures = [kind.__name__]
    if dtype is not None:
        config.dtype = str(dtype).removeprefix("torch.")
    files = {}
    if getattr(model, "_auto_class", None):
        files = _remote_code(kind, model._auto_class, config)
    files["config.json"] = config.to_json_string().encode()
    if generation is not None and model.can_generate():
        settings = json.loads(generation.to_json_string())
        settings.pop("compile_config", None)
        files["generation_config.json"] = json.dumps(settings, indent=2).encode() + b"\n"
    return files


def _remote_code(kind: type, auto_class: str, config: Any) -> dict[str, bytes]:
    """The source files of a model whose code lies with its weights, which `from_pretrained` looks for there."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = {auto_class: kind} | ({"AutoConfig": type(config)} if getattr(config, "_auto_class", None) else {})
    files = {}
    for auto, defined in classes.items():
        source = inspect.getfile(defined)
        stem = os.path.basename(source).removesuffix(".py")
        config.auto_map = {**(getattr(config, "auto_map", None) or {}), auto: f"{stem}.{defined.__name__}"}
        for path in (source, *get_relative_import_files(source)):
            with open(path, "rb") as file:
                files[os.path.basename(path)] = file.read()
    return files


def _parameters_of(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {"keep_vars" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters}
